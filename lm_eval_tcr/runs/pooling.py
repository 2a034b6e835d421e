"""A RUN: the evaluations in one folder, pooled over seeds, task by task."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import HASHES, Evaluation, find_evaluations, load_results
from lm_eval_tcr.runs.sample_logs import SampleLog, read_logs
from lm_eval_tcr.runs.samples import ANSWER, ERROR_PREFIX, OUT_OF_TOKENS, Sample, hop_task
from lm_eval_tcr.runs.scoring import scored_samples, why_foreign
from lm_eval_tcr.runs.traces import read_trace
from lm_eval_tcr.runs.weights import UNKNOWN_WEIGHTS, weights_conflict, weights_known

_OF_THE_MODEL = (
    *("model", "pretrained", "mode", "heads", "selector"),
    *("combine", "tau", "guided", "peft"),
)
Measure = Callable[[Sample], float | None]


@dataclass
class TaskLog:
    filter: str
    filters: list[str]
    settings: dict[str, Any]
    higher_is_better: dict[str, Any]
    samples: list[Sample] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)  # whose samples count, newest first

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.samples for name in own.scores))

    @property
    def usual_metric(self) -> str:
        metrics = [name for name in self.metrics if name != OUT_OF_TOKENS]
        return ANSWER if ANSWER in metrics else next(iter(metrics), ANSWER)

    def sign(self, metric: str) -> int:
        """1 if more is better. A run with no results file doesn't say, but our shares do."""
        faults = ("off_template", "incomplete", OUT_OF_TOKENS)
        ours = metric not in faults and not metric.startswith(ERROR_PREFIX)
        return -1 if self.higher_is_better.get(metric, ours) is False else 1

    def by_problem(self) -> dict[str, list[Sample]]:
        clusters = defaultdict(list)
        for sample in self.samples:
            clusters[sample.problem].append(sample)
        return dict(clusters)


@dataclass
class Run:
    name: str
    tasks: dict[str, TaskLog] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why a log has no verdicts

    @property
    def guided(self) -> bool:
        return any(log.settings.get("guided") is True for log in self.tasks.values())

    @property
    def rescaled(self) -> list[str]:
        """The tasks whose triggers were decided by a bundle's scales."""
        return [
            task
            for task, own in ((task, log.settings) for task, log in self.tasks.items())
            if own.get("mode") in ("tcr", "tcr-gold") and "scales" in own
            if own.get("combine") == "rescale"
            or task.rpartition("_")[0] in filter(None, own.get("scaled_families", "").split("+"))
        ]

    def notice(self, text: str) -> None:
        if (line := f"{self.name}: {text}") not in self.notices:
            self.notices.append(line)


def score(metric: str) -> Measure:
    return lambda sample: sample.scores.get(metric)


def mean_of(samples: Iterable[Sample], measure: Measure) -> float | None:
    """None if no sample has a value."""
    values = [value for value in map(measure, samples) if value is not None]
    return fmean(counted) if (counted := list(filter(math.isfinite, values))) else None


def is_share(samples: Iterable[Sample], measure: Measure) -> bool:
    """Whether each response that has a value is simply right or wrong."""
    return all(value in (None, 0, 1) or math.isnan(value or 0) for value in map(measure, samples))


def task_order(task: str) -> tuple[str, int]:
    ours = hop_task(task)
    return (ours[0].name, ours[1]) if ours else (task, 0)


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [
        f"{name}: {first.get(name)!s:.60} and {second.get(name)!s:.60}"
        for name in {**first, **second}
        if first.get(name) != second.get(name)
        if name not in HASHES or (name in first and name in second)
    ]


