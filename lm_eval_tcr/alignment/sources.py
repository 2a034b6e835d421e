"""The source of a wrong value, and the error type that depends on it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.verdict import FirstError
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import ErrorType, Family, Problem
from lm_eval_tcr.problems.grammar import Slot
from lm_eval_tcr.problems.sources import INVENTED, Element, leaves, printed, values_by_source
from lm_eval_tcr.problems.trace import TracedStep

DEMONSTRATION = "demonstration"
_EXAMPLE_HOPS, _EXAMPLES = 8, 8


def _plain(text: str) -> str:
    """A value apart from its letter case, its markup and the way that a number is written."""
    text = text.translate(lexicon.PLAIN)
    if lexicon.PLAIN_NUMBER.fullmatch(text) or lexicon.GROUPED_NUMBER.fullmatch(text):
        return lexicon.number_of(text)
    return lexicon.NUMBER_WORDS.get(text.lower()) or lexicon.words_of(text)


def _is_among(found: str, values: Iterable[str]) -> bool:
    return _plain(found) in map(_plain, values)


@cache
def _computed_slots(family: Family) -> frozenset[tuple[str, str]]:
    """Those whose value, in some example, has not been written before: no recall can give it."""
    computed = set()
    for seed in range(_EXAMPLES):
        problem = family.draw(min(_EXAMPLE_HOPS, family.max_hops), seed)
        known = set(leaves(problem.facts))
        for step in problem.trace:
            for text, slot in step.pieces():
                if slot and text not in known:
                    known.add(text)
                    computed.add((step.form.name, slot.name))
    return frozenset(computed)


def classify(
    problem: Problem, step: TracedStep, slot: Slot, found: str, element: Element = None
) -> tuple[ErrorType | None, str | None]:
    """The type and the source of `found`, written in place of a slot's value or of one element.

    A miscalculation has no source, and nor has the other of two choices, unless a type asks for it.
    """
    family, macro, kind = problem.family, step.form.name, slot.kind.item or slot.kind
    is_recalled = len(kind.choices) != 2 and (macro, slot.name) not in _computed_slots(family)
    if not is_recalled and len(family.taxonomy.types_of(macro, slot.name)) == 1:
        return family.taxonomy.type_of(macro, slot.name), None
    found = next((k for s, k in kind.spellings.items() if _plain(s) == _plain(found)), found)
    places = values_by_source(problem.trace, problem.facts, step, slot.name, element)
    source = next((name for name, values in places if _is_among(found, values)), INVENTED)
    return family.taxonomy.type_of(macro, slot.name, source), source


def with_source(problem: Problem, error: FirstError) -> FirstError:
    """For an error in other wording, if it stands for a value that the solver has at its hop."""
    for step in problem.trace:
        for text, slot in step.pieces() if step.hop == error.hop else ():
            usual = slot and problem.family.taxonomy.type_of(step.form.name, slot.name)
            if slot and usual and (usual.number, text) == (error.type, error.expected):
                kind, source = classify(problem, step, slot, error.found)
                kind = kind or usual
                return replace(error, type=kind.number, name=kind.name, source=source)
    return error


@cache
def _demonstration(family: Family, index: int) -> Problem | None:
    with suppress(TcrError):
        return family.demonstrations(index + 1)[index]
    return None


def with_demonstrations(problem: Problem, error: FirstError, prompt: str) -> FirstError:
    """A value that the problem lacks may come from a demonstration that this prompt shows."""
    if error.source != INVENTED:
        return error
    # A chat prompt may be logged as JSON, whose escapes add only backslashes within a line.
    shown, index = lexicon.letters_of(prompt), 0
    while demo := _demonstration(problem.family, index):
        if not all(lexicon.letters_of(line) in shown for line in demo.question.splitlines()):
            break
        if _is_among(error.found, [*leaves(demo.facts), *printed(*demo.trace)]):
            return replace(error, source=DEMONSTRATION)
        index += 1
    return error
