"""Maps with one cell for each head."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.storage.measurements import HeadRoles

MAP_LEGEND = (
    "Each cell is the fall in probability when that head is knocked out (Eq. 3). Boxes mark the "
    "correct, erroneous and repairing heads, crosses the basic ones, and grey those not scanned."
)
Shape = tuple[int, int]  # layers and heads


class HeadMap(NamedTuple):
    title: str
    values: ArrayLike  # [layers, heads], NaN where there is none
    boxed: Iterable[str] = ()
    crossed: Iterable[str] = ()
    limit: float | None = None


def _place(head: str) -> tuple[int, int]:
    layer, number = head.split(":")
    return int(layer), int(number)


def grid(values: Mapping[str, float | None], shape: Shape) -> np.ndarray:
    cells = np.full(shape, np.nan)
    for head, value in values.items():
        cells[_place(head)] = value
    return cells


def role_maps(roles: HeadRoles, shape: Shape) -> list[HeadMap]:
    def role_map(title: str, sites: int, field: str, boxed: list[str]) -> HeadMap:
        values = {head: getattr(effect, field) for head, effect in roles.effects.items()}
        return HeadMap(f"{title} (n = {sites})", grid(values, shape), boxed, roles.basic)

    correct, errors = roles.correct_sites, roles.error_sites
    return [
        role_map("correct sites: drop in the prediction", correct, "on_correct", roles.correct),
        role_map("error sites: drop in the wrong token", errors, "on_wrong", roles.erroneous),
        role_map("error sites: drop in the right token", errors, "on_right", roles.repairing),
    ]


def draw_maps(maps: list[HeadMap], columns: int = 2) -> Figure:
    layers, heads = np.shape(maps[0].values)
    height = min(4.0, max(1.9, 0.9 + 3.4 * heads / layers))
    figure, panels = style.panels(len(maps), columns, size=(4.8, height))
    colours = colormaps["RdBu_r"].with_extremes(bad=style.LIGHT_GREY)
    for axes, head_map in zip(panels, maps, strict=True):
        values = np.asarray(head_map.values, dtype=float).T
        limit = head_map.limit or float(np.abs(np.nan_to_num(values)).max()) or 1
        image = axes.imshow(values, colours, vmin=-limit, vmax=limit, origin="lower", aspect="auto")
        image.set_interpolation("none")
        for layer, head in map(_place, head_map.boxed):
            axes.add_patch(Rectangle((layer - 0.5, head - 0.5), 1, 1, fill=False, linewidth=1.3))
        for layer, head in map(_place, head_map.crossed):
            axes.plot(layer, head, "x", color="white", markersize=4)
        axes.set(title=style.label(head_map.title, 60), xlabel="layer", ylabel="head")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=axes, pad=0.02).ax.spines["outline"].set_visible(False)
    return figure
