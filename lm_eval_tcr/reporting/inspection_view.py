"""The sections that show head maps: an inspection's, and those of a fit's scans."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from lm_eval_tcr.reporting.exports import export
from lm_eval_tcr.reporting.figures import of_inspections as figures
from lm_eval_tcr.reporting.figures.head_maps import MAP_LEGEND, draw_maps, role_maps
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.sections import Block, Chart, Notice, Rows, Section, Table, estimate_of
from lm_eval_tcr.runs.head_maps import FitScans, HeadMaps
from lm_eval_tcr.storage.inspections import (
    BySiteKind,
    DecodedHead,
    FocusedAttention,
    InspectionFile,
    KnockoutEffect,
)

PAPERS_SITES = 10
_NOTE = "95% intervals over problems; none for fewer than 10, or where all agree."


def write_views(inspection: InspectionFile, folder: Path) -> None:
    sections = [inspection_section(inspection)]
    # Not every inspection has these, so an earlier one's must not stay behind.
    export(sections, folder, unlisted=("fresh-sites", "head-tokens", "moved-heads", "attention"))
    write_page(folder / "report.html", sections)


def head_section(maps: HeadMaps) -> Section:
    return _fit_section(maps) if isinstance(maps, FitScans) else inspection_section(maps)


def _fit_section(scans: FitScans) -> Section:
    blocks: list[Block] = [MAP_LEGEND]
    for key, roles in scans.roles.items():
        family, _, error_type = key.partition("/")
        maps = role_maps(roles, (scans.model.layers, scans.model.heads))
        caption = f"{family}, error type {error_type}."
        blocks.append(Chart(f"heads-{key}", caption, partial(draw_maps, maps, columns=3)))
    return Section(f"Heads of {scans.model.name}", blocks)


def inspection_section(inspection: InspectionFile) -> Section:
    def chart(draw: Callable[[InspectionFile], Figure], name: str, caption: str) -> Chart:
        return Chart(name, caption, partial(draw, inspection))

    blocks: list[Block] = [
        _summary(inspection),
        *map(Notice, _caveats(inspection)),
        chart(figures.processing_heads, "processing-heads", f"Processing heads. {MAP_LEGEND}"),
        _roles(inspection),
        _overlaps(inspection),
    ]
    if inspection.fresh_sites:
        caption = (
            "The right token before and after the knockout, in the gold solutions of fresh "
            "problems. Every error of the type counts, and not only a solution's first."
        )
        blocks.append(chart(figures.fresh_sites, "fresh-sites", caption))
        blocks.append(_fresh_sites(inspection.fresh_sites, inspection.knocked_out))
    else:
        blocks.append("No scanned head repairs an error, so there is no repair to show.")
    writing = "Answer-writing heads, with the top ten boxed, and the control on the same scale."
    lens = "The logit lens at error sites: each one, and the mean."
    blocks += [
        chart(figures.answer_writing, "answer-writing", writing),
        chart(figures.other_measures, "answer-writing-measures", "Eq. 4 and three other measures."),
        chart(figures.by_layer, "by-layer", lens),
    ]
    if inspection.decoded:
        blocks.append(chart(figures.head_tokens, "head-tokens", _rank_changes(inspection.decoded)))
    elif inspection.knocked_out:
        blocks.append(
            f"No head's top tokens are shown: that takes an error which {inspection.knocked_out} "
            "repairs, and a head in a later layer."
        )
    caption = "The entropy detector, on every token and for errors of every type."
    blocks += [
        _entropy(inspection),
        chart(figures.detector, "detector", caption),
        _detector(inspection),
    ]
    if focus := inspection.focus:
        source = f"in {focus.problems} gold solutions of {focus.task}"
        moved = f"Focus (ours, not the paper's), {source}. Boxes mark the repairing heads."
        blocks += [
            chart(figures.moved_heads, "moved-heads", moved),
            _focus_overlap(inspection, focus),
            chart(figures.attention, "attention", f"Attention over the items, {source}."),
        ]
    hops = " and ".join(map(str, inspection.plan.hops))
    return Section(f"Heads of {inspection.model}: {inspection.family} at {hops} hops", blocks)


def _focus_overlap(inspection: InspectionFile, focus: FocusedAttention) -> str:
    """The scan takes in all of `focus.top`, whether or not the screen would."""
    repairing, heads = set(inspection.roles.repairing), inspection.layers * inspection.heads
    return (
        f"Of the {len(repairing)} repairing heads, {len(repairing & set(focus.top))} are among the "
        f"{len(focus.top)} that focus moves most. Chance would give "
        f"{len(repairing) * len(focus.top) / heads:.1f}."
    )


def _summary(inspection: InspectionFile) -> str:
    plan, roles, problems = inspection.plan, inspection.roles, inspection.problems
    of_the_type, total = plan.first_errors.get(str(plan.type), 0), sum(plan.first_errors.values())
    return (
        f"Error type {plan.type}, {inspection.type_name}, is {of_the_type} of the {total} first "
        f"errors in the training problems read. {len(roles.effects)} of "
        f"{inspection.layers * inspection.heads} heads were scanned, on {roles.error_sites} error "
        f"sites in {problems.errors} problems and {roles.correct_sites} correct sites in "
        f"{problems.correct}."
    )


def _caveats(inspection: InspectionFile) -> Iterator[str]:
    roles = inspection.roles
    if not roles.correct_sites:
        yield "There is no correct site, so basic heads can't be told from erroneous ones."
    elif min(roles.error_sites, roles.correct_sites) < PAPERS_SITES:
        yield f"The paper takes {PAPERS_SITES} sites of each kind. With fewer, roles are less sure."
    if any(f"0:{head}" not in roles.effects for head in range(inspection.heads)):
        yield "Layer 0, where basic heads gather, was not scanned whole. Raise --budget for that."
    if writing := inspection.answer_writing.errors:
        peak, control = max(map(max, writing.maps.eq4)), max(map(max, writing.maps.random_tokens))
        if 2 * control > peak:
            yield (
                f"Eq. 4 reaches {peak:.2f} for the predicted tokens, but {control:.2f} for random "
                "ones, so its top heads may not be writing the answer."
            )
    if (penalty := inspection.settings.sampling.repetition_penalty) != 1:
        yield (
            f"As in the fit, a token is wrong or right after a repetition penalty of {penalty}. "
            "The probabilities, ranks and entropies are without it."
        )


def _rank_changes(decoded: DecodedHead) -> str:
    before, after = decoded.before, decoded.after
    return (
        f'Top tokens at a repaired error, after "{decoded.text[-60:]}": the right token goes from '
        f"rank {before.right_rank:,} to {after.right_rank:,}; the predicted token goes from rank "
        f"{before.predicted_rank:,} to {after.predicted_rank:,}."
    )


def _head_sets(inspection: InspectionFile) -> dict[str, list[str]]:
    roles, writing = inspection.roles, inspection.answer_writing
    sets = {
        "erroneous": roles.erroneous,
        "correct": roles.correct,
        "basic": roles.basic,
        "repairing": roles.repairing,
    }
    if inspection.after_repair:
        sets["correct after repair"] = inspection.after_repair.correct
    if inspection.focus:
        sets["moved most by focus"] = inspection.focus.top
    if writing.correct:
        sets["answer-writing at correct sites"] = writing.correct.top
    if writing.errors:
        sets["answer-writing at error sites"] = writing.errors.top
    return sets


def _roles(inspection: InspectionFile) -> Table:
    sets = _head_sets(inspection)
    rows: Rows = [[role, " ".join(heads)] for role, heads in sets.items()]
    caption = "Heads as layer:head. Every list but the basic one has its strongest head first."
    return Table("heads", caption, ["role", "heads"], rows)


def _overlaps(inspection: InspectionFile) -> Table:
    sets = _head_sets(inspection)
    pairs = [
        ("erroneous", "correct"),
        ("correct after repair", "correct"),
        ("erroneous", "repairing"),
        ("answer-writing at error sites", "answer-writing at correct sites"),
    ]
    rows: Rows = [
        [first, second, len(set(sets[first]) & set(sets[second])), len(sets[first])]
        for first, second in pairs
        if sets.get(first) and sets.get(second)
    ]
    return Table("overlaps", "Overlaps.", ["heads", "that are also", "count", "of"], rows)


def _fresh_sites(effects: BySiteKind[KnockoutEffect], head: str | None) -> Table:
    rows: Rows = []
    for kind, effect in (("errors", effects.errors), ("correct", effects.correct)):
        shares = effect.mean_before, effect.mean_after, effect.right_after
        rows.append([kind, len(effect.before), *map(estimate_of, shares)])
    header = ["sites", "n", "right token before", "right token after", "likeliest is right after"]
    caption = f"Knocking out {head} in fresh gold solutions, in %. {_NOTE}"
    return Table("fresh-sites", caption, header, rows)


def _entropy(inspection: InspectionFile) -> Table:
    rows: Rows = []
    for tokens, mean in inspection.entropy:
        counts = (mean.n, mean.problems) if mean else (0, 0)
        rows.append([tokens, *counts, estimate_of(mean, scale=1, digits=3)])
    caption = f"Mean entropy at this type's sites in fresh gold solutions, in nats. {_NOTE}"
    return Table("entropy", caption, ["tokens", "n", "problems", "entropy"], rows)


def _detector(inspection: InspectionFile) -> Table:
    rows: Rows = [
        [row.tau, *map(estimate_of, (row.precision, row.recall, row.fires))]
        for row in inspection.detector
    ]
    first = inspection.detector[0]
    caption = (
        f"The detector in %, on {first.fires.n:,} tokens of {first.fires.problems} gold solutions, "
        f"with {first.recall.n if first.recall else 0} errors. A wrong token that only leaves the "
        f"template counts as a false alarm. {_NOTE}"
    )
    return Table("detector", caption, ["tau", "precision", "recall", "tokens that fire"], rows)
