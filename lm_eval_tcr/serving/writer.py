"""Writes one response: the server writes ahead, and goes back where a vote changes a token."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.step import DecodingStep, StepSource, Vote, trigger_at
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.serving.adapters import knockout_name
from lm_eval_tcr.serving.entropy import Bounds
from lm_eval_tcr.serving.servers import Ask, Connection, Logprobs
from lm_eval_tcr.storage.traces import EntropyDoubt, Response

_FIRST_LOGPROBS = 20
# Tokens to write ahead. It doubles while votes change nothing, and halves when one does.
_FEWEST_AHEAD, _MOST_AHEAD = 8, 64
_UNKNOWN: Any = None


@dataclass(frozen=True)
class Writer:
    """`tau` is the threshold if the detector reads the entropy."""

    connection: Connection
    policy: Policy
    tau: float | None
    max_logprobs: int
    vocabulary_size: int

    def write(self, row: Row, on_written: Callable[[int], None]) -> Response:
        """`on_written` gets the position from which the row's tokens are new. They are final."""
        ahead, error, undecided = _FEWEST_AHEAD, 0.0, 0
        top = 0 if self.tau is None else self.first_logprobs
        while not row.finished:
            start = len(row.tokens)
            count = min(ahead, row.request.max_new_tokens - start)
            written = self.connection.write(self.ask(row, "draw", count=count, top=top))
            ahead = min(2 * ahead, _MOST_AHEAD)
            for index, proposed in enumerate(written.tokens):
                logprobs = written.logprobs[index] if index < len(written.logprobs) else {}
                step = ServerStep(self, row, proposed, logprobs)
                chosen = proposed
                if self.policy.detector and self.policy.detector.fires(step):
                    chosen, error = self._correct(row, step), max(error, step.bounds.error)
                undecided += self.tau is not None and step.bounds.leave_open(self.tau)
                row.push(chosen)
                if chosen != proposed:
                    ahead = max(count // 2, _FEWEST_AHEAD)
                if chosen != proposed or row.finished:
                    break
            on_written(start)
        doubt = EntropyDoubt(error, undecided) if self.policy.detector else None
        return replace(row.response(), entropy_doubt=doubt)

    @property
    def first_logprobs(self) -> int:
        return min(_FIRST_LOGPROBS, self.max_logprobs)

    def ask(self, row: Row, purpose: str, **fields: Any) -> Ask:
        seed = keyed_integer(purpose, self.policy.seed, row.request.key, len(row.tokens)) % 2**31
        return Ask(row.all_tokens, sampling=self.policy.sampling, seed=seed, **fields)

    def likeliest(self, row: Row, adapter: str | None) -> int:
        greedy = Sampling(repetition_penalty=self.policy.sampling.repetition_penalty)
        return self.connection.write(Ask(row.all_tokens, adapter, sampling=greedy)).tokens[0]

    def _correct(self, row: Row, step: "ServerStep") -> int:
        corrector = self.policy.corrector
        assert corrector is not None
        votes = [
            Vote(gate, _UNKNOWN, self.likeliest(row, knockout_name(gate.heads[0])))
            for gate in corrector.gates(step)
        ]
        chosen = corrector.choose(step, votes)
        row.triggers.append(trigger_at(row, step, votes, chosen))
        return chosen


class ServerStep(DecodingStep):
    """The row's next token. It has no logits and no hidden state, and asks for the rest."""

    def __init__(self, writer: Writer, row: Row, proposed: int, logprobs: Logprobs) -> None:
        super().__init__(StepSource(row, len(row.tokens), _UNKNOWN, 0))
        self._writer, self._proposed, self._logprobs = writer, proposed, logprobs

    @cached_property
    def bounds(self) -> Bounds:
        """From more tokens, if the first few don't tell on which side of `tau` the entropy is."""
        writer = self._writer
        logprobs = self._logprobs or self._asked(writer.first_logprobs)
        bounds = Bounds.of(logprobs.values(), writer.vocabulary_size)
        is_open = writer.tau is not None and bounds.leave_open(writer.tau)
        if is_open and writer.max_logprobs > writer.first_logprobs:
            return Bounds.of(self._asked(writer.max_logprobs).values(), writer.vocabulary_size)
        return bounds

    @property
    def entropy(self) -> float:
        return self.bounds.middle

    @property
    def proposed(self) -> int:
        return self._proposed

    @property
    def likeliest(self) -> int:
        is_drawn = self._writer.policy.sampling.do_sample
        return self._writer.likeliest(self._row, None) if is_drawn else self._proposed

    @property
    def redrawn(self) -> int:
        ask = self._writer.ask(self._row, "redraw", banned=self._proposed)
        return self._writer.connection.write(ask).tokens[0]

    @property
    def heads(self) -> tuple[Head, ...]:
        return self._writer.policy.select_heads(self._source)

    def _asked(self, top: int) -> Logprobs:
        if logprobs := self._writer.connection.logprobs(Ask(self._row.all_tokens, top=top)):
            return logprobs
        raise TcrError("The server has stopped returning log-probabilities.")
