"""The figures of an inspection, each from `inspection.json` alone."""

import json
from typing import Any

import numpy as np

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.reporting.figures.head_maps import HeadMap, draw_maps, grid, role_maps

Data = dict[str, Any]
_SETS = {"correct": "correct sites", "errors": "error sites"}
_MEASURES = {
    "lens_probability": "lens probability",
    "lens_logit": "lens logit",
    "unnormalised": "Eq. 4, not normalised",
    "eq4": "Eq. 4",
}
_TOKENS = {"right": style.series(0), "predicted": style.series(1)}


def processing_heads(data: Data) -> Any:
    shape = data["layers"], data["heads"]
    maps = role_maps(data["roles"], shape)
    if after := data["after_repair"]:
        title = f"repaired by {data['knocked_out']}: drop in the right token (n = {after['sites']})"
        values = grid(after["effects"], shape)
        maps.append(HeadMap(title, values, after["correct"], data["roles"]["basic"]))
    return draw_maps(maps)


def _writing_maps(data: Data, titles: dict[str, str]) -> Any:
    sets = {name: own for name in _SETS if (own := data["answer_writing"][name])}
    # Eq. 4 is at most 1, and has no lower bound. Its control is drawn on its scale.
    largest = max(float(np.max(own["maps"]["eq4"])) for own in sets.values())
    maps = [
        HeadMap(
            f"{title}, {_SETS[name]} (n = {own['sites']})",
            own["maps"][measure],
            own["top"] if measure == "eq4" else (),
            limit=max(largest, 0.05) if measure in ("eq4", "random_tokens") else None,
        )
        for measure, title in titles.items()
        for name, own in sets.items()
    ]
    return _with_lens_named(draw_maps(maps, len(sets)), data)


def _with_lens_named(figure: Any, data: Data) -> Any:
    if not data["settings"]["final_norm"]:
        figure.suptitle("logit lens without the final norm")
    return figure


def answer_writing(data: Data) -> Any:
    return _writing_maps(data, {"eq4": "Eq. 4", "random_tokens": "random tokens"})


def other_measures(data: Data) -> Any:
    return _writing_maps(data, _MEASURES)


def by_layer(data: Data) -> Any:
    figure, (ranks, probabilities) = style.panels(2, size=(4.4, 2.9))
    for token, look in _TOKENS.items():
        for axes, measure in ((ranks, "rank"), (probabilities, "probability")):
            sites = np.array(data["by_layer"][f"{token}_{measure}"])
            axes.plot(sites.T, color=look["color"], alpha=0.15, linewidth=0.7)
            axes.plot(sites.mean(0), label=f"{token} token", markersize=3, **look)
            axes.set(xlabel="layers passed", ylabel=measure)
    ranks.set_yscale("log")
    # The usual labels of a logarithmic axis are mathematical markup, which is turned off.
    ranks.yaxis.set_major_formatter("{x:,.0f}")
    ranks.yaxis.set_minor_formatter("")
    style.legend(figure)
    return _with_lens_named(figure, data)


def decoded(data: Data) -> Any:
    own = data["decoded"]
    figure, both = style.panels(2, size=(4.4, 3.0))
    both[1].sharex(both[0])
    for axes, when in zip(both, ("before", "after"), strict=True):
        top = own[when]["top"]
        for place, token in enumerate(top):
            kind = next((name for name in _TOKENS if token[name]), None)
            colour = _TOKENS[kind]["color"] if kind else style.LIGHT_GREY
            axes.barh(place, token["logit"], color=colour, label=kind and f"{kind} token")
        names = [style.label(json.dumps(token["text"], ensure_ascii=False), 24) for token in top]
        axes.set_yticks(range(len(top)), names)
        axes.invert_yaxis()
        title = f"head {own['head']} {when} knocking out {data['knocked_out']}"
        axes.set(title=title, xlabel="logit")
    style.legend(figure)
    return _with_lens_named(figure, data)


def fresh_sites(data: Data) -> Any:
    figure, both = style.panels(2, size=(4.4, 2.7))
    for axes, (name, title) in zip(both, reversed(_SETS.items()), strict=True):
        own = data["fresh_sites"][name]
        axes.hist(
            [np.clip(own[when], 0, 1) for when in ("before", "after")],
            np.linspace(0, 1, 11),
            color=[style.GREY, style.COLOURS[5]],
            label=["intact", f"without {data['knocked_out']}"],
        )
        axes.set(title=f"{title} (n = {len(own['before'])})", ylabel="sites")
        axes.set_xlabel("probability of the right token")
    style.legend(figure)
    return figure


def detector(data: Data) -> Any:
    figure, (axes,) = style.panels(1, size=(5.5, 2.9))
    for index, name in enumerate(("recall", "precision")):
        rows, look = [row for row in data["detector"] if row[name]], style.series(index)
        taus, values = [row["tau"] for row in rows], [100 * row[name]["value"] for row in rows]
        axes.plot(taus, values, label=name, markersize=4, **look)
        for tau, row in zip(taus, rows, strict=True):
            if interval := row[name]["ci"]:
                axes.plot([tau, tau], [100 * end for end in interval], color=look["color"], lw=0.8)
    axes.set(xlabel="tau, in nats", ylabel="%", ylim=(-3, 103))
    style.legend(figure)
    return figure