def read_runs(paths: Sequence[Path], filter_name: str | None = None) -> list[Run]:
    runs = [
        read_run(path.expanduser(), name, filter_name)
        for path, name in zip(paths, run_names(paths), strict=True)
    ]
    known = dict.fromkeys(f for run in runs for log in run.tasks.values() for f in log.filters)
    if filter_name is not None and runs and filter_name not in known:
        raise TcrError(f"No task has the filter {filter_name}. Choose from: {', '.join(known)}.")
    for run in runs:
        if rescaled := run.rescaled:
            run.notice(f"{', '.join(rescaled)} had learned scales, which is not the paper's rule.")
        if run.guided:
            run.notice("Its fixed text was written for it, which is not the paper's protocol.")
            run.name += " (guided)"
    return runs


def run_names(paths: Sequence[Path]) -> list[str]:
    """The shortest endings that tell the paths apart."""
    parts = [path.expanduser().resolve().parts[1:] or ("run",) for path in paths]
    for length in range(1, max(map(len, parts), default=0) + 1):
        names = ["/".join(own[-length:]) for own in parts]
        if len(set(names)) == len(set(parts)):
            break
    else:
        return []
    return [
        f"{name} ({names[:index].count(name) + 1})" if name in names[:index] else name
        for index, name in enumerate(names)
    ]


def read_run(
    path: Path,
    name: str,
    filter_name: str | None = None,
    *,
    raw: bool = False,
    text: str | None = None,
) -> Run:
    """With `raw`, every response gets a verdict, and tasks that can have none are skipped.

    `text` is the file's content, if the caller has read it.
    """
    run, seen = Run(name), set[tuple[str, str, str]]()
    # Newest first, since a repeated evaluation replaces the one before it.
    evaluations = find_evaluations(path, text)[::-1]
    for evaluation in evaluations:
        try:
            load_results(evaluation)
            logs = read_logs(evaluation)
        except TcrError as error:
            if evaluation is evaluations[0] or not evaluations[0].date:
                raise
            run.notice(f"An older evaluation is left out. {error}")
            continue
        if not evaluation.results:
            run.notice(
                "There is no results file, so settings, task versions and the number of problems "
                "are unchecked."
            )
        for copy in evaluation.copies:
            run.notice(f"{copy} is named as a copy of another log, and is left out.")
        trace = read_trace(evaluation, run.notice)
        for log in logs:
            if raw and (reason := why_foreign(log)):
                run.skipped.append(reason)
                continue
            pooled = _task_log(run, log, filter_name, path, raw)
            samples = scored_samples(log, pooled.filter, trace, run.notice, raw=raw)
            if trace is not None and (lacking := sum(not own.trace for own in samples)):
                run.notice(f"The trace lacks {lacking} responses of {log.task}.")
            if new := _not_yet_counted(run, log, samples, seen, path):
                pooled.samples[:0] = new
                pooled.evaluations.append(evaluation)
    run.tasks = {task: run.tasks[task] for task in sorted(run.tasks, key=task_order)}
    _check_one_model(run)
    for task, pooled in run.tasks.items():
        for line in pool_notices(task, pooled):
            run.notice(line)
    return run


def _task_log(run: Run, log: SampleLog, wanted: str | None, path: Path, raw: bool) -> TaskLog:
    """Where the log's samples go, if it had the settings and the weights of those there."""
    task, evaluation, filters = log.task, log.evaluation, list(log.filters)
    chosen = wanted if wanted in filters else filters[0]
    if len(filters) > 1 and chosen != wanted and not raw:
        run.notice(f"{task} has the filters {', '.join(filters)}. {chosen} is used; see --filter.")
    own = TaskLog(
        chosen, filters, evaluation.settings(task), evaluation.get("higher_is_better", task)
    )
    pooled = run.tasks.setdefault(task, own)
    comparable = bool(evaluation.results) and any(other.results for other in pooled.evaluations)
    sides = [(o.settings if comparable else {}) | {"filter": o.filter} for o in (own, pooled)]
    weights = weights_conflict([evaluation, *pooled.evaluations])
    other = [line for line in differences(*sides) if not line.startswith(HASHES)]
    if other or weights:
        what = f"settings ({other[0]})" if other else f"weights ({weights})"
        raise TcrError(
            f"{path} holds several runs of {task}, with different {what}.\n"
            f"Name one run's results file, such as {evaluation.path}, or give each its own folder."
        )
    pooled.settings = own.settings | pooled.settings
    return pooled


