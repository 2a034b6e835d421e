"""What goes into the decoding loop, and what comes out."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Request:
    """One response to write. It holds nothing that a solver computed.

    `key` seeds its random numbers. `task` and `question` are set for a task with a template.
    """

    prompt: str
    tokens: tuple[int, ...]
    max_new_tokens: int
    key: str
    stop: tuple[str, ...] = ()
    think_end: str | None = None
    task: str | None = None
    question: str | None = None

    @property
    def family(self) -> str | None:
        return self.task and self.task.rpartition("_")[0]


@dataclass(frozen=True)
class Trigger:
    """One intervention. `position` counts the response's tokens and `offset` its characters."""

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
class Response:
    """`text` is all that was written, thinking and stop string included.

    `stop_reason` is `eos`, `stop`, `length`, or `template` when guided text reached its end.
    """

    text: str
    tokens: list[int]
    stop_reason: str
    triggers: list[Trigger] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Response":
        triggers = [Trigger(**trigger) for trigger in data["triggers"]]
        return cls(data["text"], data["tokens"], data["stop_reason"], triggers)
