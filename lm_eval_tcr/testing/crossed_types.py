"""Whether two error types have each other's slots, going by their names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, permutations

from lm_eval_tcr.problems import ErrorType, Family, Problem
from lm_eval_tcr.problems.grammar import ANSWER, Form, Slot
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.problems.sources import leaves
from lm_eval_tcr.problems.taxonomy import LESS_HOPS, MORE_HOPS
from lm_eval_tcr.testing.oracles import spelled
from lm_eval_tcr.testing.requirement import Finding, refuse_plain

_COPIES = re.compile(r"copy|recall")
_COMPUTES = re.compile(r"calc|comput|arithmetic")
_TRACKS = re.compile(r"track|update")
_TOO_FEW = re.compile(r"(?:^|_)(?:less|fewer|early|missing|skipped)(?:_|$)")
_TOO_MANY = re.compile(r"(?:^|_)(?:more|many|extra|late)(?:_|$)")
_STEP_BEFORE = "the step before"


@dataclass
class _Use:
    """What a slot of a hop's step was seen to hold."""

    slot: str
    is_result: bool  # It follows an equals sign.
    sources: set[str]  # where its value could be copied from, every time
    values: set[str]
    is_new: bool = False  # At times the question lacks its value, so it isn't looked up.

    @property
    def is_copy(self) -> bool:
        return bool(self.sources) and len(self.values) > 1

    @property
    def is_worked_out(self) -> bool:
        return not self.sources and len(self.values) > 1


def _stated(problem: Problem, item: int | None) -> Iterator[tuple[str, object]]:
    """The question's single facts, and those of the step's own item."""
    for name, fact in problem.facts.items():
        if name not in stepwise_lists(problem.family):
            yield f"the question's {name}", fact
        elif item is not None and item < len(fact):
            fields = fact[item] if isinstance(fact[item], dict) else {name: fact[item]}
            yield from ((f"the question's {field}", value) for field, value in fields.items())


def _is_result(form: Form, slot: Slot) -> bool:
    pairs = pairwise(form.pieces)
    return any(str(text).rstrip().endswith("=") and piece == slot for text, piece in pairs)


def _uses(family: Family, drawn: list[Problem]) -> dict[ErrorType | None, list[_Use]]:
    seen: dict[tuple[str, str], _Use] = {}
    for problem in drawn:
        item, before = -1, set[str]()
        for step in problem.trace:
            in_loop = step.stage == family.grammar.loop
            item += in_loop
            values = {slot: spelled(step.values[slot.name]) for slot in step.form.slots}
            stated = [
                (at, spelled(fact)) for at, fact in _stated(problem, item if in_loop else None)
            ]
            for slot, value in values.items() if family.grammar.stages[step.stage].is_hop else ():
                sources = {at for at, fact in stated if fact == value}
                # The first step may take its state from anywhere.
                if value in before or not before:
                    sources.add(_STEP_BEFORE)
                use = _Use(slot.name, _is_result(step.form, slot), sources, set())
                use = seen.setdefault((step.form.name, slot.name), use)
                use.sources &= sources
                use.values.add(value)
                use.is_new |= value not in problem.question.lower()
                stated.append((f"the step's {slot.name}", value))
            before = {
                *values.values(),
                *map(spelled, leaves([step.values[s.name] for s in values])),
            }
    by_type = defaultdict(list)
    for (macro, name), use in seen.items():
        by_type[family.taxonomy.type_of(macro, name)].append(use)
    return by_type


def _copy_and_work(
    copying: ErrorType, working: ErrorType, uses: dict[ErrorType | None, list[_Use]]
) -> Finding | None:
    computes, tracks = _COMPUTES.search(working.name), _TRACKS.search(working.name)
    if _COPIES.search(working.name) or not _COPIES.search(copying.name):
        return None
    # To track a state may just be to copy it from the step before.
    copies = [
        use
        for use in uses[working]
        if use.is_copy and (computes or (tracks and _STEP_BEFORE not in use.sources))
    ]
    only_copies = len(copies) == len(uses[working])
    for use in uses[copying] if copies else ():
        if use.is_worked_out and ((use.is_result and use.is_new) or only_copies):
            return Finding(
                f"{copying.name} has the slot {use.slot}, which is worked out, and {working.name} "
                f"has {copies[0].slot}, which only repeats {min(copies[0].sources)}",
                # A fact may be recalled from outside the question, and a name may be tracked.
                bool(computes) and only_copies,
            )
    return None


def _named_slots(family: Family, kind: ErrorType) -> dict[str, ErrorType | None]:
    """The slots that its name holds, as `name_recall` holds `name`, with their types."""
    return {
        slot: owner
        for slot, owner in family.taxonomy.by_slot.items()
        if slot != ANSWER and f"_{slot}_" in f"_{kind.name}_"
    }


def _each_others_names(family: Family, one: ErrorType, other: ErrorType) -> Finding | None:
    mine, theirs = _named_slots(family, one), _named_slots(family, other)
    if set(mine.values()) == {other} and set(theirs.values()) == {one}:
        fault = f"{one.name} has the slot {min(theirs)}, and {other.name} has {min(mine)}"
        return Finding(fault, True)
    return None


def _wrong_way_round(family: Family) -> list[Finding]:
    clashing, misnamed = [], []
    for slot, fits, clashes, meaning in (
        (LESS_HOPS, _TOO_FEW, _TOO_MANY, "a conclusion that comes too early"),
        (MORE_HOPS, _TOO_MANY, _TOO_FEW, "a step after the last hop"),
    ):
        kind = family.taxonomy.type_of("", slot)
        if kind and clashes.search(kind.name) and not fits.search(kind.name):
            clashing.append(f"{kind.name} has the slot {slot}, which is {meaning}")
        if kind and kind.name != slot and slot in [other.name for other in family.error_types]:
            misnamed.append(f"{kind.name} has the slot {slot}, and the type of that name doesn't")
    # By itself, a name such as missing_stop may well mean a step too many.
    is_plain = len(clashing) > 1 or bool(misnamed)
    return [Finding(fault, is_plain) for fault in clashing + misnamed]


def crossed_types(family: Family, drawn: list[Problem]) -> Iterator[Finding]:
    uses, findings = _uses(family, drawn), _wrong_way_round(family)
    for one, other in permutations(family.error_types, 2):
        findings += filter(
            None, [_copy_and_work(one, other, uses), _each_others_names(family, one, other)]
        )
    for fault, is_plain in findings:
        yield Finding(f"the types in {family.files.taxonomy.name} are crossed: {fault}", is_plain)


def types_fit_their_slots(family: Family, drawn: list[Problem]) -> None:
    refuse_plain(crossed_types(family, drawn))
