"""The paper's rule: each head is knocked out alone, and the knocked-out models vote."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.runtime.gates import Gate, Head, heads_text


class Majority(Rule):
    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return [self._knockouts[head] for head in step.heads]

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return majority([vote.token for vote in votes])

    def summary(self) -> str:
        asked = min(self.votes, len(self.heads))
        vote = f"knockouts of {asked} of {len(self.heads)} heads vote (selector={self.selector})"
        skipped = (f"{heads_text(heads)} in {name}" for name, heads in self.skipped_heads.items())
        return ", but never ".join([vote, *skipped])

    @cached_property
    def _knockouts(self) -> dict[Head, Gate]:
        return {head: Gate(head, scope=self.scope) for head in self.heads}


def majority(tokens: Sequence[int]) -> int:
    """A tie goes to the earlier vote, which is that of the better-ranked head."""
    return Counter(tokens).most_common(1)[0][0]
