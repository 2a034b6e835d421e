"""The figures of `tcr horizon`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.reporting.sections import METRIC_TITLES
from lm_eval_tcr.runs.horizons import Horizon
from lm_eval_tcr.runs.run import ANSWER
from lm_eval_tcr.survival import ABOVE, BELOW, is_measured
from lm_eval_tcr.survival import horizon as horizon_at

_MOST_CURVES, _MOST_JOINED = 6, 10
_LEVELS = [tenths / 10 for tenths in range(1, 10)]


def horizons(horizons: Sequence[Horizon], answers: bool = False) -> Figure:
    """A panel for each family. With `answers`, it shows final answers in place of the horizons."""
    runs = list(dict.fromkeys(horizon.run for horizon in horizons))
    families = list(dict.fromkeys(horizon.family for horizon in horizons))
    # Many families must still be readable at the width of a printed page.
    columns, width = (4, 2.1) if len(families) > 6 else (3, 2.8 if len(families) > 2 else 4.2)
    figure, panels = style.panels(len(families), columns, (width, 2.1 + 0.13 * len(runs)))
    for axes, family in zip(panels, families, strict=True):
        members = [horizon for horizon in horizons if horizon.family == family]
        for horizon in members:
            look = style.series(row := runs.index(horizon.run))
            _plot_shares(axes, horizon, answers, look)
            if not answers:
                _mark_h50(axes, horizon, row, look)
        metric = ANSWER if answers else members[0].metric
        lengths = sorted((n for h in members for n in h.lengths), key=lambda n: n.problems)
        chances = {n.hops: 100 * n.chance for n in lengths if n.chance is not None}
        if metric == ANSWER and chances:
            line = zip(*sorted(chances.items()), strict=True)
            axes.plot(*line, ":", color=style.GREY, label="chance")
        if not answers:
            axes.axhline(50 + 50 * members[0].guessing, color=style.LIGHT_GREY, lw=0.8, zorder=0)
            axes.axhspan(-7 - 8 * len(runs), -5, color="#f1f1f1", lw=0, zorder=0)
            place = axes.get_yaxis_transform()
            axes.text(-0.04, -9 - 4 * len(runs), "H50", transform=place, ha="right", va="center")
        _log_hops(axes, [length.hops for length in lengths])
        title = METRIC_TITLES.get(metric, style.label(metric))
        axes.set(title=style.label(family), xlabel="hops in the problem", ylabel=f"{title}, %")
        axes.set(ylim=(-3 if answers else -7 - 8 * len(runs), 103), yticks=range(0, 101, 25))
    if len({axes.get_ylabel() for axes in panels}) == 1 and not style.is_narrow():
        for axes in (axes for index, axes in enumerate(panels) if index % columns):
            axes.set_ylabel("")
    if not answers:
        _explain_marks(panels[-1], horizons)
    style.legend(figure)
    return figure


def _explain_marks(axes: Axes, horizons: Sequence[Horizon]) -> None:
    """In the legend, since an exported figure has no caption."""
    grey: dict[str, Any] = {"color": style.GREY, "markersize": 4.5}
    axes.plot([], [], "o-", lw=2, mfc="white", label="H50, 95% interval", **grey)
    for end, marker, word in ((BELOW, "<", "below"), (ABOVE, ">", "above")):
        if any(end in horizon.h50 for horizon in horizons):
            axes.plot([], [], marker, label=f"{word} those measured", **grey)
    if any(horizon.censored for horizon in horizons):
        axes.plot([], [], ":", lw=1, label="bounds from censoring", **grey)


def _plot_shares(axes: Axes, horizon: Horizon, answers: bool, look: dict[str, Any]) -> None:
    """Many lengths have few problems each, so they get dots by their number, and the fit."""
    shares = ((n, n.answers if answers else n.right) for n in horizon.lengths)
    if not (points := [(n.hops, n.problems, *share.numbers) for n, share in shares if share]):
        return
    hops, problems, values, low, high = np.array(points).T
    line: dict[str, Any] = look | {"label": style.label(horizon.run), "linewidth": 1.2}
    if len(points) <= _MOST_JOINED:
        axes.plot(hops, values, markersize=3, **line)
        axes.vlines(hops, low, high, color=look["color"], lw=0.8, alpha=0.6)
        return
    axes.scatter(hops, values, 30 * problems / problems.max(), alpha=0.5, lw=0, **look)
    chance, levels = horizon.guessing, [] if answers else _LEVELS
    fit = {level: horizon_at(horizon.shares, level, chance).value for level in levels}
    curve = {100 * (chance + (1 - chance) * y): x for y, x in fit.items() if is_measured(x)}
    line.update(marker="")
    axes.plot(list(curve.values()), list(curve), **line)


def _mark_h50(axes: Axes, horizon: Horizon, row: int, look: dict[str, Any]) -> None:
    """On a row of its own below the curves. An arrow is an end that was not measured."""
    if math.isnan(horizon.h50.value):
        return
    first, last, height = horizon.shares[0].hops, horizon.shares[-1].hops, -11 - 8 * row
    colour = look["color"]
    _, low, high = (min(max(end, first), last) for end in horizon.h50)
    axes.plot([low, high], [height, height], color=colour, lw=2, solid_capstyle="butt")
    if horizon.censored:
        ends = [min(max(extreme.value, first), last) for extreme in horizon.h50_extremes]
        axes.plot(ends, [height, height], ":", color=colour, lw=1)
    if is_measured(horizon.h50.value):
        axes.plot(horizon.h50.value, height, markersize=4.5, mfc="white", **look)
    for end in {end for end in horizon.h50[1:] if not is_measured(end)}:
        axes.plot(last if end else first, height, ">" if end else "<", color=colour, markersize=4.5)


def _log_hops(axes: Axes, hops: list[int]) -> None:
    axes.set(xscale="log", xlim=(min(hops) / 1.15, max(hops) * 1.15))
    spread = max(hops) / min(hops)
    steps = (1, 2, 3, 4, 6, 8) if spread < 6 else (1, 2, 5) if spread < 50 else (1, 3)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=99))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def survival(horizons: Sequence[Horizon]) -> Figure:
    """The curves of different lengths coincide only if a hop is as hard in each."""
    figure, panels = style.panels(len(horizons), 4 if len(horizons) > 6 else 3, size=(3.2, 2.6))
    for axes, horizon in zip(panels, horizons, strict=True):
        placed = [length for length in horizon.lengths if length.by_hop()]
        fullest = sorted(placed, key=lambda length: -length.problems)[:_MOST_CURVES]
        for index, length in enumerate(sorted(fullest, key=lambda length: length.hops)):
            shares = [100 * row["still_right"] for row in length.by_hop()]
            colour = colormaps["viridis"](index / len(fullest))
            axes.step(range(len(shares)), shares, where="post", color=colour, label=length.hops)
        axes.set(title=style.label(f"{horizon.family} in {horizon.run}", 36), ylim=(-3, 103))
        axes.set(xlabel="hop", ylabel="chains still right, %")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        if fullest:
            axes.legend(title="hops in all", fontsize=7, title_fontsize=7, ncols=2)
    return figure
