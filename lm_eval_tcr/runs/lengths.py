"""What became of a run's responses at one length of problem."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lm_eval_tcr import stats
from lm_eval_tcr.problems import Family
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.judging import Verdict
from lm_eval_tcr.runs.run import ANSWER, CHAIN, ERROR_PREFIX, Sample, TaskRun
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.survival import Array, LifeTable, Share

RIGHT, WRONG, STOPPED_EARLY = "right", "wrong", "stopped_early"
CENSORED = CUT_OFF, UNREADABLE, EMPTY = "cut_off", "unreadable", "empty"


class Fate(NamedTuple):
    kind: str  # RIGHT, a cause of censoring, or the name of a failure
    place: int | None = None  # as in a `LifeTable`; None for a failure at an unknown hop


def fate_of(sample: Sample, hops: int, metric: str) -> Fate:
    if sample.scores.get(metric) == 1:
        return Fate(RIGHT)
    if sample.text is not None and not sample.text.strip():
        return Fate(CUT_OFF if sample.out_of_tokens else EMPTY, 0)
    if metric == CHAIN:
        return _fate_of_chain(sample, hops)
    stopped_itself = sample.out_of_tokens is False or sample.answer is not None
    if sample.out_of_tokens or (sample.status == "incomplete" and not stopped_itself):
        return Fate(CUT_OFF, 0)
    return Fate(WRONG) if sample.scores.get(metric) == 0 else Fate(UNREADABLE, 0)


def _fate_of_chain(sample: Sample, hops: int) -> Fate:
    if sample.status is None:  # Without its question, it could be found wrong but never right.
        return Fate(UNREADABLE, 0)
    alignment = sample.verdict.alignment if isinstance(sample.verdict, Verdict) else None
    done = alignment.hops_right if alignment else 0
    if error := sample.error:
        if error.hop is None:
            return Fate(error.name)
        return Fate(error.name, hops + 1 if done >= hops else min(error.hop, hops + 1))
    if sample.status == "error":
        return Fate((sample.error_metric or WRONG).removeprefix(ERROR_PREFIX))
    if sample.status == "incomplete" and sample.out_of_tokens is False:
        return Fate(STOPPED_EARLY, done + 1 if alignment else None)  # No more tokens would help.
    cause = CUT_OFF if sample.status == "incomplete" else UNREADABLE
    return Fate(cause, done + 1 if done else 0)


@dataclass(frozen=True)
class Length:
    hops: int
    problems: int
    responses: Counter[str]  # by the kind of their fate
    answers: Estimate | None  # this and the next are over all responses, as in lm-eval's table
    chains: Estimate | None
    chance: float | None
    table: LifeTable
    failures: dict[str, Array]  # by type and place; they add up to the table's errors
    has_places: bool  # whether at least half of the failures have a known hop

    @classmethod
    def of(cls, task_run: TaskRun, family: Family | None, hops: int, metric: str) -> "Length":
        problems = task_run.by_problem().values()
        weights: dict[Fate, float] = defaultdict(float)
        responses: Counter[str] = Counter()
        for samples in problems:
            for fate in (fate_of(sample, hops, metric) for sample in samples):
                weights[fate] += 1 / len(samples)
                responses[fate.kind] += 1
        # Another task's number need not be small, and its failures have no places.
        table, failures, has_places = _life_table(weights, hops if family else 0)
        return cls(
            hops,
            len(problems),
            responses,
            estimates.estimate(task_run, ANSWER if metric == CHAIN else metric),
            estimates.estimate(task_run, CHAIN),
            _chance(family, [samples[0].target for samples in problems]),
            table,
            failures,
            has_places and metric == CHAIN,
        )

    @property
    def share(self) -> Share | None:
        return self.table.share(self.hops)

    @property
    def right(self) -> Estimate | None:
        """The share that the horizons are read from, which allows for censoring."""
        share = self.share
        return share and Estimate(share.right, stats.wilson(share.right, share.problems))

    def by_hop(self) -> list[dict[str, Any]]:
        """For each place that some chain was judged at. The last can be the conclusion."""
        table = self.table
        return [
            {
                "hop": place,
                "at_risk": at_risk,
                "censored": float(table.censored[place]),
                "still_right": float(table.still_right[place]),
                "error_rate": float(table.error_rates[place]),
                "by_type": {
                    name: float(errors[place]) / at_risk
                    for name, errors in self.failures.items()
                    if errors[place]
                },
            }
            for place, at_risk in enumerate(table.at_risk.tolist() if self.has_places else ())
            if at_risk
        ]

    def to_json(self) -> dict[str, Any]:
        right = self.right
        return {
            "hops": self.hops,
            "n": self.problems,
            "responses": self.responses.total(),
            ANSWER: self.answers and self.answers.value,
            CHAIN: self.chains and self.chains.value,
            "chance": self.chance,
            "right": right and {"share": right.value, "ci": list(right.interval or ())},
            "censored": {cause: self.responses[cause] for cause in CENSORED},
            "by_hop": self.by_hop(),
        }


def _life_table(weights: dict[Fate, float], hops: int) -> tuple[LifeTable, dict[str, Array], bool]:
    """Failures at an unknown hop are spread as the others are, or else put at the start."""
    censored, placed = np.zeros((2, hops + 2))
    failures: dict[str, Array] = defaultdict(lambda: np.zeros(hops + 2))
    unplaced: dict[str, float] = {}
    for (kind, place), weight in weights.items():
        if kind in CENSORED:
            censored[place] += weight
        elif place is not None:
            failures[kind][place] += weight
            placed[place] += weight
        elif kind != RIGHT:
            unplaced[kind] = weight
    spread = placed / placed.sum() if placed.any() else np.eye(1, hops + 2)[0]
    for kind, weight in unplaced.items():
        failures[kind] += weight * spread
    errors = placed + sum(unplaced.values()) * spread
    table = LifeTable(errors, censored, weights.get(Fate(RIGHT), 0.0))
    return table, dict(failures), bool(placed.sum() >= sum(unplaced.values()))


def _chance(family: Family | None, targets: list[str]) -> float | None:
    """Unless the family knows it, how often another problem's answer would be right."""
    if family and family.guess_rate:
        return family.guess_rate
    pairs = len(targets) * (len(targets) - 1)
    return sum(n * (n - 1) for n in Counter(targets).values()) / pairs if pairs else None
