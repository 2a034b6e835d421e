"""Which heads to try at a trigger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.decoding.steps import DecodingStep
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Head


class Scorer(Protocol):
    """A trained selector. `digest` changes with its weights."""

    digest: str

    def scores(self, step: DecodingStep) -> list[float]: ...


def best_first(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


@dataclass(frozen=True)
class Selector:
    kind: str
    heads: tuple[Head, ...]
    votes: int
    scorer: Scorer | None = None
    skipped: Mapping[str, tuple[Head, ...]] = field(default_factory=dict)  # by family

    @property
    def likely_heads(self) -> tuple[Head, ...]:
        """Those that will be asked, and so need room for a branch."""
        first_only = self.kind == "ranked" and not self.skipped
        return self.heads[: self.votes] if first_only else self.heads

    def __call__(self, seed: int, step: DecodingStep) -> tuple[Head, ...]:
        if not self.heads:
            raise TcrError("A part asked for `step.heads`, but none are known. Pass `heads`.")
        order = list(self.heads)
        if self.scorer:
            order = [self.heads[index] for index in best_first(self.scorer.scores(step))]
        elif self.kind == "random":
            key = (seed, step._row.request.key, step.position)
            order.sort(key=lambda head: keyed_integer("select", *key, str(head)))
        skipped = self.skipped.get(step._row.request.family or "", ())
        return tuple(head for head in order if head not in skipped)[: self.votes]
