"""What detectors and correctors see, and the two protocols that they follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from lm_eval_tcr.alignment import Follower
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.scores import Scores
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Gate, Head


@dataclass(frozen=True)
class StepBatch:
    """What the steps of one forward pass have in common."""

    scores: Scores
    hidden: torch.Tensor
    processed_entropy: bool
    select_heads: Callable[["DecodingStep"], tuple[Head, ...]]
    # What a selector has computed for all the steps at once.
    shared: dict[object, Any] = field(default_factory=dict)


class DecodingStep:
    """One token that is about to be written. Valid only during the call that it is passed to."""

    def __init__(self, row: Row, batch: StepBatch, index: int) -> None:
        self._row, self._batch, self._index = row, batch, index
        self.position = len(row.tokens)
        """How many tokens the response has so far."""

    @property
    def logits(self) -> torch.Tensor:
        """The intact model's raw logits. Read them; don't edit them."""
        return self._batch.scores.logits[self._index]

    @property
    def hidden(self) -> torch.Tensor:
        """The last hidden state, after the final norm."""
        return self._batch.hidden[self._index]

    @property
    def entropy(self) -> float:
        """In nats, of the kind that the `entropy` setting names."""
        scores = self._batch.scores
        values = scores.processed_entropy if self._batch.processed_entropy else scores.entropy
        return values[self._index]

    @property
    def proposed(self) -> int:
        """The token that plain decoding would write."""
        return self._batch.scores.proposed[self._index]

    @property
    def likeliest(self) -> int:
        """The best token after the repetition penalty and the guide's mask."""
        return self._batch.scores.likeliest[self._index]

    @property
    def redrawn(self) -> int:
        """The token that is chosen once `proposed` is removed."""
        return self._batch.scores.redrawn[self._index]

    @property
    def heads(self) -> tuple[Head, ...]:
        """The selector's top `votes` heads, best first."""
        return self._batch.select_heads(self)

    @property
    def prompt(self) -> str:
        return self._row.request.prompt

    @property
    def tokens(self) -> list[int]:
        return self._row.tokens[: self.position]

    @property
    def text(self) -> str:
        return "".join(mark.piece for mark in self._row.marks[: self.position + 1])

    @property
    def slot(self) -> str | None:
        """The name of the template's slot that this token would fill, if any."""
        place, task = self._row.marks[self.position].place, self._row.request.task
        if place is not None:
            return place.guide.slot
        if task is None:
            return None
        start = lambda: Follower(parse_task(task)[0].grammar)  # noqa: E731
        return self._row.reading(self.position, Follower, start).slot

    @property
    def state(self) -> dict[Any, Any]:
        """Room for a part's own state, one dict for each response."""
        return self._row.state


@dataclass(frozen=True)
class Vote:
    """A gated model's raw logits, and its best token after the penalty and the guide's mask."""

    gate: Gate
    logits: torch.Tensor
    token: int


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
