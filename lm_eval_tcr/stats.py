"""Intervals and tests in which each problem is one draw, however often it was answered.

The tests check the p-values and Wilson's interval against scipy, and require a simulated coverage
of 93.5% or more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean, stdev

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
_Z = float(stats.norm.isf(ALPHA / 2))
_LARGEST_DENOMINATOR = 1000
_MOST_ADDITIONS = 2 * 10**8
# Fewer problems understate their task's spread, so it is then taken about the average of all tasks.
_FEWEST_IN_A_STRATUM = 20
Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Sequence[float] | None = None
    scale: float = 100
    digits: int = 1
    signed: bool = False

    @property
    def numbers(self) -> list[float]:
        return [self.scale * number for number in (self.value, *(self.interval or ()))]

    def __str__(self) -> str:
        # Adding 0.0 turns a rounded -0.0 into 0.0.
        rounded = (round(number, self.digits) + 0.0 for number in self.numbers)
        value, *ends = (f"{number:{'+' * self.signed}.{self.digits}f}" for number in rounded)
        return f"{value} ({' to '.join(ends)})" if ends else value


def wilson(share: float, problems: float) -> Interval:
    """For a mean of scores from 0 to 1, whose variance is at most that of a coin's."""
    weight = _Z**2 / problems
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = ((share + weight / 2 + side * margin) / (1 + weight) for side in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def student(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = float(stats.t.isf(ALPHA / 2, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return fmean(values) - margin, fmean(values) + margin


def paired_interval(changes: Sequence[float]) -> Interval:
    """Bonett and Price's, for changes from -1 to 1: one more problem is fixed, and one broken.

    Without those two, runs that agree on every problem would get an interval of no width.
    """
    mean, error = _padded(changes)
    return max(-1.0, mean - _Z * error), min(1.0, mean + _Z * error)


def average_interval(tasks: Sequence[Sequence[float]], paired: bool) -> Interval:
    """For the plain average of several tasks' shares, or of their paired changes.

    The problems that Bonett and Price add are spread over the tasks, as in their interval for a
    contrast: two right and two wrong, or one fixed and one broken.
    """
    centre, error = _padded_average(tasks, [1, -1] if paired else [1, 1, 0, 0])
    return max(-1.0 if paired else 0.0, centre - _Z * error), min(1.0, centre + _Z * error)


def pooled_change(tasks: Sequence[Sequence[float]]) -> tuple[Interval, float]:
    """The interval and the two-sided p-value of the plain average of several tasks' changes."""
    fewest = min(map(len, tasks))
    centre, error = _padded_average(tasks, [1, -1], within_tasks=fewest >= _FEWEST_IN_A_STRATUM)
    exact = sign_flip([change * fewest / len(changes) for changes in tasks for change in changes])
    interval = max(-1.0, centre - _Z * error), min(1.0, centre + _Z * error)
    return interval, max(exact or 0, 2 * float(stats.norm.sf(abs(centre) / error)))


def paired_test(changes: Sequence[float], of_shares: bool = True) -> tuple[float, str]:
    """The two-sided p-value, and the test's name."""
    moved = [change for change in changes if change]
    if not of_shares:
        if len(set(changes)) == 1:  # Student's test needs some spread.
            return _sign_test(moved), "sign"
        return float(stats.ttest_1samp(changes, 0).pvalue), "paired t"
    if all(abs(change) == 1 for change in moved):
        return _sign_test(moved), "McNemar"
    # Flipping signs takes the changes to be symmetric. One response against the mean of many is
    # skewed, and at a low accuracy would pass for a gain one time in eight.
    mean, error = _padded(changes)
    return max(sign_flip(moved) or 0, 2 * float(stats.norm.sf(abs(mean) / error))), "clustered"


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[index] = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return adjusted


def problems_needed(change: float, mean_square: float, tests: int) -> int:
    """To find a true mean change of this size four times in five, among that many tests."""
    null, spread = math.sqrt(mean_square), math.sqrt(max(mean_square - change**2, 0))
    plain = (stats.norm.isf(ALPHA / tests / 2) * null + stats.norm.ppf(POWER) * spread) / change
    return math.ceil(plain**2)


def _padded(changes: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error."""
    padded = np.array([*changes, 1, -1], dtype=float)
    return float(padded.mean()), float(padded.std()) / len(padded) ** 0.5


def _padded_average(
    tasks: Sequence[Sequence[float]], added: list[int], within_tasks: bool = True
) -> tuple[float, float]:
    """The average of the tasks' means, and its standard error."""
    padded = [np.array([*values, *added], dtype=float) for values in tasks]
    weights = [np.array([1.0] * len(values) + [1 / len(tasks)] * len(added)) for values in tasks]
    means = [float(np.average(v, weights=w)) for v, w in zip(padded, weights, strict=True)]
    centres = means if within_tasks else [fmean(means)] * len(tasks)
    variance = sum(
        np.average((values - centre) ** 2, weights=weight) / weight.sum()
        for values, weight, centre in zip(padded, weights, centres, strict=True)
    )
    return fmean(means), math.sqrt(variance) / len(tasks)


def _sign_test(moved: Sequence[float]) -> float:
    fewer = min(sum(change > 0 for change in moved), sum(change < 0 for change in moved))
    return min(1.0, 2 * float(stats.binom.cdf(fewer, len(moved), 0.5)))


def _whole_steps(changes: Sequence[float]) -> list[int] | None:
    """The changes in a common unit, if there is one that makes the exact test affordable."""
    ratios = {c: Fraction(c).limit_denominator(_LARGEST_DENOMINATOR) for c in set(changes)}
    if any(abs(ratio - change) > 1e-9 for change, ratio in ratios.items()):
        return None
    unit = math.lcm(*(ratio.denominator for ratio in ratios.values()))
    steps = [int(ratios[change] * unit) for change in changes]
    return steps if len(steps) * sum(map(abs, steps)) <= _MOST_ADDITIONS else None


def sign_flip(changes: Sequence[float]) -> float | None:
    """Exact, if each change was as likely to have had the other sign. None if too costly."""
    if (steps := _whole_steps([change for change in changes if change])) is None:
        return None
    smaller = min(sum(s for s in steps if s > 0), -sum(s for s in steps if s < 0))
    chances = np.zeros(smaller + 1)  # of each total of the positive changes, up to that one
    chances[0] = 1
    for size in map(abs, steps):
        chances /= 2
        if size <= smaller:
            chances[size:] = chances[size:] + chances[: len(chances) - size]
    return min(1.0, 2 * float(chances.sum()))
