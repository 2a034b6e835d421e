"""A comparison in tables, a chart and plain words."""

from collections.abc import Iterator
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
    counted,
    folded_if_many,
    listed,
    metric_label,
)
from lm_eval_tcr.runs.comparison import Change, Comparison, PooledChange, TaskComparison
from lm_eval_tcr.runs.run import Run
from lm_eval_tcr.stats import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SETTINGS, _FEW_ROWS = 8, 6
_AVERAGED = "A problem with several responses is fixed if their mean is better in B than in A."
TWO_COUNTS = (
    'With several responses to a problem, there are two counts of "fixed". A comparison counts a '
    "problem once, if the mean of its responses got better. The transcripts count pairs of "
    "responses, first with first and second with second, so one problem can have a fixed pair and "
    "a broken one. The verdicts rest on problems."
)
Overall = TaskComparison | PooledChange
TaskRows = list[tuple[str, TaskComparison]]


def pair_title(first: Run, second: Run) -> str:
    return f"A = {first.name}, B = {second.name}"


def comparison_section(comparisons: list[Comparison], on_page: bool = False) -> Section:
    """Of one pair of runs, under one or more metrics."""
    first, second = comparisons[0].first, comparisons[0].second
    name, title = f"{second.name}-against-{first.name}", pair_title(first, second)
    notices = dict.fromkeys(notice for c in comparisons for notice in c.notices)
    rows = [(task, row) for c in comparisons for task, row in c.tasks.items()]
    blocks: list[Block] = [text for comparison in comparisons for text in _in_words(comparison)]
    if any(row.is_share for _, row in rows):
        caption = "The change from A to B, with its 95% interval."
        blocks.append(Chart(name, caption, lambda: _draw(comparisons)))
    for table in (_main_table(name, rows), _errors(name, dict(rows)), _cut_off(name, dict(rows))):
        if table.rows:
            is_folded = on_page and (table.name != name or len(rows) > _FEW_ROWS)
            blocks.append(replace(table, notes=[title, *notices], folded=is_folded))
    if any(max(row.responses) > row.problems for _, row in rows):
        blocks.append(TWO_COUNTS if on_page else _AVERAGED)
    if settings := list(dict.fromkeys(line for _, row in rows for line in row.settings)):
        if len(settings) > _MOST_SETTINGS:
            settings[_MOST_SETTINGS:] = [f"and {len(settings) - _MOST_SETTINGS} more"]
        blocks.append(f"Settings that differ: {'; '.join(settings)}.")
    return Section(title, blocks + folded_if_many([*map(Notice, notices)], "this comparison"))


def _draw(comparisons: list[Comparison]) -> "Figure":
    """`tcr compare` draws nothing, and so need not wait for matplotlib to load."""
    from lm_eval_tcr.reporting.figures.of_runs import changes

    return changes(comparisons)


def overall(comparison: Comparison) -> Overall | None:
    """The pooled change, or that of the only task."""
    only, *others = comparison.tasks.values()
    return comparison.pooled if others else only


def scope(comparison: Comparison) -> str:
    """Where the overall change was measured, as in "over all 14 tasks"."""
    if not (pooled := comparison.pooled):
        return f"in {listed([*comparison.tasks])}"
    total = len(comparison.first.tasks | comparison.second.tasks)
    count = len(pooled.tasks)
    return f"over all {count} tasks" if count == total else f"over {count} of the {total} tasks"


def direction(change: Overall) -> str | None:
    """None where the runs can't be told apart."""
    if not change.significant:
        return None
    return "better" if (change.delta > 0) == change.higher_is_better else "worse"


def in_numbers(change: Change) -> str:
    """As in "from 40.0% to 75.0%, or +35.0 (+30.1 to +39.4) points"."""
    first, second, delta = _cells(change)
    unit, points = ("%", " points") if change.is_share else ("", "")
    return f"from {first}{unit} to {second}{unit}, or {delta}{points}"


def overall_table(comparisons: list[Comparison]) -> Table:
    """Of several runs against one."""
    rows: Rows = [
        [
            *(c.second.name, change.metric, direction(change) or "unclear", _cells(change)[2]),
            *_cells(change)[:2],
            *(change.p_value, scope(c), change.problems, change.fixed, change.broken),
        ]
        for c in comparisons
        if (change := overall(c))
    ]
    header = ["B", "metric", "B is", "change", "mean of A", "mean of B", "p", "where", "n"]
    caption = (
        f"Each run against A = {comparisons[0].first.name}, in %, with 95% intervals. Tasks weigh "
        "the same. Nothing is corrected for the number of runs or metrics."
    )
    return Table("overall", caption, [*header, "fixed", "broken"], rows)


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
    caption = f"Each task's shares in %, with 95% intervals; n problems; {tests} test, two-sided."
    if any(max(row.responses) > row.problems for _, row in rows):
        caption += " A problem's responses are averaged, and count once."
    return Table(name, caption, header, cells)


def _in_words(comparison: Comparison) -> Iterator[str]:
    tasks = comparison.tasks
    if len(tasks) == 1:
        ((task, row),) = tasks.items()
        unclear = f"{counted(row.problems, 'problem')} can't tell the runs apart.{_needed(row)}"
        verdict = direction(row)
        yield f"{task}, {row.metric}: " + (f"B is {verdict} than A." if verdict else unclear)
        return
    metrics = " or ".join(dict.fromkeys(row.metric for row in tasks.values()))
    if pooled := comparison.pooled:
        verdict = direction(pooled)
        words = f"B is {verdict} than A" if verdict else "the runs can't be told apart"
        yield (
            f"{pooled.metric}, {scope(comparison)}: {words}. The average goes {in_numbers(pooled)}"
            f" (p = {pooled.p_value:.2g}; of {pooled.problems:,} problems, {pooled.fixed:,} fixed "
            f"and {pooled.broken:,} broken)."
        )
    by_verdict: dict[str | None, list[str]] = {"better": [], "worse": [], None: []}
    for task, row in tasks.items():
        by_verdict[direction(row)].append(task)
    unclear_tasks = by_verdict.pop(None)
    found = [f"{word} than A in {listed(names)}" for word, names in by_verdict.items() if names]
    text = f"B is {', and '.join(found)}" if found else "no task alone can tell the runs apart"
    text = f"{metrics}, task by task: {text}, after correcting for {len(tasks)} tasks."
    if found and unclear_tasks:
        text += f" It is unclear in {counted(len(unclear_tasks), 'task')}."
    elif unclear_tasks:
        nearest = min(unclear_tasks, key=lambda task: tasks[task].p_value)
        text += _needed(tasks[nearest], f" in {nearest}")
    yield text


def _needed(row: TaskComparison, where: str = "") -> str:
    if not row.needed:
        return ""
    needed, size = row.needed.problems, row.needed.for_change
    change = f"{100 * size:.3g} points" if row.is_share else f"{size:.2g}"
    rounded = int(float(f"{needed:.2g}"))
    is_enough = needed <= row.problems
    fate = "probably have shown" if is_enough else f"take about {rounded:,} problems to show"
    return f" A true change of {change}{where} would {fate}."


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


def _cut_off(name: str, tasks: dict[str, TaskComparison]) -> Table:
    rows: Rows = [
        [task, *_cells(change)]
        for task, row in tasks.items()
        if (change := row.out_of_tokens) and (change.first or change.second)
    ]
    caption = "Responses that ran out of tokens before an answer, in %."
    return Table(f"{name}-out-of-tokens", caption, ["task", "A", "B", "change"], rows)
