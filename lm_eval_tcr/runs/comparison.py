"""Two runs, paired by problem."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lm_eval_tcr import stats
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.pooling import Measure, Run, TaskLog, differences, is_share, mean_of, score
from lm_eval_tcr.runs.samples import ERROR_PREFIX, OUT_OF_TOKENS, Sample

# With no change to go by, the number of problems needed is given for this one.
SMALL_CHANGE = 0.05
WORTH_A_WARNING = 0.01
_FORMAT_SHARES = ("off_template", "incomplete")
_STOPS, _RUNS_OUT = "stop before the conclusion", "run out of tokens"
_LOST_RESPONSES: dict[str, Measure] = {
    "leave the template": score("off_template"),
    _STOPS: score("incomplete"),
    _RUNS_OUT: score(OUT_OF_TOKENS),
    "have no answer that the filter finds": lambda own: own.unanswered,
}
Pair = tuple[list[Sample], list[Sample]]


@dataclass
class Comparison:
    """Each of `tasks` is what `tcr compare --json` prints. A change is second less first."""

    first: Run
    second: Run
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    changes: dict[str, list[float]] = field(default_factory=dict)  # of each task's problems


def compare(first: Run, second: Run, metric: str | None, any_prompt: bool = False) -> Comparison:
    """`metric` is each task's usual one if None."""
    result, refusals = Comparison(first, second), []
    changes = result.changes
    for run, other in ((first, second), (second, first)):
        if alone := [task for task in run.tasks if task not in other.tasks]:
            result.notices.append(f"Only {run.name} has {', '.join(alone)}.")
    for task in (task for task in first.tasks if task in second.tasks):
        logs = first.tasks[task], second.tasks[task]
        notices: list[str] = []
        try:
            pairs = _pairs(*logs, any_prompt, notices)
            row, changes[task] = _compare_task(
                *logs, pairs, metric or logs[0].usual_metric, notices
            )
        except TcrError as error:
            refusals.append(f"{task} can't be compared: {error}")
            continue
        result.tasks[task] = row | {"notices": [*notices, *first.notices, *second.notices]}
        result.notices += [f"{task}: {notice}" for notice in notices]
    if not result.tasks:
        raise TcrError(
            refusals[0] if refusals else f"The runs share no task. {' '.join(result.notices)}"
        )
    result.notices += refusals
    adjusted = stats.holm([row["p_value"] for row in result.tasks.values()])
    for (task, row), p_value in zip(result.tasks.items(), adjusted, strict=True):
        row |= {"p_adjusted": p_value, "significant": p_value < stats.ALPHA}
        row["needed"] = None if row["significant"] else _needed(row, changes[task], len(adjusted))
    return result


def _pairs(first: TaskLog, second: TaskLog, any_prompt: bool, notices: list[str]) -> list[Pair]:
    versions = [log.settings.get("task version") for log in (first, second)]
    if None not in versions and versions[0] != versions[1]:
        raise TcrError(f"its versions differ ({versions[0]} and {versions[1]}). Repeat one run.")
    if first.filter != second.filter:
        raise TcrError(f"its filters differ ({first.filter} and {second.filter}). Give --filter.")
    ours, theirs = first.by_problem(), second.by_problem()
    common = [(ours[problem], theirs[problem]) for problem in ours if problem in theirs]
    if not common:
        raise TcrError("the runs share no problem. Use the same data_seed, split and data.")
    if len(common) < max(len(ours), len(theirs)):
        notices.append(
            f"the runs have {len(ours)} and {len(theirs)} problems. "
            f"Only the {len(common)} that they share are compared."
        )
    alike = [p for p in common if {a.prompt_hash for a in p[0]} & {a.prompt_hash for a in p[1]}]
    if 2 * len(alike) < len(common) and not any_prompt:
        raise TcrError(
            f"the prompts differ in {len(common) - len(alike)} of {len(common)} problems, as with "
            "another chat template, system prompt or demonstrations (which a few-shot seed, "
            "--samples or the number of processes can change). To go on, add --any-prompt."
        )
    if other := len(common) - len(alike):
        fate = "They count all the same." if any_prompt else "They are left out."
        notices.append(f"the prompts of {other} problems differ. {fate}")
    return common if any_prompt else alike


