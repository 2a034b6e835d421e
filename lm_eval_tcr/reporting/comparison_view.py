"""A comparison in tables, a chart and plain words."""

from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval_tcr.reporting import figures
from lm_eval_tcr.reporting.sections import Block, Cell, Chart, Notice, Section, Table
from lm_eval_tcr.runs.comparison import Comparison
from lm_eval_tcr.runs.samples import OUT_OF_TOKENS
from lm_eval_tcr.stats import Estimate

_MOST_SETTINGS = 8


def comparison_section(comparisons: list[Comparison]) -> Section:
    """Of one pair of runs, under one or more metrics."""
    first, second = comparisons[0].first, comparisons[0].second
    notices = dict.fromkeys(notice for own in comparisons for notice in own.notices)
    blocks: list[Block] = [*map(Notice, notices)]
    tasks = {task: row for own in comparisons for task, row in own.tasks.items()}
    settings = dict.fromkeys(line for row in tasks.values() for line in row["settings"])
    if settings:
        extra = len(settings) - _MOST_SETTINGS
        more = f"; and {extra} more" * (extra > 0)
        blocks.append(f"Settings that differ: {'; '.join(list(settings)[:_MOST_SETTINGS])}{more}.")
    name, title = f"{second.name}-against-{first.name}", f"A = {first.name}, B = {second.name}"
    rows = [(task, row) for own in comparisons for task, row in own.tasks.items()]
    blocks.append(replace(_main_table(name, rows), notes=[title, *notices]))
    blocks += [_verdict(own, task, row) for own in comparisons for task, row in own.tasks.items()]
    if shares := [(task, row) for task, row in rows if row["share"]]:
        caption = "The change from A to B, with its 95% interval."
        blocks.append(Chart(name, caption, partial(_forest, shares, title)))
    for table in filter(None, (_details(name, tasks), _out_of_tokens(name, tasks))):
        blocks.append(replace(table, notes=[title, *notices]))
    return Section(title, blocks)


def _cells(change: dict[str, Any], digits: int = 3) -> list[Cell]:
    style: dict[str, Any] = {} if change["share"] else {"scale": 1, "digits": digits}
    sides: list[Cell] = [Estimate(change[side], **style) for side in "ab"]
    return [*sides, Estimate(change["delta"], change["ci"], signed=True, **style)]


def _main_table(name: str, rows: list[tuple[str, dict[str, Any]]]) -> Table:
    header = ["task", "metric", "n", "A", "B", "change", "fixed", "broken", "p", "p, Holm"]
    cells = [
        [
            task,
            row["metric"] + f" ({row['filter']})" * (row["filter"] != "none"),
            row["n"],
            *_cells(row),
            *(row[key] for key in ("fixed", "broken", "p_value", "p_adjusted")),
        ]
        for task, row in rows
    ]
    tests = " or ".join(dict.fromkeys(row["test"] for _, row in rows))
    caption = f"Shares in %, with 95% intervals; n problems; {tests} test, two-sided."
    if any(max(row["responses"]) > row["n"] for _, row in rows):
        caption += " A problem's responses are averaged, and count once."
    return Table(name, caption, header, cells)


def _verdict(comparison: Comparison, task: str, row: dict[str, Any]) -> str:
    about = f"{task}, {row['metric']}:"
    if row["significant"]:
        better = (row["delta"] > 0) == row["higher_is_better"]
        tasks = len(comparison.tasks)
        corrected = f", after correcting for {tasks} tasks" * (tasks > 1)
        return f"{about} B is {'better' if better else 'worse'} than A{corrected}."
    text = f"{about} {row['n']:,} problem{'s' * (row['n'] > 1)} can't tell the runs apart."
    if needed := row["needed"]:
        size = needed["for_change"]
        change = f"{100 * size:.3g} points" if row["share"] else f"{size:.2g}"
        about_as_many = int(float(f"{needed['problems']:.2g}"))
        enough = needed["problems"] <= row["n"]
        fate = "probably have shown" if enough else f"take about {about_as_many:,} to show"
        text += f" A true change of {change} would {fate}."
    return text


def _details(name: str, tasks: dict[str, dict[str, Any]]) -> Table | None:
    rows: list[list[Cell]] = []
    for task, row in tasks.items():
        seen = {kind: own for kind, own in row["errors"].items() if own["a"] or own["b"]}
        rows += [[task, kind, *_cells(own)] for kind, own in seen.items()]
        if row["length"]:
            rows.append([task, "length in characters", *_cells(row["length"], digits=0)])
    caption = "First errors in % of responses, and length. The 95% intervals are not corrected."
    header = ["task", "measure", "A", "B", "change"]
    return Table(f"{name}-errors", caption, header, rows) if rows else None


def _out_of_tokens(name: str, tasks: dict[str, dict[str, Any]]) -> Table | None:
    shares = ((task, row[OUT_OF_TOKENS]) for task, row in tasks.items())
    rows: list[list[Cell]] = [
        [task, *_cells(own)] for task, own in shares if own and (own["a"] or own["b"])
    ]
    caption = "Responses that ran out of tokens before an answer, in %."
    header = ["task", "A", "B", "change"]
    return Table(f"{name}-out-of-tokens", caption, header, rows) if rows else None


def _forest(rows: list[tuple[str, dict[str, Any]]], title: str) -> Any:
    figure, (axes,) = figures.panels(1, size=(6.5, 1 + 0.28 * len(rows)))
    metrics = list(dict.fromkeys(row["metric"] for _, row in rows))
    for place, (_, row) in enumerate(rows):
        style = figures.series(metrics.index(row["metric"]))
        axes.plot([100 * end for end in row["ci"]], [place, place], color=style["color"])
        axes.plot(100 * row["delta"], place, **style)
    axes.axvline(0, color=figures.GREY, linewidth=0.8)
    names = [figures.label(f"{task}, {row['metric']}") for task, row in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="B less A, in points")
    axes.set_title(figures.label(title, 70))
    return figure