def _not_yet_counted(
    run: Run, log: SampleLog, samples: list[Sample], seen: set[tuple[str, str, str]], path: Path
) -> list[Sample]:
    """Less those that a newer evaluation has too. `seen` holds task, seeds and problem."""
    task, evaluation, pooled = log.task, log.evaluation, run.tasks[log.task]
    seeds, known = evaluation.seeds(task), [bool(own.results) for own in pooled.evaluations]
    new = [own for own in samples if (task, seeds, own.problem) not in seen]
    seen |= {(task, seeds, own.problem) for own in new}
    if not known or (evaluation.results and all(known)):
        repeated = len(new) < len(samples)
    else:
        # With no results file, all that ties two logs to one model is lm-eval's folder for it.
        problems = {own.problem for own in pooled.samples}
        new = [own for own in samples if own.problem not in problems]
        repeated = len(new) < len(samples)
        apart = any(own.path.parent != log.path.parent for own in pooled.evaluations)
        one_known = bool(evaluation.results) or any(known)
        if (apart and (repeated or one_known)) or (evaluation.date and repeated and new):
            raise TcrError(
                f"{path} holds several logs of {task}, and no results file says whether they "
                f"are one model's or several runs. Name one, such as {log.path}."
            )
        if not evaluation.date:
            # A log that was renamed may be of any seed, so only its copy stands in for it.
            if not set(map(_content, samples)) <= set(map(_content, pooled.samples)):
                return samples
            run.notice(f"{log.path} repeats the responses of another log, and is left out.")
            return []
    if repeated:
        run.notice(
            f"{task} was run again with the same seeds. The newest responses count, in place of "
            f"{len(samples) - len(new)} of the {len(samples)} in {log.path}."
        )
    return new


def _content(sample: Sample) -> tuple[str, str]:
    return sample.problem, repr(sample.scores) if sample.text is None else sample.text


def _check_one_model(run: Run) -> None:
    logs = run.tasks.values()
    models = [{k: log.settings.get(k) for k in _OF_THE_MODEL} for log in logs]
    if mixed := [line for model in models for line in differences(models[0], model)]:
        run.notice(f"Its tasks were run with different settings ({mixed[0]}).")
    elif other := weights_conflict([*dict.fromkeys(e for log in logs for e in log.evaluations)]):
        run.notice(f"warning: its tasks were run with different weights ({other}).")


def pool_notices(task: str, log: TaskLog, option: str = "--gen_kwargs") -> Iterator[str]:
    """What a reader of this task's scores must know."""
    if not weights_known(log.evaluations):
        yield UNKNOWN_WEIGHTS.format(task=task, count=len(log.evaluations))
    fix = (
        f"Raise the limit with {option} max_gen_toks=N. A model that thinks needs a larger "
        "budget, or the model argument enable_thinking=False."
    )
    told = [own for own in log.samples if own.out_of_tokens is not None]
    if lost := sum(bool(own.out_of_tokens) for own in told):
        of_which = " for which it is recorded" * (len(told) < len(log.samples))
        yield (
            f"warning: {task}: {lost} of {len(told)} responses{of_which} ran out of tokens before "
            f"an answer, which lowers the score. {fix}"
        )
    untold = (own.text for own in log.samples if own.out_of_tokens is None and own.text)
    if thinking := sum(map(ends_in_thinking, untold)):
        yield (
            f"warning: {task}: {thinking} of {len(log.samples)} responses end inside their "
            f"thinking, most likely at the token limit, and have no answer. {fix}"
        )
