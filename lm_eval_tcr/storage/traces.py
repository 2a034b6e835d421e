"""A response with its triggers, and the two files that hold them: traces and journals."""

from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from lm_eval_tcr.storage.formats import Versioned


@dataclass(frozen=True)
class Trigger:
    """One intervention. `position` counts the response's tokens and `offset` its characters.

    `heads` names each gate that voted, as in `14:7`, or `480 rescaled` for the learned scales.
    """

    position: int
    offset: int
    entropy: float
    heads: list[str]
    votes: list[str]
    before: str
    after: str
    vote_ids: list[int]
    before_id: int
    after_id: int

    @property
    def changed(self) -> bool:
        return self.before_id != self.after_id


@dataclass(frozen=True)
class FocusUse:
    """Focus acted on the first `tokens` of a response. It ends with the solution, unless it
    `stood_aside` before that, for the reason given.
    """

    tokens: int
    stood_aside: str | None

    def __str__(self) -> str:
        aside = f", and stood aside because {self.stood_aside}" * bool(self.stood_aside)
        return f"Focus acted on {self.tokens} tokens{aside}"


@dataclass(frozen=True)
class EntropyDoubt:
    """A server gives only the likeliest tokens' probabilities, so its entropies are estimates.

    No trigger's `entropy` is off by more than `error`. At `undecided` tokens, the true entropy may
    have been on the other side of `tau`.
    """

    error: float
    undecided: int


@dataclass(frozen=True)
class Response:
    """`text` is all that was written, thinking and stop string included.

    `stop_reason` is `eos`, `stop`, `length`, or `template` when guided text reached its end.
    """

    text: str
    tokens: list[int]
    stop_reason: str
    triggers: list[Trigger] = field(default_factory=list)
    focus: FocusUse | None = None
    entropy_doubt: EntropyDoubt | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Response":
        return TypeAdapter(cls).validate_python(data)


class TraceLine(Versioned):
    """One response to one of lm-eval's requests. `key` covers all that the request asked for."""

    run: str
    task: str | None
    doc_id: int | None
    doc_hash: str
    id: str | None
    repeat: int
    key: str
    text: str
    tokens: list[int]
    stop_reason: str
    triggers: list[Trigger]
    focus: FocusUse | None = None
    entropy_doubt: EntropyDoubt | None = None


class JournalLine(Versioned):
    key: str
    response: Response
