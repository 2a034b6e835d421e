"""Survival analysis of chains: how many are right at each hop, and the horizon of those shares.

A horizon is read from the shares of whole chains at several lengths of problem, and never from the
early hops of a long problem. So it holds wherever the errors fall, and whatever they depend on.
`benchmarks/horizons.py` measures the coverage of the intervals.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from lm_eval_tcr.stats import ALPHA

Array = NDArray[np.float64]
# Where a horizon lies that was not measured.
BELOW, ABOVE, UNKNOWN = 0.0, math.inf, math.nan
FEWEST_PROBLEMS = 10
_Z = float(stats.norm.isf(ALPHA / 2))
# From a curve that is flat to one that falls between two neighbouring hop counts.
_SLOPES = np.concatenate([np.geomspace(0.02, 10, 46), np.geomspace(13, 3000, 12)])
_CANDIDATES = 100
# In log hops, for one problem. It narrows with more, so that bias stays small beside the noise.
_WINDOW = 2.2
# How far a true curve may bend from Weibull's: the spread of its second derivative over its first.
_BEND = 0.9
_NEGLIGIBLE_SHARE, _FEWEST_FOLLOWED = 0.1, 5
_LOG_RATIOS = np.linspace(-3, 3, 601)


class Share(NamedTuple):
    """Of right chains at one length. It is as certain as that of `problems` uncensored problems."""

    hops: int
    right: float
    problems: float


class Bounded(NamedTuple):
    """A positive value with its 95% interval. Each may be BELOW, ABOVE or UNKNOWN."""

    value: float = UNKNOWN
    low: float = UNKNOWN
    high: float = UNKNOWN


def is_measured(number: float) -> bool:
    return BELOW < number < ABOVE


@dataclass(frozen=True)
class LifeTable:
    """The chains of one length, by place: the opening is 0, and the conclusion follows the hops.

    A problem counts 1, shared among its responses. A chain is censored at the first place where it
    could not be judged.
    """

    errors: Array
    censored: Array
    right: float

    @cached_property
    def at_risk(self) -> Array:
        later = np.append(self.censored[1:], 0) + self.errors
        return self.right + np.cumsum(later[::-1])[::-1]

    @cached_property
    def error_rates(self) -> Array:
        return np.minimum(1, self.errors / np.where(self.at_risk > 0, self.at_risk, 1))

    @cached_property
    def still_right(self) -> Array:
        """Kaplan and Meier's estimate, after each place."""
        return np.cumprod(1 - self.error_rates, dtype=np.float64)

    def share(self, hops: int) -> Share | None:
        """It takes a censored chain to go on as the others did. None if too few others went on."""
        if not self.censored.any():
            return self.share_if_censored(hops, right=False)
        if self.right and not self.errors.any():
            return Share(hops, 1.0, self.right)
        if self.right:
            right = float(self.still_right[-1])
            greenwood = np.sum(self.error_rates / (self.at_risk - self.errors))
            return Share(hops, right, float((1 - right) / (right * greenwood)))
        last = np.flatnonzero(self.censored)[-1]
        unresolved = self.still_right[last - 1] if last else 1.0
        # Of the hop in which a token limit falls, only the errors are seen.
        followed = self.errors[last + bool(last) :].sum()
        if unresolved <= _NEGLIGIBLE_SHARE:
            return Share(hops, 0.0, float(self.errors.sum()))
        if followed >= _FEWEST_FOLLOWED:
            return Share(hops, 0.0, float(followed / unresolved))
        return None

    def share_if_censored(self, hops: int, right: bool) -> Share:
        """The two extremes, between which the truth lies whatever caused the censoring."""
        censored = float(self.censored.sum())
        problems = self.right + censored + float(self.errors.sum())
        return Share(hops, (self.right + right * censored) / problems, problems)


def horizon(shares: Sequence[Share], level: float, chance: float = 0.0) -> Bounded:
    """The longest length at which the share of right chains is `level`, above that of `chance`.

    The interval holds the lengths at which a score test accepts that share. Each test fits a
    Weibull curve to the nearby lengths only, and allows for more error the farther they are.
    """
    if round(sum(share.problems for share in shares), 6) < FEWEST_PROBLEMS:
        return Bounded()
    hops, right, problems = np.array(sorted(shares)).T
    lengths = np.union1d(np.geomspace(hops[0], hops[-1], _CANDIDATES)[1:-1], hops)
    lengths = lengths.clip(hops[0], hops[-1])
    test = _ScoreTest(np.log(hops / lengths[:, None]), problems, level, chance)
    scores = test.scores(right)
    # A length that is surely too long makes all longer ones so, however little is known of them.
    beyond = (lengths > _last_crossing(lengths, scores)) & (scores <= -_Z)
    low = _last_crossing(lengths, scores - _Z)
    stop = beyond.argmax() + 1 if beyond.any() else None
    high = _last_crossing(lengths[:stop], scores[:stop] + _Z)
    # Shares of exactly 1 and 0 fit any length between them equally well.
    margin = 0.5 / problems.sum()
    value = _last_crossing(lengths, test.scores(right.clip(margin, 1 - margin)))
    if len(shares) == 1 and low != high:
        return Bounded(UNKNOWN, low, high)
    return Bounded(min(max(value, low), high), low, high)


