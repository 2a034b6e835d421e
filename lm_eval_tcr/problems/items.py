"""Where a question's items lie. An item is what one step consumes: a sentence, a word, an operand.

A question is only read and written again, with marks around its values. It is never solved.
"""

import re
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from lm_eval_tcr.problems.family import Family, Problem
from lm_eval_tcr.problems.questions import marked

_MARK = re.compile("\ue000(\\w+):(\\d+)\ue001|\ue002")
_WORD_END, _WORD_START = re.compile(r"\S*"), re.compile(r"\S*\Z")
_EXAMPLE_HOPS, _EXAMPLES = 8, 8


class Item(NamedTuple):
    """Characters `start` to `stop` of the question. Parallel lists each have an item `number`."""

    number: int  # from 1
    start: int
    stop: int


def find_items(family: Family, question: str) -> list[Item] | None:
    """In the question's order. None unless the question is in the template's words."""
    if (facts := family.facts_of(question)) is None:
        return None
    for name in stepwise_lists(family):
        facts[name] = [_marked(item, f"{name}:{n}") for n, item in enumerate(facts[name], 1)]
    written = str(family.question_macro(**facts)).strip()
    # Reading makes quotes and dashes plain, which moves no character.
    if len(_MARK.sub("", written)) != len(question):
        return None
    values: list[tuple[str, Item]] = []
    removed = 0
    for mark in _MARK.finditer(written):
        at = mark.start() - removed
        removed += len(mark[0])
        if not mark[1]:
            values[-1] = values[-1][0], values[-1][1]._replace(stop=at)
        elif not values or (values[-1][0], values[-1][1].number) != (mark[1], int(mark[2])):
            values.append((mark[1], Item(int(mark[2]), at, at)))
    return _with_their_words(question, [item for _, item in values])


@cache
def stepwise_lists(family: Family) -> tuple[str, ...]:
    """The facts whose item k is used by step k of the loop, as the family's examples show."""
    hops = min(_EXAMPLE_HOPS, family.max_hops)
    examples = [family.draw(hops, seed) for seed in range(_EXAMPLES)]
    return tuple(name for name in examples[0].facts if _is_stepwise(name, examples))


def _is_stepwise(name: str, examples: list[Problem]) -> bool:
    """Some field of item k is always printed in step k, and not just because all steps print it."""
    solutions: list[tuple[list[dict[str, Any]], list[set[str]]]] = []
    for problem in examples:
        steps = [step for step in problem.trace if step.stage == problem.family.grammar.loop]
        listed = problem.facts[name]
        if not isinstance(listed, list | tuple) or len(listed) != len(steps):
            return False
        items = [item if isinstance(item, dict) else {"": item} for item in listed]
        # A state that lists everyone names each item's people in every step.
        printed = [{text for text, slot in s.pieces() if slot and not slot.is_part} for s in steps]
        solutions.append((items, printed))

    def always_printed(field: str, shift: int) -> bool:
        return all(
            str(item.get(field)) in texts
            for items, printed in solutions
            for item, texts in zip(items, printed[shift:], strict=False)
        )

    fields = {field for items, _ in solutions for item in items for field in item}
    return any(always_printed(field, 0) and not always_printed(field, 1) for field in fields)


def _marked(item: Any, place: str) -> Any:
    if isinstance(item, dict):
        return {field: _marked(value, place) for field, value in item.items()}
    return marked(item, f"\ue000{place}\ue001{item}\ue002")


def _with_their_words(question: str, values: list[Item]) -> list[Item]:
    """An item takes the marks that touch it, and the words since the item before, as "Then"."""
    items: list[Item] = []
    for item, following in pairwise([*values, Item(0, len(question), 0)]):
        last = items[-1] if items else Item(-1, 0, 0)
        start = last.stop
        if last.number != item.number - 1:
            start = _span(_WORD_START.search(question, start, item.start))[0]
        stop = _span(_WORD_END.match(question, item.stop, following.start))[1]
        items.append(Item(item.number, start, stop))
    return items


def _span(match: re.Match[str] | None) -> tuple[int, int]:
    assert match is not None  # Both patterns match the empty text.
    return match.span()
