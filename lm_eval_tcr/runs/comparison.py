"""Two runs, paired by problem. A change is the second run less the first.

Our problems are paired by their question, and others by lm-eval's `doc_hash`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from lm_eval_tcr import stats
from lm_eval_tcr.alignment.scores import split_version
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.estimates import Measure, is_share, mean_of, score
from lm_eval_tcr.runs.logs.settings import differences, unrecorded
from lm_eval_tcr.runs.run import CHAIN, ERROR_PREFIX, OUT_OF_TOKENS, UNJUDGED, Run, Sample, TaskRun

# With no change to go by, the number of problems needed is given for this one.
SMALL_CHANGE = 0.05
WORTH_A_WARNING = 0.01
_STRAY_COPIES = 0.05  # Two tasks may share this many of their problems, and still be pooled.
_STOPS, _RUNS_OUT = "stop before the conclusion", "run out of tokens"
_LOST_RESPONSES: dict[str, Measure] = {
    "leave the template": score("off_template"),
    _STOPS: score("incomplete"),
    _RUNS_OUT: score(OUT_OF_TOKENS),
    "have no answer that the filter finds": lambda sample: sample.unanswered,
}
Pair = tuple[list[Sample], list[Sample]]  # each run's responses to one problem


class Change(BaseModel):
    """One measure in both runs, on the problems that have it in both."""

    first: float = Field(serialization_alias="a")
    second: float = Field(serialization_alias="b")
    delta: float
    interval: stats.Interval | None = Field(serialization_alias="ci")
    is_share: bool = Field(serialization_alias="share")
    by_problem: list[float] = Field(exclude=True)


class ProblemsNeeded(BaseModel):
    problems: int
    for_change: float  # the true change that so many would show


class TaskComparison(Change):
    """The change in one task's metric. Dumped by alias, it is what `tcr compare --json` prints."""

    metric: str
    filter: str
    problems: int = Field(serialization_alias="n")
    responses: list[int]  # of each run
    fixed: int
    broken: int
    higher_is_better: bool
    p_value: float
    test: str
    errors: dict[str, Change]  # by metric
    out_of_tokens: Change | None
    length: Change | None
    guided: list[bool]  # of each run
    settings: list[str]  # that differ
    notices: list[str]
    # These are set once all tasks are compared.
    p_adjusted: float = 1.0
    significant: bool = False
    needed: ProblemsNeeded | None = None


class PooledChange(Change):
    """The plain average over tasks, each of which weighs the same."""

    tasks: list[str]
    metric: str  # or several, joined by "or"
    problems: int = Field(serialization_alias="n")
    fixed: int
    broken: int
    higher_is_better: bool
    p_value: float
    significant: bool


@dataclass
class Comparison:
    first: Run
    second: Run
    tasks: dict[str, TaskComparison] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    pooled: PooledChange | None = None  # where two or more tasks can be averaged

    def to_json(self) -> dict[str, Any]:
        """Programs take every key for a task, so the pooled change stands inside each."""
        pooled = self.pooled and self.pooled.model_dump(by_alias=True)
        rows = self.tasks.items()
        return {task: row.model_dump(by_alias=True) | {"pooled": pooled} for task, row in rows}


def compare(first: Run, second: Run, metric: str | None, any_prompt: bool = False) -> Comparison:
    """With no `metric`, each task is compared by its main one."""
    comparison, refusals = Comparison(first, second), []
    for run, other in ((first, second), (second, first)):
        if unshared := [task for task in run.tasks if task not in other.tasks]:
            comparison.notices.append(f"Only {run.name} has {', '.join(unshared)}.")
    for task in (task for task in first.tasks if task in second.tasks):
        try:
            compared = _compare_task(first.tasks[task], second.tasks[task], metric, any_prompt)
        except TcrError as error:
            refusals.append(f"{task} can't be compared: {error}")
            continue
        comparison.tasks[task] = compared
        comparison.notices += [f"{task}: {notice}" for notice in compared.notices]
        compared.notices += first.notices + second.notices
    if not comparison.tasks:
        unshared_tasks = f"The runs share no task. {' '.join(comparison.notices)}"
        raise TcrError(refusals[0] if refusals else unshared_tasks)
    comparison.notices += refusals
    tasks = comparison.tasks.values()
    for compared, p_adjusted in zip(tasks, stats.holm([t.p_value for t in tasks]), strict=True):
        compared.p_adjusted, compared.significant = p_adjusted, p_adjusted < stats.ALPHA
        if not compared.significant:
            compared.needed = problems_needed(compared.by_problem, compared.is_share, len(tasks))
    if len(poolable := _poolable(comparison)) > 1:
        comparison.pooled = _pooled(poolable)
    return comparison


