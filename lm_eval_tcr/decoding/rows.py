"""One response while it is being written."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lm_eval_tcr.alignment.restarts import LABEL, LINES_TO_TELL, LONGEST_LABEL, restart
from lm_eval_tcr.alignment.thinking import left_open
from lm_eval_tcr.decoding.guided import Place, TokenGuide
from lm_eval_tcr.decoding.labels import ResponseLabeller, label_prompt
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.vocabulary import LONGEST_CHARACTER, Vocabulary
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.storage.traces import FocusUse, Response, Trigger


@dataclass
class RowState:
    """The response after some number of tokens. A roll-back drops the later states."""

    piece: str = ""
    length: int = 0
    # Tokens that end in the middle of a character.
    unfinished: tuple[int, ...] = ()
    # Enough of the latest text, special tokens included, to find a stop string in.
    tail: str = ""
    thinking: bool = False
    # After a label such as `Solution:`, how many more line breaks may show a restart.
    lines_to_watch: int = 0
    place: Place | None = None
    labeller: ResponseLabeller | None = None
    stop_reason: str | None = None
    # What readers and selectors have worked out up to here, by their own keys.
    memo: dict[Hashable, Any] = field(default_factory=dict)


class Row:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        eos_token_ids: tuple[int, ...],
        token_guide: TokenGuide | None = None,
        labelled: bool = False,
    ) -> None:
        self.request = request
        self.vocabulary = vocabulary
        self.token_guide = token_guide
        self.eos_token_ids = eos_token_ids
        self.tokens: list[int] = []
        self.triggers: list[Trigger] = []
        self.part_state: dict[Any, Any] = {}
        place = token_guide.start(request) if token_guide else None
        self.states = [RowState(thinking=request.think_end is not None, place=place)]
        # Under focus, one for each of `all_tokens`.
        self._labels: list[int] = []
        if labelled:
            self._labels, self.states[0].labeller = label_prompt(request, vocabulary)
        self._tail_length = max(LONGEST_LABEL, *map(len, (*request.stop, request.think_end or "")))
        self._write_fixed_text()

    @property
    def finished(self) -> bool:
        return self.states[-1].stop_reason is not None

    @property
    def all_tokens(self) -> list[int]:
        return [*self.request.tokens, *self.tokens]

    @property
    def is_focused(self) -> bool:
        """Whether focus acts from the start. It may stand aside later."""
        return (labeller := self.states[0].labeller) is not None and labeller.aside is None

    def labels_with(self, draft: list[int], start: int) -> list[int]:
        """One for each of `all_tokens` from `start` on, and for each of the draft."""
        labels, state = self._labels[start:], self.states[-1]
        for token in draft:
            state = self._next_state(state, token)
            assert state.labeller is not None
            labels.append(state.labeller.label)
        return labels

    def push(self, token: int) -> None:
        """Adds a token that was chosen, and then whatever the template writes after it."""
        self._append(token)
        self._write_fixed_text()

    def rewind(self, position: int) -> None:
        del self.tokens[position:], self.states[position + 1 :]
        del self._labels[len(self.request.tokens) + position :]
        while self.triggers and self.triggers[-1].position >= position:
            self.triggers.pop()

    def text_if_pushed(self, position: int, token: int) -> str:
        state = self._next_state(self.states[position], token)
        if self.token_guide is None or state.place is None:
            return state.piece
        written = self.token_guide.fixed_tokens(state.place)
        return state.piece + self.vocabulary.text(*state.unfinished, *written)

    def reading(self, position: int, key: Hashable, start: Callable[[], Any]) -> Any:
        """An immutable reader that was fed the first `position` tokens; each is read once."""
        known = position
        while known > 0 and key not in self.states[known].memo:
            known -= 1
        if key not in self.states[known].memo:
            # Some chat templates open the thinking block in the prompt.
            opening = "" if self.token_guide else left_open(self.request.prompt)
            self.states[0].memo[key] = start().feed(opening) if opening else start()
        reader = self.states[known].memo[key]
        for last, state in pairwise(self.states[known : position + 1]):
            done_thinking = last.thinking and not state.thinking
            reader = state.memo[key] = start() if done_thinking else reader.feed(state.piece)
        return reader

    def response(self) -> Response:
        text = self.vocabulary.response_text(self.tokens)
        stop_reason = self.states[-1].stop_reason or ""
        return Response(text, self.tokens, stop_reason, self.triggers, self._focus_use())

    def _focus_use(self) -> FocusUse | None:
        labellers = [state.labeller for state in self.states if state.labeller]
        if not labellers:
            return None
        focused = sum(labeller.progress is not None for labeller in labellers[:-1])
        return FocusUse(focused, labellers[-1].aside_at_the_end)

    def _append(self, token: int) -> None:
        state = self._next_state(self.states[-1], token)
        self.tokens.append(token)
        self.states.append(state)
        if state.labeller:
            self._labels.append(state.labeller.label)
        if state.stop_reason is None and self._has_restarted():
            state.stop_reason = "stop"
        if state.stop_reason is None and len(self.tokens) >= self.request.max_new_tokens:
            state.stop_reason = "length"

    def _has_restarted(self) -> bool:
        """Whether the problem is answered, and the newest token shows that the model starts over.

        A model that thinks first is never stopped, since what looks like an answer may be a draft.
        """
        last, state = self.states[-2:]
        request = self.request
        if request.task is None or request.think_end:
            return False
        state.lines_to_watch = max(0, last.lines_to_watch - ("\n" in state.piece))
        if any(label.end() > len(last.tail) for label in LABEL.finditer(last.tail + state.piece)):
            state.lines_to_watch = LINES_TO_TELL
        if not last.lines_to_watch or "\n" not in state.piece or left_open(request.prompt):
            return False
        text = "".join(earlier.piece for earlier in self.states)
        return restart(parse_task(request.task)[0].grammar, text) is not None

    def _write_fixed_text(self) -> None:
        place = self.states[-1].place
        if self.token_guide and place is not None:
            for token in self.token_guide.fixed_tokens(place):
                if not self.finished:
                    self._append(token)

    def _next_state(self, last: RowState, token: int) -> RowState:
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
        state = RowState(piece, last.length + len(piece), tokens, thinking=last.thinking)
        state.labeller = last.labeller and last.labeller.feed(piece)
        recent = last.tail + raw
        if state.thinking and self.request.think_end and self.request.think_end in recent:
            state.thinking, recent = False, recent.split(self.request.think_end)[-1]
        state.tail = recent[len(recent) - min(len(recent), self._tail_length) :]
        if token in self.eos_token_ids:
            state.stop_reason = "eos"
        elif not state.thinking and any(stop in recent for stop in self.request.stop):
            state.stop_reason = "stop"
        elif self.token_guide and last.place is not None:
            state.place = self.token_guide.advance(last.place, token)
            if not state.place.guide.next_chars:
                state.stop_reason = "template"
        return state


def label_text(request: Request, vocabulary: Vocabulary, response: list[int]) -> list[int]:
    """For the prompt and a response that is given, such as a gold solution, as decoding would."""
    return Row(request, vocabulary, (), labelled=True).labels_with(response, 0)
