"""Our rule: at a trigger, the model decides with each of its heads times a learned factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_tcr.alignment import Follower
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.records import Request
from lm_eval_tcr.decoding.steps import DecodingStep, Vote
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Gate


@dataclass(frozen=True)
class Rescale:
    """A corrector, with its own `tau` and the families that its factors were trained on."""

    gate: Gate
    tau: float
    families: tuple[str, ...]
    stateless = True

    def was_trained_for(self, request: Request) -> bool:
        return request.family in self.families

    def description(self) -> dict[str, Any]:
        return {"scales": digest(self.gate.scale), "scaled_families": "+".join(self.families)}

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return [self.gate]

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return votes[0].token


@dataclass(frozen=True)
class _ByLines:
    """Feeds a follower whole lines, since a feed for each token would slow decoding."""

    follower: Follower
    line: str = ""

    def feed(self, text: str) -> "_ByLines":
        if "\n" in text:
            return _ByLines(self.follower.feed(self.line + text))
        return _ByLines(self.follower, self.line + text)


@dataclass(frozen=True)
class EntropyUntilConclusion:
    """The factors' trigger. They learn from solutions alone, so they don't know how to stop."""

    tau: float
    stateless = True

    def fires(self, step: DecodingStep) -> bool:
        return step.entropy > self.tau and not self._concluded(step)

    @staticmethod
    def _concluded(step: DecodingStep) -> bool:
        task = step._row.request.task
        if task is None:
            return False
        start = lambda: _ByLines(Follower(parse_task(task)[0].grammar))  # noqa: E731
        return step._row.reading(step.position, _ByLines, start).follower.concluded


@dataclass(frozen=True)
class ByFamily:
    """One detector or corrector for the families of `rescale`, and another for all other text."""

    rescale: Rescale
    inside: Any
    outside: Any
    stateless = True

    def fires(self, step: DecodingStep) -> bool:
        return self._part(step).fires(step)

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return self._part(step).gates(step)

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return self._part(step).choose(step, votes)

    def _part(self, step: DecodingStep) -> Any:
        return self.inside if self.rescale.was_trained_for(step._row.request) else self.outside
