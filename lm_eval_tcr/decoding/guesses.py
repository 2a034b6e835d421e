"""Where a next token may be copied from: the text's n-grams, its question, its last numbers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

ORDERS = (12, 6, 3, 2, 1)
NUMBERS_KEPT = 4
# The question is picked up again where this many tokens repeat it.
_ANCHOR = 3
# A word of the question, such as "Then", may be left out.
_SKIPS = (0, 1)

Source = tuple[str, int]


class Trail(NamedTuple):
    """The end of a text. It is small and immutable, so a draft extends it at no risk."""

    recent: tuple[int, ...] = ()
    # How far the question has been copied.
    cursor: int = 0
    # The last runs of digits, latest first, and the run that is still open.
    numbers: tuple[tuple[int, ...], ...] = ()
    digits: tuple[int, ...] = ()


class History:
    """One text. `question` is the number of the prompt's last tokens that steps may copy."""

    def __init__(
        self, prompt: tuple[int, ...], question: int, is_digit: Callable[[int], bool]
    ) -> None:
        self.tokens: list[int] = []
        self.trail, self._is_digit = Trail(), is_digit
        self._followers: dict[tuple[int, ...], int] = {}
        self._question: tuple[int, ...] = ()
        self._anchors: dict[tuple[int, ...], list[int]] = {}
        for token in prompt:
            self.add(token)
        self._question = prompt[max(0, len(prompt) - question) :]
        for end in range(_ANCHOR, len(self._question)):
            self._anchors.setdefault(self._question[end - _ANCHOR : end], []).append(end)

    def add(self, token: int) -> None:
        for order in ORDERS:
            self._followers[self.trail.recent[-order:]] = token
        self.tokens.append(token)
        self.trail = self.after(self.trail, token)

    def after(self, trail: Trail, token: int) -> Trail:
        recent, cursor, numbers, digits = trail
        recent = (*recent[1 - ORDERS[0] :], token)
        if token in (ahead := self._question[cursor : cursor + len(_SKIPS)]):
            cursor += ahead.index(token) + 1
        elif ends := self._anchors.get(recent[-_ANCHOR:]):
            cursor = ends[bisect_left(ends, cursor) % len(ends)]
        if self._is_digit(token):
            return Trail(recent, cursor, numbers, (*digits[-ORDERS[0] :], token))
        return Trail(recent, cursor, (digits, *numbers)[:NUMBERS_KEPT] if digits else numbers)

    def guesses(self, trail: Trail) -> Iterator[tuple[Source, int]]:
        for order in ORDERS:
            if (token := self._followers.get(trail.recent[-order:])) is not None:
                yield ("own", order), token
                break
        for skip, token in zip(_SKIPS, self._question[trail.cursor :], strict=False):
            yield ("question", skip), token
        done = len(trail.digits)
        for age, number in enumerate(trail.numbers):
            if len(number) > done and number[:done] == trail.digits:
                yield ("number", age), number[done]
