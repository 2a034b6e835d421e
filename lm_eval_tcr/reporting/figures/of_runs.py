"""The figures of `tcr report`. Each one in `FIGURES`, at the end, is drawn for every family."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.reporting.sections import METRIC_TITLES, type_title
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.comparison import TaskComparison
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runs.run import FamilyRuns, TaskRun

_HATCHES = {"off_template": "////", "incomplete": "...."}


def accuracy(family: FamilyRuns) -> Figure:
    figure, panels = style.panels(2, size=(4.2, 2.9))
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

    figure, panels = style.panels(len(runs), size=(4.2, 3.1))
    for axes, run in zip(panels, runs, strict=True):
        task_runs = family.by_hops(run)
        places, bottom = [list(family.tasks).index(h) for h in task_runs], [0.0] * len(task_runs)
        for title, metrics, look in layers:
            heights = [_percent(task_run, metrics) for task_run in task_runs.values()]
            axes.bar(places, heights, 0.6, bottom, label=style.label(title), **look)
            bottom = [below + height for below, height in zip(bottom, heights, strict=True)]
        axes.set(title=style.label(run.name), xlabel="hops", ylabel="% of responses")
        axes.set(ylim=(0, 100), xlim=(-0.7, len(family.tasks) - 0.3))
        axes.set_xticks(range(len(family.tasks)), map(str, family.tasks))
    style.legend(figure)
    return figure


def _percent(task_run: TaskRun, metrics: Iterable[str]) -> float:
    shares = (estimates.estimate(task_run, metric) for metric in metrics)
    return 100 * sum(share.value for share in shares if share)


def hop_errors(family: FamilyRuns) -> Figure:
    figure, panels = style.panels(len(family.tasks))
    for axes, (hops, task) in zip(panels, family.tasks.items(), strict=True):
        for index, run in enumerate(family.runs):
            if task in run.tasks and (rates := estimates.error_rates(run.tasks[task])):
                values, low, high = zip(*(rate.numbers for rate, _ in rates.values()), strict=True)
                look = style.series(index)
                axes.plot(list(rates), values, markersize=3, label=style.label(run.name), **look)
                axes.fill_between(list(rates), low, high, color=look["color"], alpha=0.13, lw=0)
        step = max(1, round(hops / 6))
        ticks = [hop for hop in range(step, hops + 1, step) if hops + 1 - hop > step / 2]
        axes.set_xticks([*ticks, hops + 1], [*map(str, ticks), "end"])
        axes.set(title=task, xlabel="hop", ylabel="first errors, %", ylim=(0, None))
    style.legend(figure)
    return figure


def _has_judged_hops(family: FamilyRuns) -> bool:
    task_runs = (task_run for run in family.runs for task_run in family.by_hops(run).values())
    return any(map(estimates.error_rates, task_runs))


def changes(rows: list[tuple[str, TaskComparison]], title: str) -> Figure:
    """The forest plot of a comparison, which is drawn for a pair of runs and not for a family."""
    figure, (axes,) = style.panels(1, size=(6.5, 1 + 0.28 * len(rows)))
    metrics = list(dict.fromkeys(row.metric for _, row in rows))
    for place, (_, row) in enumerate(rows):
        look = style.series(metrics.index(row.metric))
        ends = [100 * end for end in row.interval or ()]
        axes.plot(ends, [place, place], color=look["color"])
        axes.plot(100 * row.delta, place, **look)
    axes.axvline(0, color=style.GREY, linewidth=0.8)
    axes.set_yticks(range(len(rows)), [style.label(f"{task}, {row.metric}") for task, row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="B less A, in points")
    axes.set_title(style.label(title, 70))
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
        'first errors among the chains that reached each hop, with 95% bands. "end" is all that '
        "follows the last hop.",
        shown_if=_has_judged_hops,
    ),
]
