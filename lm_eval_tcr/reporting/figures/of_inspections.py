"""The figures of `tcr inspect`. Each has a `chart(...)` line in `inspection_view.py`."""

import json

import numpy as np
from matplotlib.figure import Figure

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.reporting.figures.head_maps import HeadMap, draw_maps, grid, role_maps
from lm_eval_tcr.storage.inspections import InspectionFile

_MEASURES = {
    "lens_probability": "lens probability",
    "lens_logit": "lens logit",
    "unnormalised": "Eq. 4, not normalised",
    "eq4": "Eq. 4",
}
_TOKEN_LOOKS = {"right": style.series(0), "predicted": style.series(1)}


def processing_heads(inspection: InspectionFile) -> Figure:
    shape = inspection.layers, inspection.heads
    maps = role_maps(inspection.roles, shape)
    if after := inspection.after_repair:
        title = f"repaired by {inspection.knocked_out}: drop in the right token (n = {after.sites})"
        values = grid(after.effects, shape)
        maps.append(HeadMap(title, values, after.correct, inspection.roles.basic))
    return draw_maps(maps)


def answer_writing(inspection: InspectionFile) -> Figure:
    return _writing_maps(inspection, {"eq4": "Eq. 4", "random_tokens": "random tokens"})


def other_measures(inspection: InspectionFile) -> Figure:
    return _writing_maps(inspection, _MEASURES)


def _writing_maps(inspection: InspectionFile, titles: dict[str, str]) -> Figure:
    by_kind = inspection.answer_writing
    both = {"correct sites": by_kind.correct, "error sites": by_kind.errors}
    columns = {name: writing for name, writing in both.items() if writing}
    # Eq. 4 is at most 1, and has no lower bound. Its control is drawn on its scale.
    largest = max(float(np.max(writing.maps.eq4)) for writing in columns.values())
    maps = [
        HeadMap(
            f"{title}, {name} (n = {writing.sites})",
            getattr(writing.maps, measure),
            writing.top if measure == "eq4" else (),
            limit=max(largest, 0.05) if measure in ("eq4", "random_tokens") else None,
        )
        for measure, title in titles.items()
        for name, writing in columns.items()
    ]
    return _with_lens_named(draw_maps(maps, len(columns)), inspection)


def _with_lens_named(figure: Figure, inspection: InspectionFile) -> Figure:
    if not inspection.settings.final_norm:
        figure.suptitle("logit lens without the final norm")
    return figure


def by_layer(inspection: InspectionFile) -> Figure:
    figure, (ranks, probabilities) = style.panels(2, size=(4.4, 2.9))
    for token, look in _TOKEN_LOOKS.items():
        for axes, measure in ((ranks, "rank"), (probabilities, "probability")):
            sites = np.array(getattr(inspection.by_layer, f"{token}_{measure}"))
            axes.plot(sites.T, color=look["color"], alpha=0.15, linewidth=0.7)
            axes.plot(sites.mean(0), label=f"{token} token", markersize=3, **look)
            axes.set(xlabel="layers passed", ylabel=measure)
    ranks.set_yscale("log")
    # The usual labels of a logarithmic axis are mathematical markup, which is turned off.
    ranks.yaxis.set_major_formatter("{x:,.0f}")
    ranks.yaxis.set_minor_formatter("")
    style.legend(figure)
    return _with_lens_named(figure, inspection)


def head_tokens(inspection: InspectionFile) -> Figure:
    decoded = inspection.decoded
    assert decoded is not None
    figure, (left, right) = style.panels(2, size=(4.4, 3.0))
    right.sharex(left)
    for axes, when, top in (
        (left, "before", decoded.before.top),
        (right, "after", decoded.after.top),
    ):
        for place, token in enumerate(top):
            kind = "right" if token.right else "predicted" if token.predicted else None
            colour = _TOKEN_LOOKS[kind]["color"] if kind else style.LIGHT_GREY
            axes.barh(place, token.logit, color=colour, label=kind and f"{kind} token")
        names = [style.label(json.dumps(token.text, ensure_ascii=False), 24) for token in top]
        axes.set_yticks(range(len(top)), names)
        axes.invert_yaxis()
        title = f"head {decoded.head} {when} knocking out {inspection.knocked_out}"
        axes.set(title=title, xlabel="logit")
    style.legend(figure)
    return _with_lens_named(figure, inspection)


def fresh_sites(inspection: InspectionFile) -> Figure:
    effects = inspection.fresh_sites
    assert effects is not None
    figure, panels = style.panels(2, size=(4.4, 2.7))
    kinds = {"error sites": effects.errors, "correct sites": effects.correct}
    for axes, (title, effect) in zip(panels, kinds.items(), strict=True):
        axes.hist(
            [np.clip(effect.before, 0, 1), np.clip(effect.after, 0, 1)],
            np.linspace(0, 1, 11).tolist(),
            color=[style.GREY, style.COLOURS[5]],
            label=["intact", f"without {inspection.knocked_out}"],
        )
        axes.set(title=f"{title} (n = {len(effect.before)})", ylabel="sites")
        axes.set_xlabel("probability of the right token")
    style.legend(figure)
    return figure


def detector(inspection: InspectionFile) -> Figure:
    figure, (axes,) = style.panels(1, size=(5.5, 2.9))
    for index, name in enumerate(("recall", "precision")):
        shares = {row.tau: share for row in inspection.detector if (share := getattr(row, name))}
        values, look = [100 * share.value for share in shares.values()], style.series(index)
        axes.plot(list(shares), values, label=name, markersize=4, **look)
        for tau, share in shares.items():
            if share.ci:
                axes.plot([tau, tau], [100 * end for end in share.ci], color=look["color"], lw=0.8)
    axes.set(xlabel="tau, in nats", ylabel="%", ylim=(-3, 103))
    style.legend(figure)
    return figure


def moved_heads(inspection: InspectionFile) -> Figure:
    assert inspection.focus is not None
    title = "what focus adds to the attention on the step's item"
    return draw_maps([HeadMap(title, inspection.focus.gains, inspection.roles.repairing)])


def attention(inspection: InspectionFile) -> Figure:
    focus = inspection.focus
    assert focus is not None
    figure, panels = style.panels(2, size=(3.8, 3.2))
    maps = {"plain": np.array(focus.before), "under focus": np.array(focus.after)}
    largest, edge = max(values.max() for values in maps.values()), len(focus.before) + 0.5
    for axes, (when, values) in zip(panels, maps.items(), strict=True):
        image = axes.imshow(values, "Blues", vmin=0, vmax=largest, extent=(0.5, edge, edge, 0.5))
        image.set_interpolation("none")
        axes.set(title=f"head {focus.head}, {when}", xlabel="item of the question", ylabel="step")
        axes.locator_params(integer=True)
    figure.colorbar(image, ax=panels, label="share of attention")
    return figure
