"""The style that every figure shares. It needs no display, and leaves pyplot alone."""

import io
import math
import textwrap
import warnings
from typing import Any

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
    "savefig.dpi": 160,
    "pdf.fonttype": 42,
    "svg.hashsalt": "tcr",
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def label(text: str, width: int = 48) -> str:
    return textwrap.fill(cell_text(text), width, max_lines=3)


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.9)
) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((max(5.5, size[0] * columns), size[1] * rows + 0.4), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def shares_against_hops(
    axes: Axes, title: str, ticks: list[int], lines: dict[str, dict[int, Estimate]]
) -> None:
    span = max(max(ticks) - min(ticks), 2)
    for index, (name, shares) in enumerate(lines.items()):
        if points := [share.numbers for share in shares.values()]:
            # Side by side, so that one line's interval doesn't hide another's.
            places = [hops + (index - (len(lines) - 1) / 2) * span / 60 for hops in shares]
            values = [value for value, _, _ in points]
            margins = zip(*((v - low, high - v) for v, low, high in points), strict=True)
            look = series(index)
            look.update(label=label(name), markersize=4, linewidth=1.2, capsize=2)
            axes.errorbar(places, values, list(margins), **look)
    axes.set(title=title, xlabel="hops", ylabel="%", ylim=(-3, 103))
    axes.set(xticks=ticks, xlim=(min(ticks) - span / 8, max(ticks) + span / 8))


def legend(figure: Figure) -> None:
    """One for all panels, below them."""
    entries = {
        text: handle
        for axes in figure.axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        room = int(11 * figure.get_figwidth() / (5 + max(map(len, entries))))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=max(1, room))


def rendered(chart: Chart, *formats: str) -> dict[str, bytes]:
    files = {}
    with context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = chart.draw()
        for suffix in formats:
            file = io.BytesIO()
            figure.savefig(file, format=suffix, metadata=_UNDATED.get(suffix))
            files[suffix] = file.getvalue()
    return files
