"""Every figure of a reproduction, from its finished cells. Shares run from 0 to 1."""

import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval_tcr import stats
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs import cells, estimates
from lm_eval_tcr.runs.cells import Cell, Timing
from lm_eval_tcr.runs.comparison import compare
from lm_eval_tcr.runs.logs.pooling import pool_notices
from lm_eval_tcr.runs.logs.settings import weights_conflict
from lm_eval_tcr.runs.reading import read_runs
from lm_eval_tcr.runs.run import ANSWER, CHAIN, Run, TaskRun

VALID = "exact_match_valid"
AVERAGE = "average"
# Besides each method against `base`.
_PAIRS = (
    *(("ours", "tcr"), ("ours", "dola"), ("ours", "sham")),
    *(("tcr", "sham"), ("tcr", "rr"), ("tcr", "random"), ("tcr-gold", "random-gold")),
)
_PAPER_VALUES = Path(__file__).with_name("paper_values.json")
_TABLES = ("tasks", "error_tasks", "sweep_tasks", "other_tasks")
_OF_THE_VOTE = {"heads", "selector_weights", "tau", "votes", "scope", "entropy"}
_ALIKE_BATCHES = 1.25
Figures = dict[str, Any]
Records = dict[Cell, dict[str, Any]]


def figures_of(out: Path) -> Figures:
    """The tasks are those of the last command, and the methods and seeds all that are there."""
    if not (out / cells.LAYOUT).is_file():
        raise TcrError(f"{out} holds no reproduction. Run the command without --report.")
    layout = cells.read_stored(out / cells.LAYOUT)
    shown = {task for table in _TABLES for task in layout[table]}
    records = {c: own for c, own in cells.finished_cells(out).items() if c.task in shown}
    if not records:
        raise TcrError(f"No cell in {out} is finished. Run the command without --report.")
    notices = _unfinished(layout.pop("cells"), records) + _mixed_settings(records)
    notices += _unlike_sham(records)
    if layout["split"] == "validation" and {"tcr", "ours"} & {cell.method for cell in records}:
        notices.append("A fit chooses tau and its rule on validation problems, perhaps on these.")
    layout["caveats"] = list(dict.fromkeys(notices))
    runs = _runs(out, records, notices)
    tasks, base = layout["tasks"], runs.get("base", Run("base")).tasks
    hits = (record["hit_at_1"] for record in records.values() if record["hit_at_1"])
    return layout | {
        "methods": {name: _method(name, records) for name in runs},
        "table_1": next(hits, None),
        "table_2": {
            metric: _accuracy(runs, tasks, metric, notices) for metric in (CHAIN, ANSWER, VALID)
        },
        "table_4": {task: _errors(base[task]) for task in layout["error_tasks"] if task in base},
        "figure_8": {m: _shares(runs, layout["sweep_tasks"], m) for m in (CHAIN, ANSWER)},
        "big_gsm": _accuracy(runs, layout["other_tasks"], ANSWER, notices),
        "tokens": _tokens(runs, tasks),
        "cost": _cost(list(runs), tasks, records),
        "unlike_batches": _unlike_batches(records),
        "cells": {
            str(c): {"problems": own["problems"]} | own["time"] for c, own in records.items()
        },
        "paper": json.loads(_PAPER_VALUES.read_bytes()).get(layout["protocol"]),
        "notices": list(dict.fromkeys(notices)),
    }


def _runs(out: Path, records: Records, notices: list[str]) -> dict[str, Run]:
    """For each method, with its seeds pooled."""
    runs = {name: Run(name) for name in cells.METHODS if any(c.method == name for c in records)}
    for cell in records:
        (run,) = read_runs([cell.folder(out)])
        log = run.tasks[cell.task]
        own = [notice.partition(": ")[2] for notice in run.notices]
        later = list(pool_notices(cell.task, log))
        notices += [line for line in own if "not the paper's" not in line and line not in later]
        if (pooled := runs[cell.method].tasks.setdefault(cell.task, log)) is not log:
            pooled.samples += log.samples
            pooled.evaluations += log.evaluations
        if other := weights_conflict(pooled.evaluations):
            folder = cell.folder(out).parent
            raise TcrError(
                f"The seeds in {folder} were run with different weights ({other}).\n"
                "Delete that folder, and repeat the command without --report."
            )
    for run in runs.values():
        for task, log in run.tasks.items():
            notices += [f"{run.name}: {line}" for line in pool_notices(task, log, "--gen-kwargs")]
    return runs


