"""The sections of `tcr report` that show runs: their scores, comparisons, errors and settings."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.comparison_view import comparison_section, overall_table, pair_title
from lm_eval_tcr.reporting.figures.of_runs import FIGURES
from lm_eval_tcr.reporting.horizon_view import horizon_section
from lm_eval_tcr.reporting.sections import (
    Block,
    Chart,
    Fold,
    Notice,
    Rows,
    Section,
    Table,
    folded_if_many,
    metric_label,
    type_title,
)
from lm_eval_tcr.reporting.summary_view import summary_section
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.comparison import Comparison, compare, compare_answers_and_chains
from lm_eval_tcr.runs.horizons import Horizon, horizon_of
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
    charts, horizons = _charts(runs), _horizons(runs)
    pairs = [_compared(runs[0], run, metric, any_prompt) for run in runs[1:]]
    compared = [pair for pair in pairs if isinstance(pair, list)]

    def with_charts(title: str, table: Table) -> Section:
        drawn = charts.pop(title, [])
        return Section(title, drawn + [replace(table, folded=bool(drawn))] * bool(table.rows))

    sections = [
        summary_section(runs, horizons, compared),
        *([horizon_section(horizons, on_page=True)] if horizons else []),
        with_charts("Accuracy", _accuracy(runs, metric)),
        _comparisons(pairs),
        with_charts("Error types", _error_types(runs)),
        with_charts("Error rate by hop", _hop_errors(runs)),
    ]
    further = [Section(title, blocks) for title, blocks in charts.items()]
    return [*sections, *further, _overview(runs)]


def _charts(runs: list[Run]) -> dict[str, list[Block]]:
    """By the title of their section. Of many families, only the first is open."""
    charts: dict[str, list[Block]] = defaultdict(list)
    families = by_family(runs)
    for figure in FIGURES:
        for family in filter(figure.shown_if, families):
            name, caption = f"{figure.name}-{family.name}", f"{family.name}: {figure.caption}"
            chart, blocks = (
                Chart(name, caption, partial(figure.draw, family)),
                charts[figure.section],
            )
            blocks.append(Fold(family.name, [chart], not blocks) if families[2:] else chart)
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
    return Section("Runs", [table, *folded_if_many([*map(Notice, notices)], "how they were read")])


def _readers(run: Run) -> Iterator[str]:
    readers = [sample.reader for task_run in run.tasks.values() for sample in task_run.samples]
    if claims := readers.count("claims"):
        yield (
            f"{run.name}: {readers.count('template')} responses were read by the template and "
            f"{claims} by their claims. The error rate by hop counts only the template's steps."
        )


def _horizons(runs: list[Run]) -> list[Horizon]:
    return [
        horizon_of(run.name, family.name, tasks, None)
        for family in by_family(runs)
        for run in runs
        if len(tasks := family.by_hops(run)) > 1 and all(CHAIN in t.metrics for t in tasks.values())
    ]


def _compared(
    first: Run, second: Run, metric: str | None, any_prompt: bool
) -> list[Comparison] | Notice:
    """A pair that can't be compared must not cost the rest of the report."""
    try:
        if metric is None:
            return compare_answers_and_chains(first, second, any_prompt)
        return [compare(first, second, metric, any_prompt)]
    except TcrError as error:
        return Notice(f"{pair_title(first, second)}: {error}")


def _comparisons(pairs: list[list[Comparison] | Notice]) -> Section:
    blocks: list[Block] = []
    for pair in pairs:
        if isinstance(pair, Notice):
            blocks.append(pair)
        else:
            section = comparison_section(pair, on_page=True)
            blocks.append(Fold(section.title, section.blocks, is_open=len(pairs) == 1))
    compared = [comparison for pair in pairs if isinstance(pair, list) for comparison in pair]
    if compared and (table := overall_table(compared)).rows:
        blocks.insert(0, table)
    return Section("Comparisons", blocks)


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
