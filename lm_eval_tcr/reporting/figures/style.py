"""The style that every figure shares. It needs no display, and leaves pyplot alone."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable
from contextvars import ContextVar, copy_context
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.style import context

from lm_eval_tcr.reporting.sections import Chart, cell_text
from lm_eval_tcr.stats import Estimate

# Okabe and Ito's colours, which colour-blind readers can tell apart. Shapes differ too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX*"
GREY, LIGHT_GREY = "#777777", "#d4d4d4"
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "savefig.dpi": 160,
    "pdf.fonttype": 42,
    "svg.hashsalt": "tcr",
    "svg.fonttype": "none",
}
# In inches. A figure that is drawn for a narrow screen keeps the size of its text.
WIDE, NARROW = 12.0, 3.6
_room = ContextVar("room", default=WIDE)
_LETTERS_AN_INCH = 13
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def label(text: str, width: int = 48) -> str:
    return textwrap.fill(cell_text(text), width, max_lines=3)


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.9)
) -> tuple[Figure, list[Axes]]:
    columns = 1 if is_narrow() else min(count, columns)
    rows = math.ceil(count / columns)
    width = min(_room.get(), max(5.5, size[0] * columns))
    figure = Figure((width, size[1] * rows + 0.1), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def is_narrow() -> bool:
    return _room.get() == NARROW


def hop_axis(axes: Axes, hop_counts: Iterable[int]) -> None:
    """Logarithmic over a wide range. It names the measured hop counts that have room."""
    hops = sorted(set(hop_counts))
    is_wide = hops[-1] > 5 * hops[0]
    places = [math.log(count) if is_wide else count for count in hops]
    span, ticks = places[-1] - places[0], [0]
    for index, place in enumerate(places):
        if place - places[ticks[-1]] > span * 0.045 * (len(str(hops[index])) + 0.5):
            ticks.append(index)
    if is_wide:
        axes.set(xscale="log", xlim=(hops[0] / math.exp(span / 16), hops[-1] * math.exp(span / 16)))
    else:
        axes.set(xlim=(hops[0] - max(span / 16, 0.3), hops[-1] + max(span / 16, 0.3)))
    axes.set_xticks([hops[index] for index in ticks], [str(hops[index]) for index in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def shares_against_hops(
    axes: Axes, title: str, hop_counts: list[int], lines: dict[str, dict[int, Estimate]]
) -> None:
    """With a single hop count, each line becomes a row."""
    for index, (name, shares) in enumerate(lines.items()):
        if not shares:
            continue
        values, low, high = zip(*(share.numbers for share in shares.values()), strict=True)
        look: dict[str, Any] = series(index) | {"markersize": 4, "linewidth": 1.2}
        if hop_counts[1:]:
            axes.plot(list(shares), values, label=label(name), **look)
            axes.vlines(list(shares), low, high, color=look["color"], lw=0.8, alpha=0.6)
            axes.plot([*shares] * 2, low + high, "_", color=look["color"], markersize=5, alpha=0.6)
        else:
            axes.plot([*low, *high], [index, index], color=look["color"])
            axes.plot(values, index, **look)
    if hop_counts[1:]:
        axes.set(title=title, xlabel="hops", ylabel="%", ylim=(-3, 103))
        hop_axis(axes, hop_counts)
    else:
        axes.set(title=title, xlabel=f"% at {hop_counts[0]} hops", xlim=(-3, 103))
        axes.set_yticks(range(len(lines)), [label(name, 16) for name in lines])
        axes.set_ylim(len(lines) - 0.4, -0.6)


def legend(figure: Figure) -> None:
    """One for all panels. It is below them, unless that is screens away."""
    entries = {
        label(text, _letters(figure) - 6): handle
        for axes in figure.axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        columns = max(1, int(11 * figure.get_figwidth() / (5 + max(map(len, entries)))))
        lines = sum(1 + text.count("\n") for text in entries)
        figure.set_figheight(figure.get_figheight() + 0.1 + 0.2 * math.ceil(lines / columns))
        is_long = is_narrow() and len(figure.axes) > 2
        place: Any = "outside upper center" if is_long else "outside lower center"
        figure.legend(entries.values(), entries, loc=place, ncols=columns)


def _letters(figure: Figure) -> int:
    return int(_LETTERS_AN_INCH * figure.get_figwidth())


def rendered(chart: Chart, *formats: str, room: float = WIDE) -> dict[str, bytes]:
    def render() -> dict[str, bytes]:
        _room.set(room)
        figure = chart.draw()
        for axes in figure.axes if is_narrow() else ():
            axes.title.set_text(label(axes.get_title(), _letters(figure) - 12))
        return {suffix: _saved(figure, suffix) for suffix in formats}

    with context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return copy_context().run(render)


def _saved(figure: Figure, suffix: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=suffix, metadata=_UNDATED.get(suffix))
    return file.getvalue()