class _ScoreTest:
    """Tests each candidate length. `offsets` has a row for each: the log of measured over it."""

    def __init__(self, offsets: Array, problems: Array, level: float, chance: float) -> None:
        width = _WINDOW * problems.sum() ** -0.2
        below = np.where(offsets <= 0, offsets, -np.inf).max(axis=1, keepdims=True)
        above = np.where(offsets >= 0, offsets, np.inf).min(axis=1, keepdims=True)
        nearby = (offsets >= np.minimum(below, -width)) & (offsets <= np.maximum(above, width))
        self._offsets, self._problems = offsets, nearby * problems
        # The cumulative hazard, by slope, candidate and measured length.
        powers = (_SLOPES[:, None, None] * offsets).clip(-25, 4)
        self._hazards = -math.log(level) * np.exp(powers)
        self._known = (1 - chance) * np.exp(-self._hazards)
        self._fitted = chance + self._known
        self._logs = self._problems * np.log(self._fitted), self._problems * np.log1p(-self._fitted)

    def scores(self, right: Array) -> Array:
        """Standard normal at the horizon, and positive before it."""
        likelihoods = self._logs[0] @ right + self._logs[1] @ (1 - right)
        best = likelihoods.argmax(axis=0), np.arange(len(self._offsets))
        fitted, gradient = self._fitted[best], (self._known * self._hazards)[best]
        weights = self._problems * gradient / (fitted * (1 - fitted))
        information = weights * gradient
        # Takes out what another slope could explain.
        moments = [(information * self._offsets**k).sum(axis=1, keepdims=True) for k in (1, 2)]
        contrast = 1 - self._offsets * moments[0] / (moments[1] + 1e-9)
        bias = (
            _BEND / 2 * _SLOPES[best[0]] * (information * contrast * self._offsets**2).sum(axis=1)
        )
        variance = (information * contrast**2).sum(axis=1) + bias**2
        return (weights * contrast * (right - fitted)).sum(axis=1) / np.sqrt(variance + 1e-9)


def _last_crossing(lengths: Array, scores: Array) -> float:
    positive = np.flatnonzero(scores > 0)
    if not len(positive):
        return BELOW
    if (last := positive[-1]) == len(lengths) - 1:
        return ABOVE
    return float(np.interp(0, -scores[last : last + 2], lengths[last : last + 2]))


def ratio(second: Bounded, first: Bounded) -> Bounded:
    """Zou and Donner's interval from the two intervals, as if the runs were independent."""
    if not (is_measured(first.value) and is_measured(second.value)):
        return Bounded()
    with np.errstate(divide="ignore"):
        (_, down, up), (_, rise, fall) = (
            abs(np.log(np.divide(h, h.value))) for h in (second, first)
        )
    value = second.value / first.value
    return Bounded(
        value, value / math.exp(math.hypot(down, fall)), value * math.exp(math.hypot(up, rise))
    )


def length_effect(tables: Mapping[int, LifeTable]) -> Bounded:
    """The factor on the error rate at a given hop when the problem is twice as long.

    It is Cox's hazard ratio, with Breslow's ties and a likelihood-ratio interval.
    """
    at_risk, errors = np.zeros((2, max(tables, default=0) + 1, len(tables)))
    for column, (hops, table) in enumerate(tables.items()):
        at_risk[: hops + 1, column] = table.at_risk[:-1]
        errors[: hops + 1, column] = table.errors[:-1]
    compared = ((at_risk > 0).sum(axis=1) > 1) & errors.any(axis=1)
    at_risk, errors = at_risk[compared], errors[compared]
    if errors.sum() < FEWEST_PROBLEMS:
        return Bounded()
    effects = np.outer(np.log2(list(tables)), _LOG_RATIOS)
    fit = errors.sum(axis=0) @ effects - errors.sum(axis=1) @ np.log(at_risk @ np.exp(effects))
    accepted = np.flatnonzero(fit >= fit.max() - _Z**2 / 2)
    ratios = [BELOW, *np.exp(_LOG_RATIOS[1:-1]).tolist(), ABOVE]
    return Bounded(ratios[fit.argmax()], ratios[accepted[0]], ratios[accepted[-1]])
