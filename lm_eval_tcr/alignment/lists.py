"""Reading a list or a mapping, and finding its first wrong element.

Commas, semicolons and "and" may stand for the template's separator, an article may come before
an item, and a mapping's entries may come in any order.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.patterns import Element
from lm_eval_tcr.alignment.values import MAX_ITEMS, Value, read_values
from lm_eval_tcr.problems.grammar import Slot
from lm_eval_tcr.problems.slots import MAX_WORDS
from lm_eval_tcr.problems.sources import leaves

_MARKUP = r"[ *_']{0,6}"
_SPACING = re.compile(r"[ *_']+")
_OPENS = re.compile(rf"[\[{{(]{_MARKUP}\Z")
_CLOSES = re.compile(rf"{_MARKUP}[.\]}})\n$\\]")
_ARTICLE = re.compile(r"(?:the|an?) [*_']{0,3}(?=[^\W_])", re.IGNORECASE)
_CUT_ARTICLE = re.compile(r"(?:t|th|(?:the|an?)(?: [*_']{0,3})?|)\Z", re.IGNORECASE)
_LONGEST_JOINER = 40


@lru_cache(maxsize=256)
def _joiners(text: str, is_separator: bool) -> tuple[tuple[str, ...], re.Pattern[str]]:
    """The ways to write what parts two items, or a key from its value, and a pattern for them.

    The second is the template's own.
    """
    others = (", and", ",", ";", "and") if is_separator else (":", "=")
    ways = (*others[:1], text.translate(lexicon.PLAIN).strip(" *_'").lower(), *others[1:])
    options = (
        " ?".join(map(re.escape, way.split())) + r"(?![^\W_])" * way[-1:].isalpha() for way in ways
    )
    return ways, re.compile(rf"{_MARKUP}(?:{'|'.join(options)}){_MARKUP}", re.IGNORECASE)


def _may_grow_into(ways: Sequence[str], text: str, at: int) -> bool:
    rest = _SPACING.sub("", text[at : at + _LONGEST_JOINER]).lower()
    is_near = len(text) - at < _LONGEST_JOINER
    return is_near and any(way.replace(" ", "").startswith(rest) for way in ways)


def _words(text: str, at: int, wanted: str | None, ways: Sequence[str]) -> Value | None:
    """As many words as stand before a joiner."""
    if wanted and len(text) - at < len(wanted) and wanted.lower().startswith(text[at:].lower()):
        return Value(at, len(text), wanted, False, True, whole=False)
    right = wanted and re.compile(rf"{re.escape(wanted)}(?!['-]?[^\W_])", re.IGNORECASE)
    known = right and right.match(text, at)
    if not (word := known or lexicon.FIRST_WORD.match(text, at)):
        return None
    end, stops = word.end(), {way.partition(" ")[0] for way in ways}
    if wanted is None:  # With nothing to hold it against, "and" may be part of an item.
        stops = {ways[1].partition(" ")[0]}
    elif not known:
        stops -= set(wanted.lower().split())
    for _ in range(MAX_WORDS):
        space = lexicon.NEXT_WORD.match(text, end)
        word = space and lexicon.FIRST_WORD.match(text, space.end())
        if not word or word[0].lower() in stops:
            break
        end = word.end()
    is_cut = lexicon.CUT_WORDS.match(text, end) is not None
    if wanted is None or lexicon.words_of(text[at:end]) == lexicon.words_of(wanted):
        return Value(at, end, wanted, False, is_cut)
    on_course = is_cut and bool(known) and _may_grow_into(ways, text, at + len(wanted))
    return Value(at, end, wanted, not on_course, is_cut, whole=not on_course)


def _one_of(
    element: Element, text: str, at: int, options: Sequence[Any], ways: Sequence[str]
) -> Value | None:
    """The value at `at`, held against the option that it fits best, or else against the first."""
    slot = element.key
    assert isinstance(slot, Slot)
    article = _ARTICLE.match(text, at)
    if article and text.startswith(tuple(f"{w.partition(' ')[0]} " for w in ways), article.end()):
        article = None  # It is the value itself, as in "a and b".
    readings: list[Value] = []
    for start in (article.end(), at) if article else (at,):
        for option in options:
            if slot.kind.name in ("name", "words"):
                readings += filter(None, [_words(text, start, option, ways)])
            else:
                readings += read_values(element, slot, text, start, option)
    best = min(readings, key=lambda value: (value.wrong, not value.whole), default=None)
    if (best is None or best.wrong) and _CUT_ARTICLE.match(text, at):
        return Value(at, len(text), None, False, True, whole=False)
    return best


def _as_error(
    value: Value, text: str, ways: Sequence[str], joiner: re.Pattern[str]
) -> Value | None:
    """None unless the text shows that it is one element, and not the right one in more words."""
    if value.open or _may_grow_into(ways, text, value.end):
        return value._replace(open=True)
    found = f" {text[value.start : value.end].lower()} "
    is_closed = joiner.match(text, value.end) or _CLOSES.match(text, value.end)
    return value if is_closed and f" {str(value.expected).lower()} " not in found else None


def _may_be_prose(element: Element, text: str, start: int, wrong: Value, expected: Any) -> bool:
    """With no bracket before them, words that are no item may only speak of the list."""
    found, items = text[wrong.start : wrong.end].lower(), [*leaves(expected), *map(str, expected)]
    if _OPENS.search(text, max(start - 8, 0), start) or found in map(str.lower, items):
        return False
    longest = max(2, *(len(item.split()) for item in items))
    return " " in found if _OPENS.search(element.before) else len(found.split()) > longest


def read_list(element: Element, slot: Slot, text: str, at: int, expected: Any) -> list[Value]:
    value = _read_list(element, slot, text, at, expected)
    return [value] if value else []


def _read_list(element: Element, slot: Slot, text: str, at: int, expected: Any) -> Value | None:
    """The whole, or else its first wrong element. One that lacks elements is wrong as a whole."""
    separator = _joiners(slot.separator, True)
    joiners = [_joiners(slot.link, False), separator] if slot.link else [separator]
    left = dict(expected if isinstance(expected, Mapping) else enumerate(expected or (), 1))
    start = end = at
    for count in range(1, MAX_ITEMS + 1):
        place: Any = count
        for part, (ways, joiner) in zip(element.parts, joiners, strict=True):
            is_key = part is not element.parts[-1]
            options = list(left) if is_key else [left.get(place)]
            if (value := _one_of(part, text, at, options or [None], ways)) is None:
                return None
            if expected and not left and (value.whole or value.wrong):
                value = value._replace(wrong=True, expected="")
            place = value.expected if is_key else place
            if value.wrong:
                if _may_be_prose(element, text, start, value, expected):
                    return None
                label = None if is_key else str(place) if slot.link else place
                return _as_error(value._replace(element=label), text, ways, joiner)
            end = value.end
            if value.open or _may_grow_into(ways, text, end):
                return Value(start, end, expected, False, True, whole=False)
            if joined := joiner.match(text, end):
                at = joined.end()
            elif is_key or not _CLOSES.match(text, end):
                return None
        left.pop(place, None)
        if not joined:
            missing = next(iter(left), None)
            label = str(missing) if slot.link and left else missing
            return Value(start, end, expected, bool(left), False, element=label)
    return None
