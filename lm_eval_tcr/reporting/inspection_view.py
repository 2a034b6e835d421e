"""The section that shows an inspection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lm_eval_tcr.reporting.figures import of_inspections as drawn
from lm_eval_tcr.reporting.figures.head_maps import MAP_LEGEND
from lm_eval_tcr.reporting.sections import Block, Cell, Chart, Notice, Section, Table
from lm_eval_tcr.stats import Estimate

# The views that only a repair gives.
OF_A_REPAIR = ("fresh-sites", "head-tokens")
PAPERS_SITES = 10
_ROLES = ("erroneous", "correct", "basic", "repairing")
_NOTE = "95% intervals over problems; none for fewer than 10, or where all agree."
Data = dict[str, Any]


def section_of(data: Data) -> Section:
    plan, roles, firsts = data["plan"], data["roles"], data["plan"]["first_errors"]

    def chart(name: str, caption: str, draw: Callable[[Data], Any]) -> Chart:
        return Chart(name, caption, partial(draw, data))

    blocks: list[Block] = [
        f"Error type {plan['type']}, {data['type_name']}, is {firsts.get(str(plan['type']), 0)} of "
        f"the {sum(firsts.values())} first errors in the training problems read. "
        f"{len(roles['effects'])} of {data['layers'] * data['heads']} heads were scanned, on "
        f"{roles['error_sites']} error sites in {data['problems']['errors']} problems and "
        f"{roles['correct_sites']} correct sites in {data['problems']['correct']}.",
        *map(Notice, _caveats(data)),
        chart("processing-heads", f"Processing heads. {MAP_LEGEND}", drawn.processing_heads),
        _roles(data),
        _overlaps(data),
    ]
    if data["knocked_out"] is None:
        blocks.append("No scanned head repairs an error, so there is no repair to show.")
    else:
        caption = (
            "The right token before and after the knockout, in the gold solutions of fresh "
            "problems. Every error of the type counts, and not only a solution's first."
        )
        blocks += [chart("fresh-sites", caption, drawn.fresh_sites), _fresh(data)]
    writing = "Answer-writing heads, with the top ten boxed, and the control on the same scale."
    blocks += [
        chart("answer-writing", writing, drawn.answer_writing),
        chart("answer-writing-measures", "Eq. 4 and three other measures.", drawn.other_measures),
        chart("by-layer", "The logit lens at error sites: each one, and the mean.", drawn.by_layer),
    ]
    if own := data["decoded"]:
        ranks = "; ".join(
            f"the {token} token goes from rank {own['before'][key]:,} to {own['after'][key]:,}"
            for token, key in (("right", "right_rank"), ("predicted", "predicted_rank"))
        )
        caption = f'Top tokens at a repaired error, after "{own["text"][-60:]}": {ranks}.'
        blocks.append(chart("head-tokens", caption, drawn.decoded))
    elif data["knocked_out"]:
        blocks.append(
            f"No head's top tokens are shown: that takes an error which {data['knocked_out']} "
            "repairs, and a head in a later layer."
        )
    caption = "The entropy detector, on every token and for errors of every type."
    blocks += [_entropy(data), chart("detector", caption, drawn.detector), _detector(data)]
    hops = " and ".join(map(str, plan["hops"]))
    return Section(f"Heads of {data['model']}: {data['family']} at {hops} hops", blocks)


def _caveats(data: Data) -> Iterator[str]:
    roles, settings = data["roles"], data["settings"]
    if not roles["correct_sites"]:
        yield "There is no correct site, so basic heads can't be told from erroneous ones."
    elif min(roles["error_sites"], roles["correct_sites"]) < PAPERS_SITES:
        yield f"The paper takes {PAPERS_SITES} sites of each kind. With fewer, roles are less sure."
    if any(f"0:{head}" not in roles["effects"] for head in range(data["heads"])):
        yield "Layer 0, where basic heads gather, was not scanned whole. Raise --budget for that."
    maps = data["answer_writing"]["errors"]["maps"]
    own, control = (max(map(max, maps[name])) for name in ("eq4", "random_tokens"))
    if 2 * control > own:
        yield (
            f"Eq. 4 reaches {own:.2f} for the predicted tokens, but {control:.2f} for random ones, "
            "so its top heads may not be writing the answer."
        )
    if (penalty := settings["sampling"]["repetition_penalty"]) != 1:
        yield (
            f"As in the fit, a token is wrong or right after a repetition penalty of {penalty}. "
            "The probabilities, ranks and entropies are without it."
        )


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
    return Table(
        "heads",
        "Heads as layer:head; but for the basic ones, strongest first.",
        ["role", "heads"],
        rows,
    )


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
    caption = f"Knocking out {data['knocked_out']} in fresh gold solutions, in %. {_NOTE}"
    return Table("fresh-sites", caption, header, rows)


def _entropy(data: Data) -> Table:
    rows: list[list[Cell]] = [
        [name, *((own["n"], own["problems"]) if own else (0, 0)), _estimate(own, scale=1, digits=3)]
        for name, own in data["entropy"].items()
    ]
    caption = f"Mean entropy at this type's sites in fresh gold solutions, in nats. {_NOTE}"
    return Table("entropy", caption, ["tokens", "n", "problems", "entropy"], rows)


def _detector(data: Data) -> Table:
    names = ("precision", "recall", "fires")
    rows: list[list[Cell]] = [
        [row["tau"], *(_estimate(row[name]) for name in names)] for row in data["detector"]
    ]
    first = data["detector"][0]
    caption = (
        f"The detector in %, on {first['fires']['n']:,} tokens of {first['fires']['problems']} "
        f"gold solutions, with {(first['recall'] or {'n': 0})['n']} errors. A wrong token that "
        f"only leaves the template counts as a false alarm. {_NOTE}"
    )
    return Table("detector", caption, ["tau", "precision", "recall", "tokens that fire"], rows)