def _poolable(comparison: Comparison) -> dict[str, TaskComparison]:
    """Shares that point the same way, of problems that no earlier task has counted."""
    rows: dict[str, TaskComparison] = {}
    counted: set[str] = set()
    left_out = defaultdict(list)
    for task, row in comparison.tasks.items():
        problems = comparison.first.tasks[task].by_problem()
        if not row.is_share:
            left_out["the scores are not just right or wrong"].append(task)
        elif any(row.higher_is_better != other.higher_is_better for other in rows.values()):
            left_out["the score points the other way"].append(task)
        elif len(counted.intersection(problems)) > _STRAY_COPIES * len(problems):
            left_out["another task has the same problems"].append(task)
        else:
            rows[task] = row
            counted.update(problems)
    for reason, tasks in left_out.items() if len(comparison.tasks) > 1 else ():
        comparison.notices.append(f"{', '.join(tasks)} can't be pooled, since {reason}.")
    return rows


def _pooled(tasks: dict[str, TaskComparison]) -> PooledChange:
    rows = list(tasks.values())
    interval, p_value = stats.pooled_change([row.by_problem for row in rows])
    return PooledChange(
        first=fmean(row.first for row in rows),
        second=fmean(row.second for row in rows),
        delta=fmean(row.delta for row in rows),
        interval=interval,
        is_share=True,
        by_problem=[change for row in rows for change in row.by_problem],
        tasks=list(tasks),
        metric=" or ".join(dict.fromkeys(row.metric for row in rows)),
        problems=sum(row.problems for row in rows),
        fixed=sum(row.fixed for row in rows),
        broken=sum(row.broken for row in rows),
        higher_is_better=rows[0].higher_is_better,
        p_value=p_value,
        significant=p_value < stats.ALPHA,
    )


def compare_answers_and_chains(first: Run, second: Run, any_prompt: bool) -> list[Comparison]:
    """By each task's main metric, and by the whole chain in the tasks that have one."""
    answers, runs = compare(first, second, None, any_prompt), (first, second)
    tasks = [task for task in answers.tasks if all(CHAIN in r.tasks[task].metrics for r in runs)]
    if not tasks:
        return [answers]
    first, second = (Run(run.name, {task: run.tasks[task] for task in tasks}) for run in runs)
    return [answers, compare(first, second, CHAIN, any_prompt)]


def problems_needed(changes: list[float], of_shares: bool, tests: int) -> ProblemsNeeded | None:
    """How many problems would show the change that was seen, were it the true one."""
    size, mean_square = abs(fmean(changes)), fmean(change**2 for change in changes)
    if size <= 1e-12:
        if not of_shares:
            return None
        size, mean_square = SMALL_CHANGE, max(mean_square, SMALL_CHANGE)
    problems = stats.problems_needed(size, mean_square, tests)
    if of_shares:
        # The exact test is stricter than its normal approximation, by about one problem's change.
        problems += math.ceil(2 / size)
    return ProblemsNeeded(problems=problems, for_change=size)


def _compare_task(
    first: TaskRun, second: TaskRun, metric: str | None, any_prompt: bool
) -> TaskComparison:
    pairs, notices = _pairs(first, second, any_prompt)
    metric, second_metrics = metric or first.main_metric(), second.metrics
    metrics = [name for name in first.metrics if name in second_metrics]
    if metric not in metrics:
        choices = ", ".join(name for name in metrics if name != OUT_OF_TOKENS)
        fix = (
            f"Choose from: {choices}." if choices else "Nor is any other, as after --predict_only."
        )
        raise TcrError(
            f"{metric} is not logged as a score for each problem, which lm-eval averages. {fix}"
        )
    if (change := _change(pairs, score(metric))) is None:
        raise TcrError(f"no problem has a value of {metric} in both runs.")
    if lacking := len(pairs) - len(change.by_problem):
        notices.append(f"{lacking} problems lack a value of {metric} in a run, and are left out.")
    sign = first.sign(metric)
    p_value, test = stats.paired_test(change.by_problem, change.is_share)
    faults = [name for name in metrics if name.startswith(ERROR_PREFIX) or name in UNJUDGED]
    optional = unrecorded(first.evaluations + second.evaluations)
    return TaskComparison(
        **dict(change),
        metric=metric,
        filter=first.filter,
        problems=len(change.by_problem),
        responses=[sum(len(pair[side]) for pair in pairs) for side in (0, 1)],
        fixed=sum(sign * value > 0 for value in change.by_problem),
        broken=sum(sign * value < 0 for value in change.by_problem),
        higher_is_better=sign > 0,
        p_value=p_value,
        test=test,
        errors={name: shift for name in faults if (shift := _change(pairs, score(name)))},
        out_of_tokens=_change(pairs, score(OUT_OF_TOKENS)),
        length=_change(pairs, _length, may_be_share=False),
        guided=[first.guided, second.guided],
        settings=differences(first.settings, second.settings, optional),
        notices=[*notices, *_format_warnings(pairs)],
    )


