"""What detectors and correctors see, and the two protocols that they follow.

The built-in ones use nothing else, so a user's own can do all that they do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from lm_eval_tcr.alignment import Follower
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.scores import Scores
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.storage.traces import Trigger

_Reader = TypeVar("_Reader")


@dataclass(frozen=True)
class StepBatch:
    """What the steps of one forward pass have in common."""

    scores: Scores
    hidden: torch.Tensor
    processed_entropy: bool
    select_heads: Callable[["StepSource"], tuple[Head, ...]]
    # What a selector has computed for all the steps at once.
    shared: dict[object, Any] = field(default_factory=dict)


class StepSource(NamedTuple):
    """Where a step's values lie: after `position` tokens of `row`, and at `offset` in `batch`."""

    row: Row
    position: int
    batch: StepBatch
    offset: int


class DecodingStep:
    """One token that is about to be written. Valid only during the call that it is passed to."""

    def __init__(self, source: StepSource) -> None:
        self._source = source
        self._row, _, self._batch, self._offset = source
        self.position = source.position
        """How many tokens the response has so far."""

    @property
    def logits(self) -> torch.Tensor:
        """The intact model's raw logits. Read them; don't edit them."""
        return self._batch.scores.logits[self._offset]

    @property
    def hidden(self) -> torch.Tensor:
        """The last hidden state, after the final norm."""
        return self._batch.hidden[self._offset]

    @property
    def entropy(self) -> float:
        """In nats, of the kind that the `entropy` setting names."""
        scores = self._batch.scores
        values = scores.processed_entropy if self._batch.processed_entropy else scores.entropy
        return values[self._offset]

    @property
    def proposed(self) -> int:
        """The token that plain decoding would write."""
        return self._batch.scores.proposed[self._offset]

    @property
    def proposed_text(self) -> str | None:
        """What `proposed` adds, with any guided text that it forces. None for an end token."""
        if self.proposed in self._row.eos_token_ids:
            return None
        return self._row.text_if_pushed(self.position, self.proposed)

    @property
    def likeliest(self) -> int:
        """The best token after the repetition penalty and the guide's mask."""
        return self._batch.scores.likeliest[self._offset]

    @property
    def redrawn(self) -> int:
        """The token that is chosen once `proposed` is removed."""
        return self._batch.scores.redrawn[self._offset]

    @property
    def heads(self) -> tuple[Head, ...]:
        """The selector's top `votes` heads, best first."""
        return self._batch.select_heads(self._source)

    @property
    def prompt(self) -> str:
        return self._row.request.prompt

    @property
    def family(self) -> str | None:
        """The family's name, such as `objc`. None for a prompt that is not one of our problems."""
        return self._row.request.family

    @property
    def question(self) -> str | None:
        """The problem's question, without the demonstrations."""
        return self._row.request.question

    @property
    def tokens(self) -> list[int]:
        return self._row.tokens[: self.position]

    @property
    def text(self) -> str:
        return "".join(state.piece for state in self._row.states[: self.position + 1])

    @property
    def slot(self) -> str | None:
        """The name of the template's slot that this token would fill, if any."""
        place = self._row.states[self.position].place
        if place is not None:
            return place.guide.slot
        return self.read(_follower).slot if self.family else None

    @property
    def state(self) -> dict[Any, Any]:
        """Room for a part's own state, one dict for each response."""
        return self._row.part_state

    def read(self, start: Callable[["DecodingStep"], _Reader]) -> _Reader:
        """The reader that `start` makes, once it has been fed the response so far.

        Its `feed(text)` must return a new reader. Each token is read once for each `start`, also
        when drafts are discarded, so pass the same function every time.
        """
        return self._row.reading(self.position, start, lambda: start(self))


def _follower(step: DecodingStep) -> Follower:
    return Follower(get_family(step.family or "").grammar)


@dataclass(frozen=True)
class Vote:
    """A gated model's raw logits, and its best token after the penalty and the guide's mask."""

    gate: Gate
    logits: torch.Tensor
    token: int


def trigger_at(row: Row, step: DecodingStep, votes: Sequence[Vote], chosen: int) -> Trigger:
    text = row.vocabulary.text
    return Trigger(
        position=step.position,
        offset=row.states[step.position].length,
        entropy=step.entropy,
        heads=[str(vote.gate) for vote in votes],
        votes=[text(vote.token) for vote in votes],
        before=text(step.proposed),
        after=text(chosen),
        vote_ids=[vote.token for vote in votes],
        before_id=step.proposed,
        after_id=chosen,
    )


class Detector(Protocol):
    """Says when to intervene.

    A part that sets `stateless = True` promises that its answer depends on its arguments alone.
    It may then be asked about drafted tokens that are later discarded. Any other part switches
    drafts off, and is asked exactly once for each token, in order.
    """

    def fires(self, step: DecodingStep) -> bool: ...


class Corrector(Protocol):
    """Says what to write instead. It answers in two calls, so that gates run in one batch."""

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        """The gated models to consult; there may be none."""

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        """The token to write, given one vote for each gate, in order."""