class _Paired(NamedTuple):
    """One measure, on the problems that have it in both runs."""

    means: list[tuple[float, float]]
    share: bool

    @classmethod
    def of(cls, pairs: list[Pair], measure: Measure) -> "_Paired":
        means = ((mean_of(ours, measure), mean_of(theirs, measure)) for ours, theirs in pairs)
        share = is_share((own for pair in pairs for side in pair for own in side), measure)
        return cls([(a, b) for a, b in means if a is not None and b is not None], share)

    @property
    def changes(self) -> list[float]:
        """Means of the same scores in another order are equal, whatever the rounding."""
        return [0.0 if math.isclose(a, b, abs_tol=1e-12) else b - a for a, b in self.means]

    def summary(self) -> dict[str, Any]:
        if not self.means:
            return {}
        ends = (stats.paired_interval if self.share else stats.student)(self.changes)
        a, b = map(fmean, zip(*self.means, strict=True))
        change = {"delta": fmean(self.changes), "ci": ends and [*ends]}
        return {"a": a, "b": b} | change | {"share": self.share}


def _compare_task(
    first: TaskLog, second: TaskLog, pairs: list[Pair], metric: str, notices: list[str]
) -> tuple[dict[str, Any], list[float]]:
    theirs = second.metrics
    metrics = [name for name in first.metrics if name in theirs]
    if metric not in metrics:
        metrics = [name for name in metrics if name != OUT_OF_TOKENS]
        fix = f"Choose from: {', '.join(metrics)}." if metrics else None
        raise TcrError(
            f"{metric} is not logged as a score for each problem, which lm-eval averages. "
            + (fix or "Nor is any other, as after --predict_only.")
        )
    paired = _Paired.of(pairs, score(metric))
    changes, sign = paired.changes, first.sign(metric)
    if not changes:
        raise TcrError(f"no problem has a value of {metric} in both runs.")
    if lacking := len(pairs) - len(changes):
        notices.append(f"{lacking} problems lack a value of {metric} in a run, and are left out.")
    notices += _format_warnings(pairs)
    p_value, test = stats.paired_test(changes, paired.share)
    lengths = _Paired.of(pairs, lambda own: None if own.text is None else len(own.text))
    kinds = [name for name in metrics if name.startswith(ERROR_PREFIX) or name in _FORMAT_SHARES]
    row = {"metric": metric, "filter": first.filter, "n": len(changes)} | paired.summary()
    return row | {
        "responses": [sum(len(pair[side]) for pair in pairs) for side in (0, 1)],
        "fixed": sum(sign * change > 0 for change in changes),
        "broken": sum(sign * change < 0 for change in changes),
        "higher_is_better": sign > 0,
        "p_value": p_value,
        "test": test,
        "errors": {k: own for k in kinds if (own := _Paired.of(pairs, score(k)).summary())},
        OUT_OF_TOKENS: _Paired.of(pairs, score(OUT_OF_TOKENS)).summary() or None,
        "length": lengths._replace(share=False).summary() or None,
        "guided": [log.settings.get("guided") is True for log in (first, second)],
        "settings": differences(first.settings, second.settings),
    }, changes


def _format_warnings(pairs: list[Pair]) -> Iterator[str]:
    found = {what: _Paired.of(pairs, own).summary() for what, own in _LOST_RESPONSES.items()}
    if pairs[0][0][0].text is not None and not (found[_STOPS] or found[_RUNS_OUT]):
        yield "the logs don't say which responses were cut off, so that is not checked."
    for what, shares in found.items():
        if shares and abs(shares["delta"]) >= WORTH_A_WARNING - 1e-9:
            yield (
                f"warning: {shares['a']:.1%} and {shares['b']:.1%} of the responses {what}. Such "
                "responses hide their errors, so part of any change may be one of format."
            )


def _needed(row: dict[str, Any], changes: list[float], tests: int) -> dict[str, Any] | None:
    """How many problems would show the change that was seen, were it the true one."""
    change = abs(row["delta"]) if abs(row["delta"]) > 1e-12 else SMALL_CHANGE * row["share"]
    if not change:
        return None
    mean_square = fmean(own**2 for own in changes)
    if change != abs(row["delta"]):
        mean_square = max(mean_square, change)
    problems = stats.problems_needed(change, mean_square, tests)
    if row["share"]:
        # The exact test is stricter than its normal approximation, by about one problem's change.
        problems += math.ceil(2 / change)
    return {"problems": problems, "for_change": change}
