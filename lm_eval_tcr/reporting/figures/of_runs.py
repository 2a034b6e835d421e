"""The figures of `tcr report`. Each one in `FIGURES`, at the end, is drawn for every family."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_eval_tcr.problems import get_family
from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.reporting.sections import METRIC_TITLES, type_title
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.comparison import Change, Comparison
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runs.run import FamilyRuns, TaskRun
from lm_eval_tcr.stats import Estimate

_HATCHES = {"off_template": "////", "incomplete": "xxxx"}


def accuracy(family: FamilyRuns) -> Figure:
    height = 2.9 if len(family.tasks) > 1 else 0.9 + 0.35 * len(family.runs)
    figure, panels = style.panels(2, size=(5.2, height))
    for axes, (metric, title) in zip(panels, METRIC_TITLES.items(), strict=True):
        lines = {
            run.name: {
                hops: share
                for hops, task_run in family.by_hops(run).items()
                if (share := estimates.estimate(task_run, metric))
            }
            for run in family.runs
        }
        style.shares_against_hops(axes, f"{family.name}: {title}", list(family.tasks), lines)
    if choices := get_family(family.name).answer_choices:
        line = panels[0].axhline if len(family.tasks) > 1 else panels[0].axvline
        line(100 / len(choices), linestyle=":", color=style.GREY, label="chance")
    style.legend(figure)
    return figure


def error_types(family: FamilyRuns) -> Figure:
    """A panel for each run, with a stacked bar for each hop count."""
    runs = [run for run in family.runs if family.by_hops(run)]
    shares = [estimates.error_shares(t) for run in runs for t in family.by_hops(run).values()]
    key_types = sorted({name for by_type in shares for name in estimates.key_types(by_type)})
    other_types = sorted({name for by_type in shares for name in by_type} - set(key_types))
    # Each layer has a title, the metrics that it adds up, and its look.
    layers: list[tuple[str, list[str], dict[str, Any]]] = [
        (type_title(name), [name], {"color": style.series(index)["color"]})
        for index, name in enumerate(key_types)
    ]
    layers.append(("other types", other_types, {"color": style.LIGHT_GREY}))
    blank = {"color": "white", "edgecolor": style.GREY, "linewidth": 0}
    layers += [(type_title(name), [name], blank | {"hatch": h}) for name, h in _HATCHES.items()]

    figure, panels = style.panels(len(runs), size=(3.8, 2.3))
    for axes, run in zip(panels, runs, strict=True):
        task_runs = family.by_hops(run)
        places, bottom = [list(family.tasks).index(h) for h in task_runs], [0.0] * len(task_runs)
        for title, metrics, look in layers:
            heights = [_percent(task_run, metrics) for task_run in task_runs.values()]
            axes.bar(places, heights, 0.6, bottom, label=style.label(title), **look)
            bottom = [below + height for below, height in zip(bottom, heights, strict=True)]
        axes.set(title=style.label(run.name), xlabel="hops", ylabel="% of responses")
        axes.set(ylim=(0, 100), xlim=(-0.7, len(family.tasks) - 0.3))
        step = math.ceil(len(family.tasks) / 9)
        axes.set_xticks(range(0, len(family.tasks), step), map(str, [*family.tasks][::step]))
    style.legend(figure)
    return figure


def _percent(task_run: TaskRun, metrics: Iterable[str]) -> float:
    shares = (estimates.estimate(task_run, metric) for metric in metrics)
    return 100 * sum(share.value for share in shares if share)


def hop_errors(family: FamilyRuns) -> Figure:
    """A panel for each hop count, all on one scale."""
    names = [run.name for run in family.runs]
    height = 2.3 + 0.17 * len(names)
    figure, panels = style.panels(len(family.tasks), size=(3.8, height))
    for axes, (hops, task) in zip(panels, family.tasks.items(), strict=True):
        step = math.ceil(hops / 5)
        ticks = [hop for hop in range(1, hops + 1, step) if hops + 1 - hop > step * 0.7]
        axes.set_xticks([*ticks, hops + 1], [*map(str, ticks), "end"])
        for index, run in enumerate(family.runs):
            if task in run.tasks and (rates := estimates.error_rates(run.tasks[task])):
                _plot_rates(axes, estimates.pooled_rates(rates, hops), index, names)
                reached = {hop: rates[hop][1] if hop in rates else 0 for hop in [*ticks, hops + 1]}
                _write_counts(axes, reached, index)
        axes.set(title=task, ylabel="error rate, %")
        axes.set_xlim(min(0.3, axes.dataLim.x0 - 0.2), hops + 1.7)
        axes.set_xlabel("hop, and problems that reach it", labelpad=6 + 12 * len(family.runs))
    highest = max(5, *(axes.dataLim.y1 for axes in panels))
    for axes in panels:
        axes.set_ylim(-0.03 * highest, 1.03 * highest)
    style.legend(figure)
    return figure


def _plot_rates(
    axes: Axes, rates: list[tuple[range, Estimate]], index: int, names: list[str]
) -> None:
    """A rate holds along its whole bar, so each run's interval has a place of its own there."""
    if not rates:
        return
    look = style.series(index)
    starts, ends = np.array([[hops[0] - 0.45, hops[-1] + 0.45] for hops, _ in rates]).T
    values, low, high = np.array([rate.numbers for _, rate in rates]).T
    places = starts + (ends - starts) * (index + 1) / (len(names) + 1)
    axes.hlines(values, starts, ends, color=look["color"], lw=1.4)
    axes.vlines(places, low, high, color=look["color"], lw=0.8, alpha=0.6)
    axes.plot(places, values, ls="", markersize=3.5, label=style.label(names[index]), **look)


