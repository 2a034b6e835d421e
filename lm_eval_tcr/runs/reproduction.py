"""Computes every figure of a reproduction from its finished cells."""

import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval_tcr import stats
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.cells import METHODS, Records, finished_cells
from lm_eval_tcr.runs.comparison import compare
from lm_eval_tcr.runs.logs.pooling import pool_run, tell_of_doubtful_scores
from lm_eval_tcr.runs.logs.settings import weights_conflict
from lm_eval_tcr.runs.reproduction_caveats import caveats, unlike_batches
from lm_eval_tcr.runs.run import ANSWER, CHAIN, Run, Sample, TaskRun
from lm_eval_tcr.storage.reproductions import (
    LAYOUT_FILE,
    Accuracy,
    CellTiming,
    Cost,
    DecodingTime,
    ErrorTypes,
    Layout,
    Mean,
    MeansByMethod,
    Report,
)

VALID = "exact_match_valid"
AVERAGE = "average"
# The pairs of methods that are compared, besides each method with `base`.
_PAIRS = (
    *(("ours", "tcr"), ("ours", "dola"), ("ours", "sham"), ("focus", "ours")),
    *(("tcr", "sham"), ("tcr", "rr"), ("tcr", "random"), ("tcr-gold", "random-gold")),
)
_PAPER_VALUES = Path(__file__).with_name("paper_values.json")


def compute_report(out: Path) -> Report:
    """The tasks are those of the last command. The methods and seeds are all that are there."""
    if not (out / LAYOUT_FILE).is_file():
        raise TcrError(f"{out} holds no reproduction. Run the command without --report.")
    layout = Layout.read(out / LAYOUT_FILE)
    shown = {*layout.tasks, *layout.error_tasks, *layout.sweep_tasks, *layout.other_tasks}
    records = {cell: record for cell, record in finished_cells(out).items() if cell.task in shown}
    if not records:
        raise TcrError(f"No cell in {out} is finished. Run the command without --report.")
    unlike_cells = caveats(layout, records)
    notices = list(unlike_cells)
    runs = _runs_by_method(out, records, notices)
    base = runs["base"].tasks if "base" in runs else {}
    table_2 = {m: _accuracy(runs, layout.tasks, m, notices) for m in (CHAIN, ANSWER, VALID)}
    big_gsm = _accuracy(runs, layout.other_tasks, ANSWER, notices)
    return Report(
        **layout.model_dump(exclude={"cells"}, exclude_unset=True),
        caveats=unlike_cells,
        methods={method: _method_settings(method, records) for method in runs},
        table_1=next((record.hit_at_1 for record in records.values() if record.hit_at_1), None),
        table_2=table_2,
        table_4={task: _error_types(base[task]) for task in layout.error_tasks if task in base},
        figure_8={metric: _shares(runs, layout.sweep_tasks, metric) for metric in (CHAIN, ANSWER)},
        big_gsm=big_gsm,
        tokens=_response_lengths(runs, layout.tasks),
        cost=_costs(list(runs), layout.tasks, records),
        unlike_batches=unlike_batches(records),
        cells={
            str(cell): CellTiming(problems=record.problems, **dict(record.time))
            for cell, record in records.items()
        },
        paper=json.loads(_PAPER_VALUES.read_bytes()).get(layout.protocol),
        notices=list(dict.fromkeys(notices)),
    )


def _runs_by_method(out: Path, records: Records, notices: list[str]) -> dict[str, Run]:
    """Each method's seeds are pooled."""
    runs = {name: Run(name) for name in METHODS if any(cell.method == name for cell in records)}
    for cell in records:
        run = pool_run(cell.folder(out), cell.method)
        task_run = run.tasks[cell.task]
        notices += [notice.removeprefix(f"{run.name}: ") for notice in run.notices]
        if (pooled := runs[cell.method].tasks.setdefault(cell.task, task_run)) is not task_run:
            pooled.samples += task_run.samples
            pooled.evaluations += task_run.evaluations
        if conflict := weights_conflict(pooled.evaluations):
            raise TcrError(
                f"The seeds in {cell.folder(out).parent} were run with different weights "
                f"({conflict}).\nDelete that folder, and repeat the command without --report."
            )
    for run in runs.values():
        tell_of_doubtful_scores(run, "--gen-kwargs")
        notices += run.notices
    return runs


def _method_settings(method: str, records: Records) -> dict[str, Any]:
    cells = [cell for cell in records if cell.method == method]
    distinct: dict[str, list[Any]] = defaultdict(list)
    for cell in cells:
        for name, value in records[cell].settings.items():
            if value not in distinct[name]:
                distinct[name].append(value)
    settings = {name: values if values[1:] else values[0] for name, values in distinct.items()}
    return settings | {"seeds": sorted({cell.seed for cell in cells})}


def _share(task_run: TaskRun, metric: str) -> Mean | None:
    if (estimate := estimates.estimate(task_run, metric)) is None:
        return None
    return Mean(
        value=estimate.value,
        ci=estimate.interval,
        n=len(estimates.problem_means(task_run, estimates.score(metric))),
        responses=sum(math.isfinite(sample.scores[metric]) for sample in task_run.samples),
    )


