"""A RUN: the evaluations in one folder, pooled over seeds, task by task."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import Evaluation, find_evaluations, load_results
from lm_eval_tcr.runs.samples import Sample, hop_task, read_log, samples_of
from lm_eval_tcr.runs.traces import attach_trace

ANSWER, CHAIN = "exact_match", "chain_correct"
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

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.samples for name in own.scores))

    @property
    def usual_metric(self) -> str:
        metrics = self.metrics
        return ANSWER if ANSWER in metrics else next(iter(metrics), ANSWER)

    def sign(self, metric: str) -> int:
        """1 if more is better. A run with no results file doesn't say, but our shares do."""
        ours = metric not in ("off_template", "incomplete") and not metric.startswith("err_")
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
    ]


def read_runs(paths: Sequence[Path], filter_name: str | None = None) -> list[Run]:
    runs = [
        _read_run(path.expanduser(), name, filter_name)
        for path, name in zip(paths, _names(paths), strict=True)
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


def _names(paths: Sequence[Path]) -> list[str]:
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


def _read_run(path: Path, name: str, filter_name: str | None) -> Run:
    run, seen = Run(name), set()
    # Newest first, since a repeated evaluation replaces the one before it.
    for evaluation in reversed(find_evaluations(path)):
        try:
            load_results(evaluation, path)
            logs = {task: read_log(evaluation, task) for task in evaluation.logs}
        except TcrError as error:
            if not run.tasks:
                raise
            run.notice(f"An older evaluation is left out. {error}")
            continue
        if not evaluation.results:
            run.notice("There is no results file, so settings and task versions are unchecked.")
        own = {}
        for task, filters in logs.items():
            log = _log_for(run, evaluation, task, list(filters), filter_name, path)
            own[task] = samples_of(evaluation, task, log.filter, filters[log.filter], run.notice)
            seeds = evaluation.seeds(task)
            new = [a for a in own[task] if (task, seeds, a.problem) not in seen]
            if len(new) < len(own[task]) and not evaluation.results:
                raise TcrError(
                    f"{path} holds several logs of {task}, and no results file says whether they "
                    f"are one model's. Name one, such as {evaluation.logs[task]}."
                )
            if len(new) < len(own[task]):
                run.notice(f"{task} was run again with the same seeds. The newest responses count.")
            seen |= {(task, seeds, sample.problem) for sample in new}
            log.samples[:0] = new
        attach_trace(evaluation, own, run.notice)
    run.tasks = {task: run.tasks[task] for task in sorted(run.tasks, key=task_order)}
    models = [{k: log.settings.get(k) for k in _OF_THE_MODEL} for log in run.tasks.values()]
    if mixed := [line for model in models for line in differences(models[0], model)]:
        run.notice(f"Its tasks were run with different settings ({mixed[0]}).")
    return run


def _log_for(
    run: Run, evaluation: Evaluation, task: str, filters: list[str], wanted: str | None, path: Path
) -> TaskLog:
    chosen = wanted if wanted in filters else filters[0]
    if len(filters) > 1 and chosen != wanted:
        run.notice(f"{task} has the filters {', '.join(filters)}. {chosen} is used; see --filter.")
    own = TaskLog(
        chosen, filters, evaluation.settings(task), evaluation.get("higher_is_better", task)
    )
    log = run.tasks.setdefault(task, own)
    if other := differences(*(o.settings | {"filter": o.filter} for o in (own, log))):
        raise TcrError(
            f"{path} holds runs of {task} with different settings ({other[0]}).\n"
            f"Name one run's results file, such as {evaluation.path}, or give each its own folder."
        )
    return log