def _pairs(first: TaskRun, second: TaskRun, any_prompt: bool) -> tuple[list[Pair], list[str]]:
    """The problems that can be compared, and notices about those that can't."""
    versions = [task_run.settings.get("task version") for task_run in (first, second)]
    if first.reader and second.reader:  # Both were judged again, so only their problems matter.
        versions = [version and split_version(version)[0] for version in versions]
    if None not in versions and versions[0] != versions[1]:
        raise TcrError(f"its versions differ ({versions[0]} and {versions[1]}). Repeat one run.")
    if first.reader and second.reader and first.reader != second.reader:
        raise TcrError("the runs were scored by different readers. Add --reader any.")
    if first.filter != second.filter:
        raise TcrError(f"its filters differ ({first.filter} and {second.filter}). Give --filter.")
    in_first, in_second, notices = first.by_problem(), second.by_problem(), []
    shared = [(samples, in_second[key]) for key, samples in in_first.items() if key in in_second]
    if not shared:
        raise TcrError("the runs share no problem. Use the same data_seed, split and data.")
    if len(shared) < max(len(in_first), len(in_second)):
        notices.append(
            f"the runs have {len(in_first)} and {len(in_second)} problems. "
            f"Only the {len(shared)} that they share are compared."
        )
    alike = list(filter(_has_same_prompt, shared))
    if 2 * len(alike) < len(shared) and not any_prompt:
        raise TcrError(
            f"the prompts differ in {len(shared) - len(alike)} of {len(shared)} problems, as with "
            "another chat template, system prompt or demonstrations (which a few-shot seed, "
            "--samples or the number of processes can change). To go on, add --any-prompt."
        )
    if unlike := len(shared) - len(alike):
        fate = "They count all the same." if any_prompt else "They are left out."
        notices.append(f"the prompts of {unlike} problems differ. {fate}")
    return shared if any_prompt else alike, notices


def _has_same_prompt(pair: Pair) -> bool:
    first, second = ({sample.prompt_hash for sample in samples} for samples in pair)
    return bool(first & second)


def _length(sample: Sample) -> int | None:
    return None if sample.text is None else len(sample.text)


def _change(pairs: list[Pair], measure: Measure, may_be_share: bool = True) -> Change | None:
    all_means = ((mean_of(first, measure), mean_of(second, measure)) for first, second in pairs)
    if not (means := [(a, b) for a, b in all_means if a is not None and b is not None]):
        return None
    samples = (sample for first, second in pairs for sample in first + second)
    of_shares = may_be_share and is_share(samples, measure)
    # Means of the same scores in another order are equal, whatever the rounding.
    by_problem = [0.0 if math.isclose(a, b, abs_tol=1e-12) else b - a for a, b in means]
    return Change(
        first=fmean(a for a, _ in means),
        second=fmean(b for _, b in means),
        delta=fmean(by_problem),
        interval=(stats.paired_interval if of_shares else stats.student)(by_problem),
        is_share=of_shares,
        by_problem=by_problem,
    )


def _format_warnings(pairs: list[Pair]) -> Iterator[str]:
    changes = {fate: _change(pairs, measure) for fate, measure in _LOST_RESPONSES.items()}
    has_text = pairs[0][0][0].text is not None
    if has_text and not (changes[_STOPS] or changes[_RUNS_OUT]):
        yield "the logs don't say which responses were cut off, so that is not checked."
    for fate, change in changes.items():
        if change and abs(change.delta) >= WORTH_A_WARNING - 1e-9:
            yield (
                f"warning: {change.first:.1%} and {change.second:.1%} of the responses {fate}. "
                "Such responses hide their errors, so part of any change may be one of format."
            )
