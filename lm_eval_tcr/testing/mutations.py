"""Gold solutions with exactly one thing wrong, and what the aligner must say of each."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from lm_eval_tcr.alignment.confirmation import may_replace, stands_in
from lm_eval_tcr.alignment.sources import classify
from lm_eval_tcr.problems import INTEGER, ErrorType, Family, Problem
from lm_eval_tcr.problems.grammar import Slot
from lm_eval_tcr.problems.sources import Element, values_by_source
from lm_eval_tcr.problems.taxonomy import LESS_HOPS, MORE_HOPS, VARIANT
from lm_eval_tcr.problems.trace import TracedStep


@dataclass(frozen=True)
class Corruption:
    """`slot` is a slot's name, with the span of its wrong value and the `expected` one; or else
    variant, less_hops or more_hops, with the span of the whole step at fault."""

    response: str
    slot: str
    type: ErrorType
    hop: int
    start: int
    end: int
    expected: str | None = None


def _text(steps: Iterable[TracedStep]) -> str:
    return "".join(step.gap + step.text for step in steps)


@cache
def _specimens(family: Family) -> list[TracedStep]:
    """Steps of other problems, to borrow plausible values from."""
    hops = min(8, family.max_hops)
    return [step for seed in range(8) for step in family.draw(hops, seed).trace]


def _wrong_values(problem: Problem, slot: Slot, right: str) -> list[str]:
    if slot.kind.choices:
        return [option for option in slot.kind.choices if option != right]
    if slot.kind.name.startswith("integer"):
        number = int(right)
        near = [number + 1, number - 1, number * 10 + 3, int(number / 10), -number]
        return [str(value) for value in near if value != number]
    other = "q" if right[-1] in "xX" else "x"
    options = {right + "x", right[:-1] + other}
    if len(right) > 1 and right[-2].isalpha():
        options.add(right[:-1])
    specimens = _specimens(problem.family)
    options |= {str(step.values[slot.name]) for step in specimens if slot in step.form.slots}
    # A stand-in, or the right value among further words, is a rewording and so no error.
    options = {option for option in options if not stands_in(problem, option)}
    return sorted(option for option in options if f" {right.lower()} " not in f" {option.lower()} ")


def _values_of(step: TracedStep) -> Iterator[tuple[int, str, Slot, Element, set[str]]]:
    """Each value's offset, text, slot and element, and all that would be right in its place."""
    versions = [[text for text, _ in version.pieces()] for version in step.versions()]
    at, counts = 0, Counter[str]()
    for index, (text, slot) in enumerate(step.pieces()):
        if slot:
            whole, count = step.values.get(slot.name), counts[slot.name]
            right = {texts[index] for texts in versions if index < len(texts)}
            element: Element = count % len(whole) + 1 if isinstance(whole, tuple) else None
            if isinstance(whole, dict) and count % 2:
                element = versions[0][index - 2]
            elif isinstance(whole, dict):
                right.update(map(str, whole))
            yield at, text, slot, element, right
            counts[slot.name] += 1
        at += len(text)


def _borrowed(
    problem: Problem, step: TracedStep, slot: Slot, element: Element, right: set[str]
) -> list[str]:
    """A value from each source in the problem, of the same kind as the slot's."""
    kind = slot.kind.item or slot.kind
    places = values_by_source(problem.trace, problem.facts, step, slot.name, element)
    fits = str.isdigit if kind == INTEGER else kind.holds
    seen, borrowed = set(right), []
    for _, values in places:
        borrowed += [value for value in values if value not in seen and fits(value)][:1]
        seen.update(values)
    return [value for value in borrowed if not any(f" {r} " in f" {value} " for r in right)]


def _wrong_slots(problem: Problem, rng: random.Random) -> Iterator[Corruption]:
    """One for each value, and for each type that the source of a wrong value can give it."""
    taxonomy, gold, offset = problem.family.taxonomy, problem.solution, 0
    for step in problem.trace:
        offset += len(step.gap)
        for at, text, slot, element, right in _values_of(step):
            kinds = taxonomy.types_of(step.form.name, slot.name)
            options = _wrong_values(problem, slot, text) if kinds else []
            by_type: dict[ErrorType | None, list[str]] = defaultdict(list)
            if len(kinds) > 1:
                for option in options + _borrowed(problem, step, slot, element, right):
                    by_type[classify(problem, step, slot, option, element)[0]].append(option)
            else:
                by_type[next(iter(kinds), None)] = options
            for kind, options in by_type.items():
                if kind and (options := [option for option in options if option not in right]):
                    start, wrong = offset + at, rng.choice(options)
                    response = gold[:start] + wrong + gold[start + len(text) :]
                    span = start, start + len(wrong)
                    yield Corruption(response, slot.name, kind, step.hop, *span, text)
        offset += len(step.text)


def _wrong_steps(problem: Problem) -> Iterator[Corruption]:
    family, trace = problem.family, problem.trace
    stages = family.grammar.stages

    def spliced(slot: str, hop: int, head: int, step: TracedStep, tail: int) -> Corruption:
        before = _text(trace[:head]) + step.gap
        kind = family.taxonomy.type_of(trace[head].form.name, slot)
        assert kind is not None
        response = before + step.text + _text(trace[tail:])
        return Corruption(response, slot, kind, hop, len(before), len(before) + len(step.text))

    hops = [index for index, step in enumerate(trace) if stages[step.stage].is_hop]
    after = hops[-1] + 1
    for index in hops[1:]:
        yield spliced(LESS_HOPS, trace[index].hop, index, trace[after], after + 1)
    last_stage = max(index for index, stage in enumerate(stages) if stage.is_hop)
    specimens = {step.form: step for step in _specimens(family)}
    for form, specimen in specimens.items():
        if specimen.stage == last_stage:
            extra = replace(specimen, number=trace[hops[-1]].number + 1, gap=stages[last_stage].gap)
            yield spliced(MORE_HOPS, problem.hops + 1, after, extra, after)
        for index, step in enumerate(trace[:-1]):
            is_rival = step.stage == specimen.stage and step.form.pieces != form.pieces
            if is_rival and not may_replace(form, step):
                values: dict[str, Any] = {**specimen.values, **step.values}
                other = replace(step, form=form, values=values)
                yield spliced(VARIANT, step.hop, index, other, index + 1)


def corruptions(problem: Problem) -> list[Corruption]:
    """One for each slot, each other variant of a step, each early end and each extra step."""
    return [*_wrong_slots(problem, random.Random(problem.id)), *_wrong_steps(problem)]
