"""Reading one step against one pattern."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.lists import read_list
from lm_eval_tcr.alignment.patterns import Element, Pattern
from lm_eval_tcr.alignment.values import Value, read_values
from lm_eval_tcr.problems.grammar import Slot

_LINKS = [
    word + comma + subject
    for word in ("then", "next", "now", "first", "finally", "lastly")
    for comma in (",", "")
    for subject in (" we", "")
]
_OWN_LABEL = r"[a-z]{2,12} \d{1,5}\*{0,2}:\*{0,2}"  # "Event 3:"
_LINK = re.compile(f"(?:{'|'.join(_LINKS)}|{_OWN_LABEL}) [ *]{{0,4}}", re.IGNORECASE)
_ARTICLE = re.compile(r"the[ *]{1,5}|(?:t|th|the)\Z", re.IGNORECASE)


class State(IntEnum):
    FAILED = 0
    OPEN = 1  # the text ends inside the step
    COMPLETE = 2


class Filled(NamedTuple):
    element: int
    slot: Slot
    value: Value
    anchors: int  # the match's count up to and including this value


@dataclass(slots=True)
class Match:
    pattern: Pattern
    state: State
    filled: list[Filled]
    reached: int  # the elements read in full
    anchors: int  # those of them that can't match by chance: fixed words, choices, right values
    end: int
    slot: str | None = None  # the slot that is open, or opens next
    reach: int = 0  # how far the reading looked

    @property
    def first_wrong(self) -> Filled | None:
        for filled in self.filled:
            if filled.value.wrong:
                return filled
        return None

    @property
    def is_full(self) -> bool:
        return self.state == State.COMPLETE and self.reached == len(self.pattern.elements)

    def rank(self) -> tuple[int, int, int]:
        return self.state, self.anchors, -sum(filled.value.wrong for filled in self.filled)


class Lead(NamedTuple):
    """What stands before a step: spacing, markup, and perhaps a label such as "3."."""

    start: int  # of the label, or else of the step
    body: int
    number: int | None
    new_line: bool
    cut: bool  # the text ends in what may be a label, or before it


def read_lead(text: str, at: int) -> Lead:
    start = lexicon.skip(lexicon.LEAD_GAP, text, at)
    _, new_line, indent = text[at:start].rpartition("\n")
    if start == len(text) or lexicon.CUT_MARKUP.match(text, start):
        return Lead(start, start, None, bool(new_line), True)
    if not indent.rstrip(" ").endswith(("\\[", "\\(")):  # a number that opens a formula is no label
        if label := lexicon.LABEL.match(text, start):
            body = lexicon.skip(lexicon.LEAD_GAP, text, label.end())
            # A number that ends a line of prose is no label for the item on the next line.
            if (
                not new_line
                and "\n" in text[start:body]
                and (item := lexicon.LABEL.match(text, body))
            ):
                start, label, new_line = body, item, "\n"
                body = lexicon.skip(lexicon.LEAD_GAP, text, item.end())
            return Lead(start, body, int(label[1] or label[2]), bool(new_line), False)
        if (new_line or not start) and (label := lexicon.ROMAN_LABEL.match(text, start)):
            number = 10 * len(label[1]) + lexicon.ROMAN_UNITS.index(label[2])
            body = lexicon.skip(lexicon.LEAD_GAP, text, label.end())
            return Lead(start, body, number, bool(new_line), False)
        if label := lexicon.CUT_LABEL.match(text, start):
            return Lead(start, start, int(label[1]) if label[1] else None, bool(new_line), True)
    return Lead(start, start, None, bool(new_line), False)


def _opens_next(element: Element, gap: str) -> bool:
    """Whether only a space can still come before this slot's value."""
    marks, written = element.before.rstrip(" "), gap.rstrip(" ")
    return written.endswith(marks[-2:]) or (bool(written) and gap[-1] == " " == element.before[-1])


def match_step(
    pattern: Pattern, text: str, at: int, expected: Mapping[str, Any], checked: int = 1_000
) -> Match:
    """Read from `at`, holding the first `checked` elements against the `expected` values."""
    match = Match(pattern, State.FAILED, [], 0, 0, at)
    # Before a name, "Th" must already count as wrong, so no "Then" is allowed for there.
    if not pattern.starts_fixed or pattern.elements[0].regex.match(text, at):
        return _match(match, text, expected, checked)
    if link := _LINK.match(text, at):
        match.end = link.end()
    match = _match(match, text, expected, checked)
    rest = text[at : at + 20].lower()
    if (match.state == State.FAILED or match.first_wrong) and any(
        f"{words} ".startswith(rest) for words in _LINKS
    ):
        return Match(pattern, State.OPEN, [], 0, 0, at)
    return match


