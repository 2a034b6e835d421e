"""Whether a value that differs from the solver's is an error, or a right step put another way."""

import re
from collections.abc import Iterator
from itertools import pairwise

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.matching import Filled, Match, State

_MORE_LETTERS = re.compile(r"' ?(?:[+,=]|and)? ?'")
_PRONOUN = re.compile(r"s?he|they|it|we|you|some(?:one|body)", re.IGNORECASE)
_JOINER = r"(?:\W|\b(?:and|then)\b){1,10}"


def _says_the_same(match: Match, wrong: Filled, text: str) -> bool:
    """Whether a value that differs from the solver's may be a right step, put another way."""
    kind, value = wrong.slot.kind.name, wrong.value
    found, expected = text[value.start : value.end].lower(), str(value.expected).lower()
    if _commutes(match, wrong, text) or _adds_the_negative(match, wrong, text):
        return True
    if kind in ("name", "words"):
        joined = _JOINER.join(map(re.escape, expected.split()))
        rest = text[value.start : value.start + lexicon.LONG_SENTENCE]
        if match.pattern.elements[wrong.element].bracketed:  # a further item is wrong
            return bool(re.match(rf"{joined}\W{{0,2}}[\]}}]", rest, re.I))
        return (
            f" {expected} " in f" {found} "  # "Then Daniel", "red apples"
            or (kind == "name" and _PRONOUN.fullmatch(found) is not None)
            or (" " in expected and bool(re.match(rf"{joined}\b", rest, re.I)))
        )
    if kind in ("word", "symbols"):  # a variable's value in place of its name
        return found.lstrip("-").isdigit() and expected.isidentifier()
    if kind == "choice":  # other last words may turn it round: "heads down"
        last = wrong.element == match.pattern.last_slot and match.state == State.COMPLETE
        return last and not match.is_full and not lexicon.SENTENCE_CLOSE.match(text, value.end)
    return kind == "integer" and _is_scaled(match, wrong, text)


def _written(filled: Filled, text: str) -> str:
    found = text[filled.value.start : filled.value.end]
    return lexicon.number_of(found) if filled.slot.kind.name == "integer" else found


def exchanged_with(match: Match, wrong: Filled, text: str) -> Iterator[Filled]:
    """The later values that have changed places with a wrong one."""
    for other in match.filled:
        written = [_written(other, text), _written(wrong, text)]
        meant = [str(wrong.value.expected), str(other.value.expected)]
        if other.element > wrong.element and written == meant:
            yield other


def _commutes(match: Match, wrong: Filled, text: str) -> bool:
    """Whether the two terms of a sum, a product or an "and" have only changed places."""
    return any(
        text[wrong.value.end : other.value.start].strip(" ") in ("+", "*", "x", "\\times", "and")
        for other in exchanged_with(match, wrong, text)
    )


def _adds_the_negative(match: Match, wrong: Filled, text: str) -> bool:
    """Whether an operation and the sign of its number are both turned round: "65 + (-25)"."""
    return len(wrong.slot.kind.choices) == 2 and any(
        other.element == wrong.element + 1 and _written(other, text) == f"-{other.value.expected}"
        for other in match.filled
    )


def _is_scaled(match: Match, wrong: Filled, text: str) -> bool:
    """Whether a factor and its product have the same zeros added: "7 * 80 = 560" for 7 * 8."""
    zeros = _written(wrong, text).removeprefix(str(wrong.value.expected))
    return set(zeros) == {"0"} and any(
        factor.value.expected == wrong.value.expected
        and _written(factor, text) == _written(wrong, text)
        and "*" in match.pattern.elements[factor.element].before
        and _written(product, text) == f"{product.value.expected}{zeros}"
        for factor, product in pairwise(match.filled)
    )


def is_confirmed(match: Match, wrong: Filled, text: str) -> bool:
    """Whether the text around a wrong value shows that it really stands in that slot."""
    element, value = match.pattern.elements[wrong.element], wrong.value
    if _says_the_same(match, wrong, text):
        return False
    if match.anchors > wrong.anchors:
        return True
    closed = lexicon.SENTENCE_CLOSE.match(text, value.end) is not None
    if wrong.slot.kind.name == "word" and not closed:
        return text[value.end : value.end + 1] == "'" and not _MORE_LETTERS.match(text, value.end)
    if match.state != State.FAILED:
        return wrong.anchors > 0
    return closed and wrong.anchors > 1 and (element.ends_sentence or bool(element.spellings))
