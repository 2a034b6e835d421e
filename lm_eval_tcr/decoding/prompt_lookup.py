"""Prompt lookup: a next token may be copied from an n-gram, the question or a recent number."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from lm_eval_tcr.decoding.next_number import NextNumber
from lm_eval_tcr.decoding.vocabulary import Vocabulary

ORDERS = (12, 6, 3, 2, 1)
NUMBERS_KEPT = 4
# The question is picked up again where this many tokens repeat it.
_ANCHOR = 3
# A word of the question, such as "Then", may be left out.
_SKIPS = (0, 1)

Source = tuple[str, int]


def is_digits(piece: str) -> bool:
    return piece.strip().isdigit()


class Suffix(NamedTuple):
    """The end of a text. It is small and immutable, so a draft extends it at no risk."""

    recent: tuple[int, ...] = ()
    # How far the question has been copied.
    cursor: int = 0
    # The last runs of digits, latest first, and the run that is still open.
    numbers: tuple[tuple[int, ...], ...] = ()
    digits: tuple[int, ...] = ()
    next_number: NextNumber = NextNumber()


class LookupIndex:
    """One text. `question` is the number of the prompt's last tokens that steps may copy."""

    def __init__(self, prompt: tuple[int, ...], question: int, vocabulary: Vocabulary) -> None:
        self.tokens, self._vocabulary = list(prompt), vocabulary
        # How many of the latest tokens no source has guessed.
        self.misses = 0
        self._followers: dict[tuple[int, ...], int] = {}
        # The n-grams that more than one token has followed.
        self._varied: set[tuple[int, ...]] = set()
        for order in ORDERS:
            grams = zip(*(prompt[start:] for start in range(order)), strict=False)
            for gram, token in zip(grams, prompt[order:], strict=False):
                self._note(gram, token)
        self._question: tuple[int, ...] = ()
        self._anchors: dict[tuple[int, ...], list[int]] = {}
        self.suffix = reduce(self.after, prompt, Suffix())
        self._question = prompt[max(0, len(prompt) - question) :]
        for end in range(_ANCHOR, len(self._question)):
            self._anchors.setdefault(self._question[end - _ANCHOR : end], []).append(end)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.suffix = self.after(self.suffix, token)

    def index(self, suffix: Suffix, token: int) -> None:
        """Notes that `token` has followed `suffix`."""
        for order in ORDERS:
            self._note(suffix.recent[-order:], token)

    def _note(self, gram: tuple[int, ...], token: int) -> None:
        if self._followers.get(gram, token) != token:
            self._varied.add(gram)
        self._followers[gram] = token

    def after(self, suffix: Suffix, token: int) -> Suffix:
        recent, cursor, numbers, digits, next_number = suffix
        recent = (*recent[1 - ORDERS[0] :], token)
        if token in (ahead := self._question[cursor : cursor + len(_SKIPS)]):
            cursor += ahead.index(token) + 1
        elif ends := self._anchors.get(recent[-_ANCHOR:]):
            cursor = ends[bisect_left(ends, cursor) % len(ends)]
        piece = self._vocabulary.text(token)
        if is_digits(piece):
            digits = (*digits[-ORDERS[0] :], token)
        elif digits:
            numbers, digits = (digits, *numbers)[:NUMBERS_KEPT], ()
        return Suffix(recent, cursor, numbers, digits, next_number.after(piece))

    def guesses(self, suffix: Suffix) -> Iterator[tuple[Source, int]]:
        expected, kind, _, _ = suffix.next_number
        if expected and (token := self._vocabulary.first_token(expected)) is not None:
            yield (kind, 0), token
        for order in ORDERS:
            if (token := self._followers.get(gram := suffix.recent[-order:])) is not None:
                yield ("varied n-gram" if gram in self._varied else "n-gram", order), token
                break
        for skip, token in zip(_SKIPS, self._question[suffix.cursor :], strict=False):
            yield ("question", skip), token
        done = len(suffix.digits)
        for age, number in enumerate(suffix.numbers):
            if len(number) > done and number[:done] == suffix.digits:
                yield ("number", age), number[done]