def _match(match: Match, text: str, expected: Mapping[str, Any], checked: int) -> Match:
    elements, size = match.pattern.elements, len(text)
    for index in range(match.reached, len(elements)):
        element = elements[index]
        key, at = element.key, match.end
        if index:
            at = lexicon.skip(element.gap, text, at)
        match.reach = at
        if at == size:
            if isinstance(key, Slot) and (not index or _opens_next(element, text[match.end :])):
                match.slot = key.name
            match.state = State.OPEN
            return match
        if isinstance(key, str):
            word = element.regex.match(text, at)
            if word is None and (article := _ARTICLE.match(text, at)) and key.isalpha():
                word = element.regex.match(text, article.end())
                if word is None and key.startswith(text[article.end() :][:40].lower()):
                    match.state = State.OPEN
                    return match
            if word:
                match.end, match.reached = word.end(), index + 1
                match.anchors += not element.optional
                continue
            if size - at < 40 and any(w.startswith(text[at:].lower()) for w in _forms_of(key)):
                match.state = State.OPEN
                return match
            if element.optional and not lexicon.CUT_MARKUP.match(text, at):
                match.reached = index + 1
                continue
            return _stop(match, text, at)
        if text.find("\n", match.end, at) >= 0 and lexicon.NEXT_ITEM.match(text, at):
            return match
        wanted = expected.get(key.name) if index < checked else None
        values = (read_list if element.parts else read_values)(element, key, text, at, wanted)
        if size - at < 30 and text[at - 1] == "\\" and lexicon.CUT_MARKUP.match(text, at):
            values = []
        if len(values) > 1:
            return _best_split(match, key, values, text, expected, checked)
        if not values:
            return _stop(match, text, at)
        if not _take(match, key, values[0], text):
            return match
    match.state = State.COMPLETE
    return match


def _forms_of(word: str) -> tuple[str, ...]:
    return (word, "is", "are", "equals") if word in ("is", "=") else (word,)


def _stop(match: Match, text: str, at: int) -> Match:
    if lexicon.CUT_MARKUP.match(text, at):
        match.state = State.OPEN
    elif match.reached > match.pattern.last_slot:
        match.state = State.COMPLETE
    return match


def _take(match: Match, slot: Slot, value: Value, text: str) -> bool:
    """Add a value to the match, and say whether the reading can go on."""
    index = match.reached
    match.anchors += bool(slot.kind.choices) or (value.expected is not None and not value.wrong)
    match.filled.append(Filled(index, slot, value, match.anchors))
    match.end = value.end
    if value.open:
        match.state, match.slot = State.OPEN, slot.name
        return False
    if slot.separator and value.wrong:  # the list's own items show that it is one
        match.state = State.COMPLETE
        return False
    if index == match.pattern.last_slot and slot.kind.name == "integer":
        following = match.pattern.elements[index + 1 : index + 2]
        if lexicon.GOES_ON.match(text, value.end) and all(str(e.key).isalpha() for e in following):
            return False
    match.reached += 1
    return True


def _best_split(
    match: Match,
    slot: Slot,
    values: list[Value],
    text: str,
    expected: Mapping[str, Any],
    checked: int,
) -> Match:
    """Try each length of a slot of several words, and keep the one that explains the most."""
    if match.reached == len(match.pattern.elements) - 1:  # nothing else claims further words
        values = [max(values, key=lambda value: value.end)]
    attempts = []
    for value in values:
        attempt = Match(
            match.pattern, match.state, [*match.filled], match.reached, match.anchors, match.end
        )
        if _take(attempt, slot, value, text):
            attempt = _match(attempt, text, expected, checked)
        is_right = value.expected is not None and not value.wrong
        if is_right and (attempt.is_full or attempt.state == State.OPEN):
            return attempt
        attempts.append(attempt)
    best = max(attempts, key=Match.rank)
    best.reach = max(max(attempt.reach, attempt.end) for attempt in attempts)
    return best
