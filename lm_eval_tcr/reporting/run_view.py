"""The sections of `tcr report` that show runs: their settings, scores, errors and comparisons."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.comparison_view import comparison_section, pair_title
from lm_eval_tcr.reporting.figures.of_runs import FIGURES
from lm_eval_tcr.reporting.horizon_view import horizon_section
from lm_eval_tcr.reporting.sections import (
    Block,
    Chart,
    Notice,
    Rows,
    Section,
    Table,
    metric_label,
    type_title,
)
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.comparison import compare, compare_answers_and_chains
from lm_eval_tcr.runs.horizons import horizon_of
from lm_eval_tcr.runs.run import CHAIN, OUT_OF_TOKENS, UNJUDGED, Run, TaskRun, by_family, tasks_of
from lm_eval_tcr.stats import Estimate

_MAIN_SETTINGS = (
    *("model", "pretrained", "mode", "heads", "selector", "combine", "tau"),
    *("scales_tau", "scaled_families", "do_sample", "split"),
)
_FURTHER_METRICS = (CHAIN, *UNJUDGED, OUT_OF_TOKENS)


def run_sections(runs: list[Run], metric: str | None, any_prompt: bool) -> list[Section]:
    """The other runs are compared with the first."""
    metrics = dict.fromkeys(
        name for _, _, task_run in _task_runs(runs) for name in task_run.metrics
    )
    if metric is not None and metric not in metrics:
        raise TcrError(f"No task has the metric {metric}. Choose from: {', '.join(metrics)}.")
    charts = _charts(runs)

    def with_charts(title: str, table: Table) -> Section:
        return Section(title, charts.pop(title, []) + ([table] if table.rows else []))

    sections = [
        _overview(runs),
        *_horizons(runs),
        with_charts("Accuracy", _accuracy(runs, metric)),
        *(_comparison(runs[0], run, metric, any_prompt) for run in runs[1:]),
        with_charts("Error types", _error_types(runs)),
        with_charts("Error rate by hop", _hop_errors(runs)),
    ]
    return sections + [Section(title, blocks) for title, blocks in charts.items()]


def _charts(runs: list[Run]) -> dict[str, list[Block]]:
    """By the title of their section."""
    charts: dict[str, list[Block]] = defaultdict(list)
    families = by_family(runs)
    for figure in FIGURES:
        for family in filter(figure.shown_if, families):
            name, caption = f"{figure.name}-{family.name}", f"{family.name}: {figure.caption}"
            charts[figure.section].append(Chart(name, caption, partial(figure.draw, family)))
    return charts


def _task_runs(runs: list[Run]) -> Iterator[tuple[str, Run, TaskRun]]:
    for task in tasks_of(runs):
        yield from ((task, run, run.tasks[task]) for run in runs if task in run.tasks)


def _overview(runs: list[Run]) -> Section:
    def setting(run: Run, name: str) -> str | None:
        values = (t.settings[name] for t in run.tasks.values() if name in t.settings)
        return ", ".join(dict.fromkeys(map(str, values))) or None

    shown = [name for name in _MAIN_SETTINGS if any(setting(run, name) for run in runs)]
    rows: Rows = [[run.name, *(setting(run, name) for name in shown)] for run in runs]
    table = Table("runs", "The main settings.", ["run", *shown], rows)
    notices = [text for run in runs for text in (*run.notices, *_readers(run))]
    return Section("Runs", [table, *map(Notice, notices)])


def _readers(run: Run) -> Iterator[str]:
    readers = [sample.reader for task_run in run.tasks.values() for sample in task_run.samples]
    if claims := readers.count("claims"):
        yield (
            f"{run.name}: {readers.count('template')} responses were read by the template and "
            f"{claims} by their claims. The error rate by hop counts only the template's steps."
        )


def _horizons(runs: list[Run]) -> list[Section]:
    horizons = [
        horizon_of(run.name, family.name, tasks, None)
        for family in by_family(runs)
        for run in runs
        if len(tasks := family.by_hops(run)) > 1 and all(CHAIN in t.metrics for t in tasks.values())
    ]
    return [horizon_section(horizons, charts=True)] if horizons else []


def _comparison(first: Run, second: Run, metric: str | None, any_prompt: bool) -> Section:
    """A pair that can't be compared must not cost the rest of the report."""
    try:
        if metric is None:
            return comparison_section(compare_answers_and_chains(first, second, any_prompt))
        return comparison_section([compare(first, second, metric, any_prompt)])
    except TcrError as error:
        return Section(pair_title(first, second), [Notice(str(error))])


def _accuracy(runs: list[Run], metric: str | None) -> Table:
    rows: Rows = []
    for task, run, task_run in _task_runs(runs):
        main = task_run.main_metric(metric)
        counts = len(task_run.by_problem()), len(task_run.samples)
        values = (estimates.estimate(task_run, name) for name in (main, *_FURTHER_METRICS))
        rows.append([task, run.name, *counts, metric_label(main, task_run.filter), *values])
    header = ["task", "run", "problems", "responses", "metric", "value", *_FURTHER_METRICS]
    caption = "Shares in %, with Wilson's 95% intervals over problems."
    return Table("accuracy", caption, header, rows)


def _error_types(runs: list[Run]) -> Table:
    rows: Rows = []
    for task, run, task_run in _task_runs(runs):
        shares = estimates.error_shares(task_run)
        key_types = estimates.key_types(shares)
        for name, of_errors in estimates.shares_of_errors(shares).items():
            mark = "key" if name in key_types else ""
            rows.append([task, run.name, type_title(name), shares[name], Estimate(of_errors), mark])
    header = ["task", "run", "type", "of responses", "of errors", "key"]
    return Table("error-types", "First errors in %, with 95% intervals.", header, rows)


def _hop_errors(runs: list[Run]) -> Table:
    hops = {task: count for family in by_family(runs) for count, task in family.tasks.items()}
    rows: Rows = [
        [task, run.name, "end" if hop > hops[task] else str(hop), problems, rate]
        for task, run, task_run in _task_runs(runs)
        if task in hops
        for hop, (rate, problems) in estimates.error_rates(task_run).items()
    ]
    header = ["task", "run", "hop", "problems that reach it", "error rate"]
    return Table("hop-errors", "The error rate at each hop in %, with 95% intervals.", header, rows)