def _unfinished(wanted: dict[str, int], records: Records) -> list[str]:
    done = {str(cell): record["problems"] for cell, record in records.items()}
    if not (lacking := [name for name, count in wanted.items() if done.get(name, 0) < count]):
        return []
    share = f"{len(lacking)} of the last command's {len(wanted)} cells"
    return [f"Unfinished: {share}, such as {lacking[0]}."]


def _mixed_settings(records: Records) -> list[str]:
    """Methods that were run at different times may have had different bundles."""
    seen: dict[tuple[str, str], dict[Any, str]] = defaultdict(dict)
    for cell, record in records.items():
        if cell.method not in ("ours", "exp1", "exp2"):
            for name in record["settings"].keys() & _OF_THE_VOTE:
                seen[cell.task, name].setdefault(record["settings"][name], cell.method)
    return [
        f"warning: {' and '.join(methods.values())} were run with different {name}."
        for (_, name), methods in seen.items()
        if len(methods) > 1
    ]


def _unlike_sham(records: Records) -> list[str]:
    """Under sampling, a lower threshold gains by writing the likeliest token more often."""
    shams = {c.task: own["settings"].get("tau") for c, own in records.items() if c.method == "sham"}
    notices = []
    for cell, record in records.items():
        if cell.method == "ours" and cell.task in shams:
            own, sham = record["settings"], shams[cell.task]
            scaled = cell.task.rpartition("_")[0] in own.get("scaled_families", "").split("+")
            tau = own.get("scales_tau", own["tau"]) if scaled else own["tau"]
            if tau != sham:
                notices.append(
                    f"warning: sham has a tau of {sham} where ours has {tau}, so ours less sham is "
                    f"partly the trigger's doing. Run the two in another folder with --tau {tau}."
                )
    return notices


def _method(name: str, records: Records) -> dict[str, Any]:
    own = {cell: record["settings"] for cell, record in records.items() if cell.method == name}
    values: dict[str, list[Any]] = defaultdict(list)
    for key, value in (item for settings in own.values() for item in settings.items()):
        values[key] += [value] * (value not in values[key])
    settings = {key: found[0] if len(found) == 1 else found for key, found in values.items()}
    return settings | {"seeds": sorted({cell.seed for cell in own})}


def _share(log: TaskRun, metric: str) -> dict[str, Any] | None:
    if (found := estimates.estimate(log, metric)) is None:
        return None
    n = len(estimates.problem_means(log, metric))
    responses = sum(math.isfinite(own.scores[metric]) for own in log.samples)
    return {"value": found.value, "ci": found.interval, "n": n, "responses": responses}


def _shares(runs: dict[str, Run], tasks: list[str], metric: str) -> dict[str, dict[str, Any]]:
    """By method, then by task. A task in which no response has the metric is left out."""
    return {
        name: {t: own for t in tasks if t in run.tasks and (own := _share(run.tasks[t], metric))}
        for name, run in runs.items()
        if run.tasks.keys() & set(tasks)
    }


def _average(tasks: list[list[float]], paired: bool) -> dict[str, Any]:
    ends = stats.average_interval(tasks, paired)
    return {"value": fmean(map(fmean, tasks)), "ci": ends, "n": sum(map(len, tasks))}