def _shares(runs: dict[str, Run], tasks: list[str], metric: str) -> MeansByMethod:
    """A task in which no response has the metric is left out."""
    shares = {}
    for method, run in runs.items():
        if task_runs := {task: run.tasks[task] for task in tasks if task in run.tasks}:
            by_task = {task: _share(task_run, metric) for task, task_run in task_runs.items()}
            shares[method] = {task: share for task, share in by_task.items() if share}
    return shares


def _average(tasks: list[list[float]], paired: bool) -> Mean:
    """From each task's values by problem. The tasks weigh the same."""
    interval = stats.average_interval(tasks, paired)
    return Mean(value=fmean(map(fmean, tasks)), ci=interval, n=sum(map(len, tasks)))


def _accuracy(runs: dict[str, Run], tasks: list[str], metric: str, notices: list[str]) -> Accuracy:
    """An average is given only over all of the tasks, so that any two can be compared."""
    shares = _shares(runs, tasks, metric)
    for method, by_task in shares.items():
        if len(by_task) == len(tasks) > 1:
            task_runs = (runs[method].tasks[task] for task in tasks)
            means = [estimates.problem_means(t, estimates.score(metric)) for t in task_runs]
            by_task[AVERAGE] = _average(means, paired=False)
    changes: MeansByMethod = {}
    against_base = [(method, "base") for method in shares if method != "base"]
    for pair in (*against_base, *_PAIRS):
        common = [task for task in tasks if all(task in shares.get(name, ()) for name in pair)]
        if not common:
            continue
        second, first = (Run(name, {t: runs[name].tasks[t] for t in common}) for name in pair)
        title = " less ".join(pair)
        try:
            comparison = compare(first, second, metric)
        except TcrError as error:
            notices.append(f"{title}: {error}")
            continue
        if pair in against_base and metric != VALID:
            notices += [f"{title}, {notice}" for notice in comparison.notices]
        changes[title] = {
            task: Mean(
                value=row.delta, ci=row.interval, n=row.problems, fixed=row.fixed, broken=row.broken
            )
            for task, row in comparison.tasks.items()
        }
        if len(comparison.tasks) == len(tasks) > 1:
            by_problem = [row.by_problem for row in comparison.tasks.values()]
            changes[title][AVERAGE] = _average(by_problem, paired=True)
    return Accuracy(shares=shares, changes=changes)


def _error_types(task_run: TaskRun) -> ErrorTypes:
    shares = estimates.error_shares(task_run)
    key_types, of_errors = estimates.key_types(shares), estimates.shares_of_errors(shares)
    key_share = None
    if problems := len({sample.problem for sample in task_run.samples if sample.error_metric}):
        value = min(1.0, math.fsum(of_errors[name] for name in key_types))
        key_share = Mean(value=value, ci=stats.wilson(value, problems), n=problems)
    return ErrorTypes(
        exact_match_valid=_share(task_run, VALID),
        chain_correct=_share(task_run, CHAIN),
        off_template=_share(task_run, "off_template"),
        incomplete=_share(task_run, "incomplete"),
        key_types=key_types,
        key_share=key_share,
        types=of_errors,
    )


def _response_lengths(runs: dict[str, Run], tasks: list[str]) -> MeansByMethod:
    """In tokens, thinking included."""
    lengths: MeansByMethod = defaultdict(dict)
    for method, run in runs.items():
        for task in tasks:
            task_run = run.tasks.get(task)
            if task_run and all(sample.trace for sample in task_run.samples):
                means = estimates.problem_means(task_run, _token_count)
                interval = stats.student(means)
                lengths[method][task] = Mean(value=fmean(means), ci=interval, n=len(means))
    return lengths


def _token_count(sample: Sample) -> int | None:
    return len(sample.trace.tokens) if sample.trace else None


def _costs(methods: list[str], tasks: list[str], records: Records) -> dict[str, Cost]:
    """Each method is set against `base` on the tasks on which it was timed."""
    timings: dict[tuple[str, str], list[DecodingTime]] = defaultdict(list)
    for cell, record in records.items():
        if record.time.responses:
            timings[cell.method, cell.task].append(record.time)

    def per_response(method: str, timed_tasks: list[str]) -> DecodingTime | None:
        if not timed_tasks or any((method, task) not in timings for task in timed_tasks):
            return None
        totals = [DecodingTime.total(timings[method, task]) for task in timed_tasks]
        return DecodingTime(
            responses=sum(total.responses for total in totals),
            wall=fmean(total.wall / total.responses for total in totals),
            cpu=fmean(total.cpu / total.responses for total in totals),
        )

    costs = {}
    for method in methods:
        timed_tasks = [task for task in tasks if (method, task) in timings]
        if timing := per_response(method, timed_tasks):
            base = per_response("base", timed_tasks)
            costs[method] = Cost(
                **dict(timing),
                wall_over_base=timing.wall / base.wall if base and base.wall else None,
                cpu_over_base=timing.cpu / base.cpu if base and base.cpu else None,
            )
    return costs
