"""A comparison in tables, a chart and plain words."""

from dataclasses import replace
from typing import TYPE_CHECKING

from lm_eval_tcr.reporting.sections import (
    Block,
    Cell,
    Chart,
    Notice,
    Rows,
    Section,
    Table,
    metric_label,
)
from lm_eval_tcr.runs.comparison import Change, Comparison, TaskComparison
from lm_eval_tcr.runs.run import Run
from lm_eval_tcr.stats import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SETTINGS = 8
TaskRows = list[tuple[str, TaskComparison]]


def pair_title(first: Run, second: Run) -> str:
    return f"A = {first.name}, B = {second.name}"


def comparison_section(comparisons: list[Comparison]) -> Section:
    """Of one pair of runs, under one or more metrics."""
    first, second = comparisons[0].first, comparisons[0].second
    name, title = f"{second.name}-against-{first.name}", pair_title(first, second)
    notices = dict.fromkeys(notice for c in comparisons for notice in c.notices)
    notes = [title, *notices]
    rows = [(task, row) for c in comparisons for task, row in c.tasks.items()]
    blocks: list[Block] = [*map(Notice, notices)]
    if settings := list(dict.fromkeys(line for _, row in rows for line in row.settings)):
        if len(settings) > _MOST_SETTINGS:
            settings[_MOST_SETTINGS:] = [f"and {len(settings) - _MOST_SETTINGS} more"]
        blocks.append(f"Settings that differ: {'; '.join(settings)}.")
    blocks.append(replace(_main_table(name, rows), notes=notes))
    blocks += [_in_words(t, row, len(c.tasks)) for c in comparisons for t, row in c.tasks.items()]
    if shares := [(task, row) for task, row in rows if row.is_share]:
        caption = "The change from A to B, with its 95% interval."
        blocks.append(Chart(name, caption, lambda: _draw(shares, title)))
    for table in (_errors(name, dict(rows)), _out_of_tokens(name, dict(rows))):
        if table.rows:
            blocks.append(replace(table, notes=notes))
    return Section(title, blocks)


def _draw(rows: TaskRows, title: str) -> "Figure":
    """`tcr compare` draws nothing, and so need not wait for matplotlib to load."""
    from lm_eval_tcr.reporting.figures.of_runs import changes

    return changes(rows, title)


def _cells(change: Change, digits: int = 3) -> list[Cell]:
    scale, digits = (100, 1) if change.is_share else (1, digits)
    means = (Estimate(mean, None, scale, digits) for mean in (change.first, change.second))
    return [*means, Estimate(change.delta, change.interval, scale, digits, signed=True)]


def _main_table(name: str, rows: TaskRows) -> Table:
    header = ["task", "metric", "n", "A", "B", "change", "fixed", "broken", "p", "p, Holm"]
    cells: Rows = [
        [
            *(task, metric_label(row.metric, row.filter), row.problems, *_cells(row)),
            *(row.fixed, row.broken, row.p_value, row.p_adjusted),
        ]
        for task, row in rows
    ]
    tests = " or ".join(dict.fromkeys(row.test for _, row in rows))
    caption = f"Shares in %, with 95% intervals; n problems; {tests} test, two-sided."
    if any(max(row.responses) > row.problems for _, row in rows):
        caption += " A problem's responses are averaged, and count once."
    return Table(name, caption, header, cells)


def _in_words(task: str, row: TaskComparison, tasks: int) -> str:
    subject = f"{task}, {row.metric}:"
    if row.significant:
        is_better = (row.delta > 0) == row.higher_is_better
        corrected = f", after correcting for {tasks} tasks" if tasks > 1 else ""
        return f"{subject} B is {'better' if is_better else 'worse'} than A{corrected}."
    noun = "problems" if row.problems > 1 else "problem"
    text = f"{subject} {row.problems:,} {noun} can't tell the runs apart."
    if row.needed:
        needed, size = row.needed.problems, row.needed.for_change
        change = f"{100 * size:.3g} points" if row.is_share else f"{size:.2g}"
        rounded = int(float(f"{needed:.2g}"))
        is_enough = needed <= row.problems
        fate = "probably have shown" if is_enough else f"take about {rounded:,} to show"
        text += f" A true change of {change} would {fate}."
    return text


def _errors(name: str, tasks: dict[str, TaskComparison]) -> Table:
    rows: Rows = []
    for task, row in tasks.items():
        for metric, change in row.errors.items():
            if change.first or change.second:
                rows.append([task, metric, *_cells(change)])
        if row.length:
            rows.append([task, "length in characters", *_cells(row.length, digits=0)])
    caption = "First errors in % of responses, and length. The 95% intervals are not corrected."
    return Table(f"{name}-errors", caption, ["task", "measure", "A", "B", "change"], rows)


def _out_of_tokens(name: str, tasks: dict[str, TaskComparison]) -> Table:
    rows: Rows = [
        [task, *_cells(change)]
        for task, row in tasks.items()
        if (change := row.out_of_tokens) and (change.first or change.second)
    ]
    caption = "Responses that ran out of tokens before an answer, in %."
    return Table(f"{name}-out-of-tokens", caption, ["task", "A", "B", "change"], rows)