def _accuracy(
    runs: dict[str, Run], tasks: list[str], metric: str, notices: list[str]
) -> dict[str, Any]:
    """There is an average only over all of the tasks, so that any two can be compared."""
    shares, changes = _shares(runs, tasks, metric), {}
    for name, own in shares.items():
        if len(own) == len(tasks) > 1:
            means = [estimates.problem_means(runs[name].tasks[task], metric) for task in tasks]
            own[AVERAGE] = _average(means, paired=False)
    for pair in (*((name, "base") for name in shares if name != "base"), *_PAIRS):
        common = [task for task in tasks if all(task in shares.get(name, ()) for name in pair)]
        if not common:
            continue
        second, first = (Run(name, {t: runs[name].tasks[t] for t in common}) for name in pair)
        title = " less ".join(pair)
        try:
            result = compare(first, second, metric)
        except TcrError as error:
            notices.append(f"{title}: {error}")
            continue
        if pair[1] == "base" and metric != VALID:
            notices += [f"{title}, {notice}" for notice in result.notices]
        changes[title] = {
            task: {"value": row.change.delta, "ci": row.change.interval, "n": row.problems}
            | {"fixed": row.fixed, "broken": row.broken}
            for task, row in result.tasks.items()
        }
        if len(result.tasks) == len(tasks) > 1:
            changes[title][AVERAGE] = _average(
                [row.change.by_problem for row in result.tasks.values()], paired=True
            )
    return {"shares": shares, "changes": changes}


def _errors(log: TaskRun) -> dict[str, Any]:
    shares = estimates.error_shares(log)
    key, total = estimates.key_types(shares), sum(own.value for own in shares.values())
    erring = len({own.problem for own in log.samples if own.error_metric})
    key_share = None
    if erring:
        value = min(1.0, sum(shares[name].value for name in key) / total)
        key_share = {"value": value, "ci": stats.wilson(value, erring), "n": erring}
    metrics = (VALID, CHAIN, "off_template", "incomplete")
    return {metric: _share(log, metric) for metric in metrics} | {
        "key_types": key,
        "key_share": key_share,
        "types": {name: own.value / total for name, own in shares.items()},
    }


def _tokens(runs: dict[str, Run], tasks: list[str]) -> dict[str, dict[str, Any]]:
    """The length of a response, thinking included."""
    lengths: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, run in runs.items():
        for task, log in ((task, run.tasks[task]) for task in tasks if task in run.tasks):
            if all(own.trace for own in log.samples):
                means = [
                    fmean(len(own.trace.tokens) for own in samples if own.trace)
                    for samples in log.by_problem().values()
                ]
                found = {"value": fmean(means), "ci": stats.student(means), "n": len(means)}
                lengths[name][task] = found
    return dict(lengths)


def _unlike_batches(records: Records) -> list[str]:
    """The methods that were timed on another device than `base`, or in batches of another size."""
    batches: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for cell, record in records.items():
        batches[cell.method, cell.task] += record.get("batches", [])
    unlike = []
    for (method, task), own in batches.items():
        if own and (base := batches.get(("base", task))):
            less, more = sorted(fmean(batch["rows"] for batch in some) for some in (own, base))
            if more > _ALIKE_BATCHES * less or len({batch["device"] for batch in own + base}) > 1:
                unlike.append(method)
    return list(dict.fromkeys(unlike))


def _cost(methods: list[str], tasks: list[str], records: Records) -> dict[str, dict[str, Any]]:
    """Seconds a response, averaged over the tasks; and over `base`'s, on the same tasks."""
    parts = defaultdict(list)
    for cell, record in records.items():
        if record["time"]["responses"]:
            parts[cell.method, cell.task].append(Timing(**record["time"]))
    timings = {key: Timing.total(own) for key, own in parts.items()}

    def seconds(method: str, timed: list[str], clock: str) -> float:
        return fmean(
            getattr(timings[method, t], clock) / timings[method, t].responses for t in timed
        )

    cost: dict[str, dict[str, Any]] = {}
    for method in methods:
        if timed := [task for task in tasks if (method, task) in timings]:
            cost[method] = {"responses": sum(timings[method, task].responses for task in timed)}
            for clock in ("wall", "processor"):
                own = cost[method][clock] = seconds(method, timed, clock)
                base = all(("base", t) in timings for t in timed) and seconds("base", timed, clock)
                cost[method][f"{clock}_over_base"] = own / base if base else None
    return cost
