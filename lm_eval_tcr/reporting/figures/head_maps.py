"""Maps with one cell for each head."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lm_eval_tcr.reporting.figures import style

_ROLES = {
    "on_correct": ("correct", "correct sites: drop in the prediction"),
    "on_wrong": ("erroneous", "error sites: drop in the wrong token"),
    "on_right": ("repairing", "error sites: drop in the right token"),
}
MAP_LEGEND = (
    "Each cell is the fall in probability when that head is knocked out (Eq. 3). Boxes mark the "
    "correct, erroneous and repairing heads, crosses the basic ones, and grey those not scanned."
)


class HeadMap(NamedTuple):
    title: str
    values: Any  # [layers, heads], NaN where there is none
    boxed: Iterable[str] = ()
    crossed: Iterable[str] = ()
    limit: float | None = None


def _place(head: str) -> tuple[int, int]:
    layer, number = head.split(":")
    return int(layer), int(number)


def grid(values: Mapping[str, float | None], shape: tuple[int, int]) -> Any:
    cells = np.full(shape, np.nan)
    for head, value in values.items():
        cells[_place(head)] = value
    return cells


def role_maps(roles: Mapping[str, Any], shape: tuple[int, int]) -> list[HeadMap]:
    return [
        HeadMap(
            f"{title} (n = {roles['correct_sites' if role == 'correct' else 'error_sites']})",
            grid({head: own[effect] for head, own in roles["effects"].items()}, shape),
            roles[role],
            roles["basic"],
        )
        for effect, (role, title) in _ROLES.items()
    ]


def draw_maps(maps: list[HeadMap], columns: int = 2) -> Any:
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import MaxNLocator

    layers, heads = np.shape(maps[0].values)
    height = min(4.0, max(1.9, 0.9 + 3.4 * heads / layers))
    figure, panels = style.panels(len(maps), columns, size=(4.8, height))
    colours = colormaps["RdBu_r"].with_extremes(bad=style.LIGHT_GREY)
    for axes, own in zip(panels, maps, strict=True):
        values = np.asarray(own.values, dtype=float).T
        limit = own.limit or float(np.abs(np.nan_to_num(values)).max()) or 1
        image = axes.imshow(values, colours, vmin=-limit, vmax=limit, origin="lower", aspect="auto")
        image.set_interpolation("none")
        for layer, head in map(_place, own.boxed):
            axes.add_patch(Rectangle((layer - 0.5, head - 0.5), 1, 1, fill=False, linewidth=1.3))
        for layer, head in map(_place, own.crossed):
            axes.plot(layer, head, "x", color="white", markersize=4)
        axes.set(title=style.label(own.title, 60), xlabel="layer", ylabel="head")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=axes, pad=0.02).outline.set_visible(False)
    return figure