def _write_counts(axes: Axes, counts: dict[int, int], row: int) -> None:
    """Under the ticks, as a survival curve has its numbers at risk."""
    look = {"color": style.series(row)["color"], "ha": "center", "va": "top", "size": 8.5}
    place: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
    for hop, count in counts.items():
        axes.annotate(str(count), (hop, 0), (0, -20 - 12 * row), **place | look)


def _has_judged_hops(family: FamilyRuns) -> bool:
    task_runs = (task_run for run in family.runs for task_run in family.by_hops(run).values())
    return any(map(estimates.error_rates, task_runs))


def changes(comparisons: list[Comparison]) -> Figure:
    """The forest plot of a pair of runs, with a panel for each metric."""
    drawn = [c for c in comparisons if any(row.is_share for row in c.tasks.values())]
    height = 1 + 0.21 * max(len(c.tasks) + bool(c.pooled) for c in drawn)
    figure, panels = style.panels(len(drawn), size=(5.2, height))
    for axes, comparison in zip(panels, drawn, strict=True):
        shares = {task: row for task, row in comparison.tasks.items() if row.is_share}
        rows: dict[str, Change] = {**shares}
        if pooled := comparison.pooled:
            rows["pooled"] = pooled
        for place, row in enumerate(rows.values()):
            look = {"color": "black", "marker": "D"} if row is pooled else style.series(0)
            axes.plot([100 * end for end in row.interval or ()], [place] * 2, color=look["color"])
            axes.plot(100 * row.delta, place, markersize=5, **look)
        axes.axvline(0, color=style.GREY, linewidth=0.8)
        axes.set_yticks(range(len(rows)), [style.label(task, 22) for task in rows])
        metrics = dict.fromkeys(METRIC_TITLES.get(r.metric, r.metric) for r in shares.values())
        axes.set(ylim=(len(rows) - 0.4, -0.6), title=style.label(" or ".join(metrics)))
        names = comparison.second.name, comparison.first.name
        axes.set_xlabel(style.label(f"{' less '.join(names)}, in points", 30))
        axes.sharex(panels[0])
    panels[0].autoscale(axis="x")
    return figure


class FamilyFigure(NamedTuple):
    draw: Callable[[FamilyRuns], Figure]
    name: str  # It is exported as NAME-FAMILY.png and .pdf.
    section: str  # A new title makes a new section.
    caption: str
    shown_if: Callable[[FamilyRuns], bool] = lambda family: True


FIGURES = [
    FamilyFigure(accuracy, "accuracy", "Accuracy", "accuracy against hops, with 95% intervals."),
    FamilyFigure(
        error_types,
        "error-types",
        "Error types",
        f"how the chains fail. A key type has {KEY_TYPE_PERCENT}% or more of the first errors, in "
        "some run at some hop count.",
    ),
    FamilyFigure(
        hop_errors,
        "hop-errors",
        "Error rate by hop",
        "how often a chain that is still right fails at a hop, with 95% intervals. A bar pools the "
        'hops that it spans, since few chains reach the late ones. "end" is all that follows the '
        "last hop.",
        shown_if=_has_judged_hops,
    ),
]
