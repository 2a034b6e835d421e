"""A bundle's card: what it was fitted to, and what was measured, in Markdown."""

import json
from typing import Any

from lm_eval_tcr.reporting.terminal import printable

_HITS = {
    "sampled": "selector, sampled",
    "argmax": "selector, argmax",
    "random": "random guessing",
    "best_fixed": "best fixed head",
    "argmax_less_random": "argmax less random",
    "argmax_less_best_fixed": "argmax less best fixed",
}


def card(report: dict[str, Any]) -> str:
    about = {key: report[key] for key in ("model", "fingerprint", "heads", "settings")}
    # Indented, so that a name or a system prompt is never read as markup.
    listing = [f"    {key}: {printable(json.dumps(value))}" for key, value in about.items()]
    lines = ["# TCR bundle", "", "Written by `tcr fit`. `fit.json` has every figure.", "", *listing]
    lines += ["", "## Data", "", *_data(report)]
    for kind, own in report["selectors"].items():
        lines += ["", f"## Selector: {kind}", "", *_hits(own["hit_at_1"]), "", _tau(own)]
    if scales := report.get("scales"):
        lines += ["", "## Scales", "", *_scales(scales, report["combine"])]
    return "\n".join(lines) + "\n"


def _table(header: list[str], rows: list[list[Any]]) -> list[str]:
    return [
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    ]


def _data(report: dict[str, Any]) -> list[str]:
    rows = [
        [
            name + " (held out)" * (name in report["settings"]["held_out"]),
            ", ".join(str(trial["hops"]) for trial in report["plan"]["trials"].get(name, ())),
            sum(own["texts"].values()),
            sum(kind["error_sites"] for kind in own["types"].values()),
            ", ".join(f"{key} {own['types'][str(key)]['name']}" for key in own["key_types"]),
        ]
        for name, own in report["sites"].items()
    ]
    errors, dropped = (report["labels"]["train"][key] for key in ("errors", "dropped"))
    header = ["family", "hops", "texts", "error sites", "key types"]
    note = (
        f"The bundle's heads leave {dropped} of the {errors} training errors "
        f"({dropped / errors:.0%}) unrepaired. Training and Hit@1 leave such errors out."
    )
    if report["settings"]["run"] and report["settings"]["source"] != "sampled":
        note += " Training used a run's errors, while Hit@1 also counts errors in gold solutions."
    notice = out_of_tokens_notice(report["sites"])
    return [*_table(header, rows), "", note, *(["", notice] if notice else [])]


def out_of_tokens_notice(sites: dict[str, Any]) -> str | None:
    counts = {name: own["out_of_tokens"] for name, own in sites.items() if "out_of_tokens" in own}
    if not counts:
        return None
    listing = ", ".join(f"{own['count']} of {own['of']} in {name}" for name, own in counts.items())
    return (
        f"Sampled responses ran out of tokens before an answer or an error ({listing}), and are "
        "left out. For a model that thinks, fit anew with `--max-new-tokens 8192`, or with "
        "`--model-args enable_thinking=false`."
    )


def _hits(parts: dict[str, Any]) -> list[str]:
    measured = {name.replace("_", " "): hits for name, hits in parts.items() if hits}
    if not measured:
        return ["Hit@1 is not measured: no unseen problem had an error that a head repairs."]
    rows = [
        [title, *(_estimate(hits[key], 100, 1) for hits in measured.values())]
        for key, title in _HITS.items()
    ]
    sizes = [f"{hits['sites']} in {hits['problems']}" for hits in measured.values()]
    return _table(["Hit@1 in % (95% interval)", *measured], [*rows, ["sites in problems", *sizes]])


def _scales(scales: dict[str, Any], combine: str) -> list[str]:
    verdict = "no better than" if combine == "majority" else "better than"
    lines = [
        f"Trained on {scales['problems']} problems of {', '.join(scales['tasks'])}, and judged on "
        f"the fit's tasks of those families. They validated {verdict} the vote there, so the "
        f"default is `combine={combine}`.",
        "",
        _tau(scales),
    ]
    if scales["elsewhere"]:
        effect = _effect(scales["elsewhere"], scales["tau"])
        lines += ["", f"On the other families, under `combine=rescale`, {effect}"]
    return lines


def _tau(rule: dict[str, Any]) -> str:
    return f"With a `tau` of {rule['tau']}, {_effect(rule['by_tau']['check'], rule['tau'])}"


def _effect(by_tau: list[dict[str, Any]], tau: float) -> str:
    row = next((row for row in by_tau if row["tau"] == tau), None)
    if row is None:
        return "there were too few validation problems to check it."
    net = row["net_per_problem"]
    return (
        f"in the gold solutions of {row['problems']} unseen problems, with "
        f"{row['errors']} wrong tokens, it fixes {row['fixed']} "
        f"tokens and breaks {row['broken']}: a net {_estimate(net, 1, 2)} for each problem."
        + _verdict(net["ci"])
    )


def _verdict(interval: list[float] | None) -> str:
    if interval and interval[1] < 0:
        return " **That shows harm.**"
    return "" if interval and interval[0] > 0 else " **That does not show a gain.**"


def _estimate(result: dict[str, Any], scale: int, digits: int) -> str:
    value, *ends = (f"{scale * x:.{digits}f}" for x in (result["value"], *(result["ci"] or ())))
    return f"{value} ({' to '.join(ends) or 'no interval'})"
