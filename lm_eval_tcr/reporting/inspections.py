"""The section that shows an inspection, or the head maps of a fit."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting import inspection_figures as drawn
from lm_eval_tcr.reporting.exports import export
from lm_eval_tcr.reporting.head_figures import MAP_LEGEND, draw_maps, role_maps
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.run_files import json_rows
from lm_eval_tcr.reporting.sections import Block, Cell, Chart, Estimate, Section, Table

FILE = "inspection.json"
FORMAT = 1
_ROLES = ("erroneous", "correct", "basic", "repairing")
_NOTE = "Intervals are 95%, with each problem as one draw; fewer than 10 problems give none."
Data = dict[str, Any]


def write_views(data: Data, folder: Path) -> None:
    sections = [section_of(data)]
    export(sections, folder)
    write_page(folder / "report.html", sections)


def has_heads(folder: Path) -> bool:
    return any((folder / "work" / name).is_file() for name in ("inspect.json", "fit.json")) or any(
        (folder / name).is_file() for name in (FILE, "bundle.json")
    )


def head_section(folder: Path) -> Section:
    """Of the --out folder of `tcr inspect` or `tcr fit`."""
    inspected = (folder / FILE).exists() or (folder / "work" / "inspect.json").exists()
    needed = [FILE] if inspected else ["bundle.json", "work/locate.json"]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        command = "inspect" if inspected else "fit"
        raise TcrError(
            f"{folder} has no {missing[0]}, so there are no head maps. "
            f"If its tcr {command} was stopped, repeat that command."
        )
    try:
        (data,), *rest = ([row for _, row in json_rows(folder / name)] for name in needed)
        if data["format"] != FORMAT:
            raise TcrError(f"{folder / needed[0]} is not of format {FORMAT}. Upgrade to read it.")
        return section_of(data) if inspected else _of_a_fit(data["model"], rest[0][0])
    except (KeyError, TypeError, ValueError, IndexError):
        raise TcrError(
            f"{folder / needed[-1]} is damaged. Repeat the command that wrote it."
        ) from None


def _of_a_fit(model: Data, located: Data) -> Section:
    shape = model["layers"], model["heads"]
    charts: list[Block] = [
        Chart(
            f"heads-{kind}",
            "{}, error type {}.".format(*kind.split("/")),
            partial(draw_maps, role_maps(roles, shape), 3),
        )
        for kind, roles in located.items()
    ]
    return Section(f"Heads of {model['name']}", [MAP_LEGEND, *charts])


def section_of(data: Data) -> Section:
    plan, head, firsts = data["plan"], data["knocked_out"], data["plan"]["first_errors"]

    def chart(name: str, caption: str, draw: Callable[[Data], Any]) -> Chart:
        return Chart(name, caption, partial(draw, data))

    blocks: list[Block] = [
        f"Error type {plan['type']}, {data['type_name']}: {firsts.get(str(plan['type']), 0)} "
        f"of the {sum(firsts.values())} first errors in the training solutions read. "
        f"{len(data['roles']['effects'])} of {data['layers'] * data['heads']} heads were scanned.",
        chart("processing-heads", f"Processing heads. {MAP_LEGEND}", drawn.processing_heads),
        _roles(data),
        _overlaps(data),
    ]
    if head is None:
        blocks.append("No scanned head repairs an error, so there is no repair to show.")
    else:
        caption = "The right token before and after the knockout, in validation problems."
        blocks += [chart("fresh-sites", caption, drawn.fresh_sites), _fresh(data)]
    lens = "" if data["settings"]["final_norm"] else " The lens leaves the final norm out."
    blocks += [
        chart(
            "answer-writing",
            f"Answer-writing heads, with the top ten boxed, and the control on its scale.{lens}",
            drawn.answer_writing,
        ),
        chart(
            "answer-writing-measures", "Eq. 4 beside three other measures.", drawn.other_measures
        ),
        chart("by-layer", "The logit lens at error sites: each one, and the mean.", drawn.by_layer),
    ]
    if own := data["decoded"]:
        ranks = "; ".join(
            f"the {token} token goes from rank {own['before'][key]:,} to {own['after'][key]:,}"
            for token, key in (("right", "right_rank"), ("predicted", "predicted_rank"))
        )
        caption = (
            f'One head\'s top tokens at a repaired error, after "{own["text"][-60:]}": {ranks}.'
        )
        blocks.append(chart("head-tokens", caption, drawn.decoded))
    caption = "The entropy detector, on every token and for errors of every type."
    blocks += [_entropy(data), chart("detector", caption, drawn.detector), _detector(data)]
    hops = " and ".join(map(str, plan["hops"]))
    return Section(f"Heads of {data['model']}: {data['family']} at {hops} hops", blocks)


def _estimate(own: Data | None, **style: Any) -> Estimate | None:
    return Estimate(own["value"], own["ci"], **style) if own else None


def _head_sets(data: Data) -> dict[str, list[str]]:
    sets = {role: data["roles"][role] for role in _ROLES}
    if data["after_repair"]:
        sets["correct after repair"] = data["after_repair"]["correct"]
    for name in ("correct", "errors"):
        if own := data["answer_writing"][name]:
            sets[f"answer-writing at {name.removesuffix('s')} sites"] = own["top"]
    return sets


def _roles(data: Data) -> Table:
    rows: list[list[Cell]] = [[role, " ".join(own)] for role, own in _head_sets(data).items()]
    return Table("heads", "Heads as layer:head, strongest first.", ["role", "heads"], rows)


def _overlaps(data: Data) -> Table:
    sets = _head_sets(data)
    pairs = [
        ("erroneous", "correct"),
        ("correct after repair", "correct"),
        ("erroneous", "repairing"),
        ("answer-writing at error sites", "answer-writing at correct sites"),
    ]
    rows: list[list[Cell]] = [
        [first, second, len(set(sets[first]) & set(sets[second])), len(sets[first])]
        for first, second in pairs
        if sets.get(first) and sets.get(second)
    ]
    return Table("overlaps", "Overlaps.", ["heads", "that are also", "count", "of"], rows)


def _fresh(data: Data) -> Table:
    rows: list[list[Cell]] = [
        [name, len(own["before"])]
        + [_estimate(own[key]) for key in ("mean_before", "mean_after", "right_after")]
        for name, own in data["fresh_sites"].items()
    ]
    header = ["sites", "n", "right token before", "right token after", "likeliest is right after"]
    caption = f"Knocking out {data['knocked_out']} in validation problems, in %. {_NOTE}"
    return Table("fresh-sites", caption, header, rows)


def _entropy(data: Data) -> Table:
    rows: list[list[Cell]] = [
        [name, *((own["n"], own["problems"]) if own else (0, 0)), _estimate(own, scale=1, digits=3)]
        for name, own in data["entropy"].items()
    ]
    caption = f"Mean entropy at this type's sites in validation problems, in nats. {_NOTE}"
    return Table("entropy", caption, ["tokens", "n", "problems", "entropy"], rows)


def _detector(data: Data) -> Table:
    names = ("precision", "recall", "fires")
    rows: list[list[Cell]] = [
        [row["tau"], *(_estimate(row[name]) for name in names)] for row in data["detector"]
    ]
    first = data["detector"][0]
    caption = (
        f"The detector in %, on {first['fires']['n']:,} tokens of {first['fires']['problems']} "
        f"gold solutions, with {(first['recall'] or {'n': 0})['n']} errors. {_NOTE}"
    )
    return Table("detector", caption, ["tau", "precision", "recall", "tokens that fire"], rows)
