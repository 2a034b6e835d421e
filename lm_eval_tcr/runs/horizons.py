"""A run's horizons in each family, and what its responses can't tell."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from lm_eval_tcr import survival
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.lengths import CENSORED, RIGHT, Length
from lm_eval_tcr.runs.reading import read_runs_or_rows
from lm_eval_tcr.runs.run import CHAIN, Run, TaskRun, hop_task
from lm_eval_tcr.survival import ABOVE, BELOW, FEWEST_PROBLEMS, UNKNOWN, Bounded, Share, is_measured

logger = logging.getLogger(__name__)

# A horizon between two measured lengths that differ by more than this factor gets a note.
_WIDE_GAP = 3
_NUMBERED_TASK = re.compile(r"(.+)_([1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Horizon:
    """One run in one family. A value outside the measured lengths is 0 or infinite."""

    run: str
    family: str
    metric: str
    lengths: list[Length]  # in rising order
    guessing: float = 0.0  # the share of right answers that is put down to chance

    @cached_property
    def shares(self) -> list[Share]:
        return [share for length in self.lengths if (share := length.share)]

    @cached_property
    def h50(self) -> Bounded:
        return survival.horizon(self.shares, 0.5, self.guessing)

    @cached_property
    def h80(self) -> Bounded:
        return survival.horizon(self.shares, 0.8, self.guessing)

    @cached_property
    def h50_extremes(self) -> list[Bounded]:
        """If all censored responses were wrong, and if all were right."""
        return [
            survival.horizon(
                [length.table.share_if_censored(length.hops, right) for length in self.lengths],
                0.5,
                self.guessing,
            )
            for right in (False, True)
        ]

    @cached_property
    def length_effect(self) -> Bounded:
        return survival.length_effect({n.hops: n.table for n in self.lengths if n.has_places})

    @property
    def problems(self) -> int:
        return sum(length.problems for length in self.lengths)

    @property
    def responses(self) -> Counter[str]:
        return sum((length.responses for length in self.lengths), Counter())

    @property
    def censored(self) -> int:
        return sum(self.responses[cause] for cause in CENSORED)

    @property
    def error_shares(self) -> dict[str, float]:
        """Of the first errors at all lengths, the commonest first."""
        totals: dict[str, float] = defaultdict(float)
        for length in self.lengths if self.metric == CHAIN else ():
            for name, errors in length.failures.items():
                totals[name] += float(errors.sum())
        ranked = sorted(totals, key=lambda name: (-totals[name], name))
        return {name: totals[name] / sum(totals.values()) for name in ranked}

    def text(self, hops: Bounded) -> str:
        """As in "22.8 (20.1 to 25.6)" or "above 200"."""
        value, low, high = (_hops_text(end, [s.hops for s in self.shares]) for end in hops)
        return (
            value
            if value == low == high or math.isnan(hops.value)
            else f"{value} ({low} to {high})"
        )

    def ends(self, hops: Bounded) -> tuple[float, float]:
        """Of its interval. "Above 200" starts at 200, and "below 2" ends at 2."""
        return min(hops.low, self.shares[-1].hops), max(hops.high, self.shares[0].hops)

    def notes(self) -> list[str]:
        return [*self._limits(), *self._censoring_notes(), *self._shape_notes()]

    def _limits(self) -> Iterator[str]:
        if math.isnan(self.h50.low):
            yield (
                f"Fewer than {FEWEST_PROBLEMS} problems could be judged to the end, which is too "
                "few for a horizon."
            )
            return
        if len(self.shares) == 1:
            yield (
                "One hop count can't give a horizon, since the early hops of a long problem need "
                "not be as easy as a short problem. Add other hop counts."
            )
            for length in self.lengths:
                if past := [row["hop"] for row in length.by_hop() if row["still_right"] <= 0.5]:
                    yield (
                        f"In problems of {length.hops} hops, half of the chains had failed by hop "
                        f"{min(past[0], length.hops)}. That is not H50."
                    )
        if self.responses[RIGHT] + self.censored == self.responses.total():
            yield "No error was seen, so nothing shows where it stops. Add longer problems."
        elif not self.responses[RIGHT]:
            yield "No response was right, so nothing shows what it can do."

    def _censoring_notes(self) -> Iterator[str]:
        if not self.censored:
            return
        counts = self.responses
        causes = ", ".join(f"{counts[c]} {c.replace('_', ' ')}" for c in CENSORED if counts[c])
        hops = [length.hops for length in self.lengths]
        wrong, right = (_hops_text(extreme.value, hops) for extreme in self.h50_extremes)
        extremes = f"{wrong} if they were all wrong, and {right} if they were all right"
        yield (
            f"{self.censored} of {counts.total()} responses are censored ({causes}), and are "
            "taken to go on as the others did. "
            + (f"H50 is {extremes}." if wrong != right else "They can't move H50.")
        )
        if lost := [str(length.hops) for length in self.lengths if not length.share]:
            yield (
                f"At {', '.join(lost)} hops too few responses could be followed to the end, so "
                "nothing is measured there."
            )

    def _shape_notes(self) -> Iterator[str]:
        if self.guessing:
            yield (
                f"A guess is right {self.guessing:.0%} of the time, so H50 is where "
                f"{(1 + self.guessing) / 2:.0%} of answers are right."
            )
        for shorter, longer in pairwise(share.hops for share in self.shares):
            for name, hops in {"H50": self.h50.value, "H80": self.h80.value}.items():
                if longer > _WIDE_GAP * shorter and shorter < hops < longer:
                    yield f"{name} is interpolated across {shorter} to {longer} hops."
        for length in self.lengths:
            # Of many lengths with few problems each, one would do this by chance.
            if length.problems < FEWEST_PROBLEMS or length.hops >= self.h50.low:
                continue
            if (right := length.right) and right.numbers[2] < 50:
                yield (
                    f"At {length.hops} hops only {right.value:.0%} are right. A horizon is the "
                    "longest length that has its share."
                )
        if self.length_effect.low > 1:
            yield "A hop is harder in a longer problem, so long problems don't predict short ones."
        elif self.length_effect.high < 1:
            yield "A hop is easier in a longer problem, so long problems don't predict short ones."

    def to_json(self) -> dict[str, Any]:
        wrong, right = (_json(extreme) for extreme in self.h50_extremes)
        return {
            "run": self.run,
            "family": self.family,
            "metric": self.metric,
            "n": self.problems,
            "responses": self.responses.total(),
            "h50": _json(self.h50),
            "h80": _json(self.h80),
            "text": {"h50": self.text(self.h50), "h80": self.text(self.h80)},
            "censored": self.censored,
            "h50_if_censored": {"wrong": wrong, "right": right},
            "length_effect": _json(self.length_effect, "factor"),
            "errors": self.error_shares,
            "notes": self.notes(),
            "points": [length.to_json() for length in self.lengths],
        }


def _hops_text(hops: float, measured: list[int]) -> str:
    if hops == BELOW:
        return f"below {measured[0]}"
    if hops == ABOVE:
        return f"above {measured[-1]}"
    return "unknown" if math.isnan(hops) else f"{hops:.1f}"


def _json(bounded: Bounded, name: str = "hops") -> dict[str, Any]:
    value, *ends = (number if is_measured(number) else None for number in bounded)
    return {name: value, "ci": ends}


@dataclass(frozen=True)
class Ratio:
    """The second run's horizons over the first's."""

    first: Horizon
    second: Horizon

    @property
    def h50(self) -> Bounded:
        return self._of(self.second.h50, self.first.h50)

    @property
    def h80(self) -> Bounded:
        return self._of(self.second.h80, self.first.h80)

    def _of(self, second: Bounded, first: Bounded) -> Bounded:
        """A horizon outside the measured lengths leaves no value, but can leave a bound."""
        if is_measured(second.value) and is_measured(first.value):
            return survival.ratio(second, first)
        if math.isnan(second.low) or math.isnan(first.low):
            return Bounded()
        (low, high), (first_low, first_high) = self.second.ends(second), self.first.ends(first)
        return Bounded(UNKNOWN, low / first_high, high / first_low if first_low else ABOVE)

    def to_json(self) -> dict[str, Any]:
        names = {"family": self.first.family, "a": self.first.run, "b": self.second.run}
        return names | {"h50": _json(self.h50, "ratio"), "h80": _json(self.h80, "ratio")}


def ratios(horizons: Sequence[Horizon]) -> list[Ratio]:
    """In each family, every run against each one before it."""
    pairs = combinations(horizons, 2)
    return [Ratio(a, b) for a, b in pairs if (a.family, a.metric) == (b.family, b.metric)]


def to_json(horizons: Sequence[Horizon]) -> dict[str, Any]:
    return {
        "horizons": [horizon.to_json() for horizon in horizons],
        "ratios": [ratio.to_json() for ratio in ratios(horizons)],
    }


def read_horizons(
    *paths: str | Path, metric: str | None = None, reader: str | None = None
) -> list[Horizon]:
    """The horizons of runs or files of rows, as `tcr horizon` gives them. It refuses a bad row."""
    runs = read_runs_or_rows([Path(path) for path in paths], reader=reader)
    if bad_rows := [row for run in runs for row in run.skipped]:
        raise TcrError(bad_rows[0])
    horizons = horizons_of(runs, metric)
    for notice in (notice for run in runs for notice in run.notices):
        logger.warning(notice)
    return horizons


def horizons_of(runs: Sequence[Run], metric: str | None = None) -> list[Horizon]:
    """By family, and then in the order of the runs. A run is told of each task that is left out."""
    horizons = []
    if len({task_run.reader for run in runs for task_run in run.tasks.values()} - {None}) > 1:
        runs[-1].notify("warning: the tasks were scored by different readers. Give --reader.")
    for run in runs:
        families: dict[str, dict[int, TaskRun]] = defaultdict(dict)
        for task, task_run in run.tasks.items():
            if match := _NUMBERED_TASK.fullmatch(task):
                families[match[1]][int(match[2])] = task_run
            else:
                count = len(task_run.samples)
                run.notify(f"{count} responses to {task} have no hop count, and are left out.")
        if not families:
            raise TcrError(
                f"{run.name} has no task with a hop count, such as moas_10. It has "
                f"{', '.join(run.tasks) or 'no response that can be read'}."
            )
        horizons += [horizon_of(run.name, name, tasks, metric) for name, tasks in families.items()]
    return sorted(horizons, key=lambda horizon: horizon.family)


def horizon_of(run: str, name: str, tasks: dict[int, TaskRun], metric: str | None) -> Horizon:
    """By chains unless `metric` is given, or the tasks have none."""
    metrics = dict.fromkeys(name for task_run in tasks.values() for name in task_run.metrics)
    first = tasks[min(tasks)]
    metric = metric or (CHAIN if CHAIN in metrics else first.main_metric())
    if metric not in metrics:
        raise TcrError(f"{name} in {run} has no {metric}. Choose from: {', '.join(metrics)}.")
    samples = (sample for task_run in tasks.values() for sample in task_run.samples)
    if first.sign(metric) < 0 or not estimates.is_share(samples, estimates.score(metric)):
        raise TcrError(
            f"A horizon needs a score of 1 for right and 0 for wrong, and {metric} of {name} is "
            "not one. Name another with --metric."
        )
    family, _ = hop_task(f"{name}_{max(tasks)}") or (None, 0)
    lengths = [Length.of(tasks[hops], family, hops, metric) for hops in sorted(tasks)]
    guessing = family.guess_rate if family and metric != CHAIN else 0.0
    return Horizon(run, name, metric, lengths, guessing)
