"""Where a reasoning model's thinking begins and ends, in every family's markup."""

import re
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from lm_eval_tcr.alignment.answers_text import own_end

_PAIRS = {
    "<think>": "</think>",  # DeepSeek-R1, Qwen3, Granite 3.3 and most others
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE Deep
    "[THINK]": "[/THINK]",  # Magistral
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|channel>": "<channel|>",  # Gemma 4
    "<unused94>": "<unused95>",  # MedGemma
}
# The harmony format of gpt-oss names a channel in plain words between these tokens.
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_TOKENS = frozenset(token.lower() for token in (*_PAIRS, *_PAIRS.values(), *_HARMONY))

_OPENS = "|".join([*map(re.escape, _PAIRS), r"<\|channel\|>(?:analysis|commentary)"])
_CLOSES = "|".join(
    [
        *map(re.escape, _PAIRS.values()),
        r"<\|channel\|>final ?(?:<\|constrain\|>\w{0,12})?<\|message\|>",
        # Some families wrap the reply too.
        r"<\|START_RESPONSE\|>|<\|begin_of_solution\|>|<response>",
    ]
)
# Harmony with its special tokens dropped runs words together as no prose does.
_BARE_OPENS, _BARE_CLOSES = r"(?-i:\Aanalysis[^\sa-z:,.])", r"(?-i:assistantfinal)"
_MARKER = re.compile(
    rf"(?=[<\[\u25c1a])(?:(?P<opens>{_OPENS}|{_BARE_OPENS})|{_CLOSES}|{_BARE_CLOSES})", re.I
)
# Some templates write the first words of the thinking too, on the line after the marker.
_OPEN_AT_END = re.compile(
    rf"((?:{_OPENS})(?:thought|<\|message\|>)?)(?:\n[\w ,.'!]{{1,40}})?\Z", re.I
)
_LONGEST_MARKER = 54


def is_marker(token_text: str) -> bool:
    """Whether a special token is thinking markup, which must stay in a response's text.

    Harmony's `<|end|>` is also Phi-3's end of turn, so drop a response's last EOS token first.
    """
    return token_text.strip().lower() in _TOKENS


def left_open(prompt: str) -> str:
    """The opening marker that ends a prompt, without the space after it; else ""."""
    found = _OPEN_AT_END.search(prompt.rstrip()[-2 * _LONGEST_MARKER :])
    return found[1] if found else ""


def with_opening(prompt: str, response: str) -> str:
    """The response, behind the prompt's opening marker if it never closes that thinking."""
    opening = left_open(prompt)
    if response.startswith(opening) or any(not m["opens"] for m in _MARKER.finditer(response)):
        return response
    return opening + response


def ends_in_thinking(response: str) -> bool:
    return visible_start(response) is None


def visible_start(response: str) -> int | None:
    """Where the text after the thinking block starts: 0 if there is none, None if it never ends.

    Chat templates often put the opening marker in the prompt, so a closing one alone is enough.
    """
    markers = list(_MARKER.finditer(response))
    if not markers:
        return 0
    # Thinking about an invented next problem must not hide the answer to this one.
    if markers[0]["opens"] and own_end(response, 0, after_work=True) < markers[0].start():
        return 0
    closed = next((marker.end() for marker in markers if not marker["opens"]), None)
    if closed is None:
        return None
    limit = own_end(response, closed)
    last = next(marker for marker in reversed(markers) if marker.end() <= limit)
    return None if last["opens"] else last.end()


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

    Chat templates often put the opening marker in the prompt, so a first closing one always starts
    the reading afresh. Once a step has been read, further thinking ends the reading instead.
    """

    blank: R
    reading: R
    start: int = 0  # of the reading, in the whole response
    length: int = 0
    tail: str = ""
    thinking: bool = False
    marked: bool = False
    end: int | None = None  # of the reading, where further thinking began

    def feed(self, text: str) -> "Visible[R]":
        state, joined, at = self, self.tail + text, len(self.tail)
        # A tail's first character is not the response's, once the tail has been cut.
        for marker in _MARKER.finditer(joined, self.length > at):
            if marker.end() <= at or state.end is not None:
                continue
            state = state._read(joined[at : marker.end()])
            at = marker.end()
            opens = marker["opens"] is not None
            if not state.reading.begun or not (opens or state.marked):
                state = replace(state, reading=self.blank, start=state.length, thinking=opens)
            elif opens:
                state = replace(state, end=state.length)
            state = replace(state, marked=True)
        return state._read(joined[at:], joined[-_LONGEST_MARKER:])

    def _read(self, text: str, tail: str = "") -> "Visible[R]":
        hidden = self.thinking or self.end is not None
        reading = self.reading if hidden or not text else self.reading.feed(text)
        length = self.length + len(text)
        return Visible(
            self.blank, reading, self.start, length, tail, self.thinking, self.marked, self.end
        )
