"""What is asked of a server, whatever its protocol. Prompts and replies are token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.errors import TcrError

# The likeliest tokens' log-probabilities, before any penalty or temperature.
Logprobs = dict[int, float]


@dataclass(frozen=True)
class Ask:
    """For up to `count` tokens after `prompt`, each with the log-probabilities of `top` tokens.

    With `fresh`, the server reads the whole prompt again, and uses no KV cache.
    """

    prompt: Sequence[int]
    adapter: str | None = None
    count: int = 1
    top: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    banned: int | None = None
    fresh: bool = False


@dataclass(frozen=True)
class Written:
    """At least one token. `logprobs` may end before the tokens do."""

    tokens: list[int]
    logprobs: list[Logprobs]
    text: str


class Connection(Protocol):
    """For one thread."""

    def write(self, ask: Ask) -> Written: ...

    def logprobs(self, ask: Ask) -> Logprobs:
        """Those of the next token. Empty if the server gives none."""


@dataclass(frozen=True)
class Served:
    """What a server says of itself. `adapters` are in its own order, and `details` only tell
    one model from another.
    """

    model: str
    adapters: tuple[str, ...]
    context_length: int | None
    details: str


class Server(Protocol):
    name: str
    served: Served

    def describe(self) -> Served:
        """Asks the server again."""

    def connections(self, wanted: int | None, adapters: int) -> list[Connection]:
        """One for each response that is written at a time, each with that many adapters in use."""


@contextmanager
def reading(reply: Any) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        raise TcrError(
            f"The server's reply is not one of llama.cpp or vLLM: {reply!r:.200}. tcr-server needs "
            "one of those two, with token ids and log-probabilities."
        ) from None
