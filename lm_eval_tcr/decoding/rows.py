"""One response while it is being written."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lm_eval_tcr.alignment.restarts import LABEL, LONGEST_LABEL, restart
from lm_eval_tcr.alignment.thinking import left_open
from lm_eval_tcr.decoding.guided import Place, TokenGuide
from lm_eval_tcr.decoding.records import Request, Response, Trigger
from lm_eval_tcr.decoding.vocabulary import LONGEST_CHARACTER, Vocabulary
from lm_eval_tcr.problems import parse_task


@dataclass
class Mark:
    """The response after some number of tokens. A roll-back drops the later marks."""

    piece: str = ""
    length: int = 0
    # Tokens that end in the middle of a character.
    unfinished: tuple[int, ...] = ()
    # Enough of the latest text, special tokens included, to find a stop string in.
    tail: str = ""
    thinking: bool = False
    place: Place | None = None
    stop_reason: str | None = None
    readings: dict[Hashable, Any] = field(default_factory=dict)


class Row:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        eos_token_ids: tuple[int, ...],
        token_guide: TokenGuide | None = None,
    ) -> None:
        self.request = request
        self.vocabulary = vocabulary
        self.token_guide = token_guide
        self.eos_token_ids = eos_token_ids
        self.tokens: list[int] = []
        self.triggers: list[Trigger] = []
        self.state: dict[Any, Any] = {}
        place = token_guide.start(request) if token_guide else None
        self.marks = [Mark(thinking=request.think_end is not None, place=place)]
        self._tail_length = max(LONGEST_LABEL, *map(len, (*request.stop, request.think_end or "")))
        self._write_fixed_text()

    @property
    def finished(self) -> bool:
        return self.marks[-1].stop_reason is not None

    @property
    def all_tokens(self) -> list[int]:
        return [*self.request.tokens, *self.tokens]

    def push(self, token: int) -> None:
        """Adds a token that was chosen, and then whatever the template writes after it."""
        self._append(token)
        self._write_fixed_text()

    def rewind(self, position: int) -> None:
        del self.tokens[position:], self.marks[position + 1 :]
        while self.triggers and self.triggers[-1].position >= position:
            self.triggers.pop()

    def text_if_pushed(self, position: int, token: int) -> str:
        mark = self._next_mark(self.marks[position], token)
        if self.token_guide is None or mark.place is None:
            return mark.piece
        written = self.token_guide.fixed_tokens(mark.place)
        return mark.piece + self.vocabulary.text(*mark.unfinished, *written)

    def reading(self, position: int, key: Hashable, start: Callable[[], Any]) -> Any:
        """An immutable reader that was fed the first `position` tokens; each is read once."""
        known = position
        while known > 0 and key not in self.marks[known].readings:
            known -= 1
        if key not in self.marks[known].readings:
            # Some chat templates open the thinking block in the prompt.
            opening = "" if self.token_guide else left_open(self.request.prompt)
            self.marks[0].readings[key] = start().feed(opening) if opening else start()
        reader = self.marks[known].readings[key]
        for last, mark in pairwise(self.marks[known : position + 1]):
            done_thinking = last.thinking and not mark.thinking
            reader = mark.readings[key] = start() if done_thinking else reader.feed(mark.piece)
        return reader

    def response(self) -> Response:
        text = self.vocabulary.response_text(self.tokens)
        return Response(text, self.tokens, self.marks[-1].stop_reason or "", self.triggers)

    def _append(self, token: int) -> None:
        mark = self._next_mark(self.marks[-1], token)
        self.tokens.append(token)
        self.marks.append(mark)
        if mark.stop_reason is None and self._has_restarted():
            mark.stop_reason = "stop"
        if mark.stop_reason is None and len(self.tokens) >= self.request.max_new_tokens:
            mark.stop_reason = "length"

    def _has_restarted(self) -> bool:
        """Whether the newest token completes a label under which an answered problem restarts."""
        last, mark = self.marks[-2:]
        if self.request.task is None or mark.thinking or not mark.piece:
            return False
        labels = LABEL.finditer(last.tail + mark.piece)
        if not any(label.end() > len(last.tail) for label in labels):
            return False
        text = "".join(new.piece for old, new in pairwise(self.marks) if not old.thinking)
        opening = "" if self.request.think_end else left_open(self.request.prompt)
        return restart(parse_task(self.request.task)[0].grammar, opening + text) is not None

    def _write_fixed_text(self) -> None:
        place = self.marks[-1].place
        if self.token_guide and place is not None:
            for token in self.token_guide.fixed_tokens(place):
                if not self.finished:
                    self._append(token)

    def _next_mark(self, last: Mark, token: int) -> Mark:
        tokens = (*last.unfinished, token)
        raw = self.vocabulary.text(*tokens)
        if raw.endswith("\ufffd") and len(tokens) < LONGEST_CHARACTER:
            raw = ""
        else:
            tokens = ()
        piece = raw
        if token in self.vocabulary.special:
            piece = self.vocabulary.text(*last.unfinished)
        elif last.length == 0 and raw.startswith(" "):
            # Offsets must hold in the final text, from which a first space may be dropped.
            piece = self.vocabulary.response_text([*last.unfinished, token])
        mark = Mark(piece, last.length + len(piece), tokens, thinking=last.thinking)
        recent = last.tail + raw
        if mark.thinking and self.request.think_end and self.request.think_end in recent:
            mark.thinking, recent = False, recent.split(self.request.think_end)[-1]
        mark.tail = recent[len(recent) - min(len(recent), self._tail_length) :]
        if token in self.eos_token_ids:
            mark.stop_reason = "eos"
        elif not mark.thinking and any(stop in recent for stop in self.request.stop):
            mark.stop_reason = "stop"
        elif self.token_guide and last.place is not None:
            mark.place = self.token_guide.advance(last.place, token)
            if not mark.place.guide.next_chars:
                mark.stop_reason = "template"
        return mark
