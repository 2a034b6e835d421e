"""Prompt lookup: a next token may be copied from an n-gram, the question or a recent number."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

ORDERS = (12, 6, 3, 2, 1)
NUMBERS_KEPT = 4
# The question is picked up again where this many tokens repeat it.
_ANCHOR = 3
# A word of the question, such as "Then", may be left out.
_SKIPS = (0, 1)

Source = tuple[str, int]


class Suffix(NamedTuple):
    """The end of a text. It is small and immutable, so a draft extends it at no risk."""

    recent: tuple[int, ...] = ()
    # How far the question has been copied.
    cursor: int = 0
    # The last runs of digits, latest first, and the run that is still open.
    numbers: tuple[tuple[int, ...], ...] = ()
    digits: tuple[int, ...] = ()


class LookupIndex:
    """One text. `question` is the number of the prompt's last tokens that steps may copy."""

    def __init__(
        self, prompt: tuple[int, ...], question: int, is_digit: Callable[[int], bool]
    ) -> None:
        self.tokens, self._is_digit = list(prompt), is_digit
        # How many of the latest tokens no source has guessed.
        self.misses = 0
        self._followers: dict[tuple[int, ...], int] = {}
        for order in ORDERS:
            grams = zip(*(prompt[start:] for start in range(order)), strict=False)
            self._followers.update(zip(grams, prompt[order:], strict=False))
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
            self._followers[suffix.recent[-order:]] = token

    def after(self, suffix: Suffix, token: int) -> Suffix:
        recent, cursor, numbers, digits = suffix
        recent = (*recent[1 - ORDERS[0] :], token)
        if token in (ahead := self._question[cursor : cursor + len(_SKIPS)]):
            cursor += ahead.index(token) + 1
        elif ends := self._anchors.get(recent[-_ANCHOR:]):
            cursor = ends[bisect_left(ends, cursor) % len(ends)]
        if self._is_digit(token):
            return Suffix(recent, cursor, numbers, (*digits[-ORDERS[0] :], token))
        return Suffix(recent, cursor, (digits, *numbers)[:NUMBERS_KEPT] if digits else numbers)

    def guesses(self, suffix: Suffix) -> Iterator[tuple[Source, int]]:
        for order in ORDERS:
            if (token := self._followers.get(suffix.recent[-order:])) is not None:
                yield ("n-gram", order), token
                break
        for skip, token in zip(_SKIPS, self._question[suffix.cursor :], strict=False):
            yield ("question", skip), token
        done = len(suffix.digits)
        for age, number in enumerate(suffix.numbers):
            if len(number) > done and number[:done] == suffix.digits:
                yield ("number", age), number[done]
