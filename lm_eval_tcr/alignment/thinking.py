"""Following a reasoning model's thinking block as the text grows."""

import re
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

_TAG = re.compile(
    r"(<think(?:ing)?>|\[THINK\]|<\|begin_of_thought\|>)"
    r"|</think(?:ing)?>|\[/THINK\]|<\|end_of_thought\|>",
    re.IGNORECASE,
)
_LONGEST_TAG = 20

Self = TypeVar("Self")


class Reading(Protocol):
    @property
    def begun(self) -> bool:
        """Whether a step has been read."""

    def feed(self: Self, text: str) -> Self: ...


R = TypeVar("R", bound=Reading)


@dataclass(frozen=True)
class Visible(Generic[R]):
    """Feeds a reading only what follows the thinking block.

    Chat templates often put the opening tag in the prompt, so a first closing tag always starts
    the reading afresh. Any other tag counts only until a step has been read.
    """

    blank: R
    reading: R
    start: int = 0  # of the reading, in the whole response
    length: int = 0
    tail: str = ""
    thinking: bool = False
    tagged: bool = False

    def feed(self, text: str) -> "Visible[R]":
        state, joined, at = self, self.tail + text, len(self.tail)
        for tag in _TAG.finditer(joined):
            if tag.end() <= at:
                continue
            state = state._read(joined[at : tag.end()])
            at = tag.end()
            opens = tag[1] is not None
            if not state.reading.begun or not (opens or state.tagged):
                state = replace(state, reading=self.blank, start=state.length, thinking=opens)
            state = replace(state, tagged=True)
        return state._read(joined[at:], joined[-_LONGEST_TAG:])

    def _read(self, text: str, tail: str = "") -> "Visible[R]":
        reading = self.reading if self.thinking or not text else self.reading.feed(text)
        length = self.length + len(text)
        return Visible(self.blank, reading, self.start, length, tail, self.thinking, self.tagged)
