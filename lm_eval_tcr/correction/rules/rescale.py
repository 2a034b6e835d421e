"""Our rule: at a trigger, the model decides with each of its heads times a learned scale."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from lm_eval_tcr.alignment import Follower
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.gates import Gate, Head, rescaling
from lm_eval_tcr.storage.bundles import SCALES

if TYPE_CHECKING:
    from lm_eval_tcr.correction.bundles import Bundle


class Rescale(Rule):
    weights = SCALES
    fixed: ClassVar = {"heads": (), "selector": None, "votes": 1, "scope": "response"}

    def fires(self, step: DecodingStep) -> bool:
        """The scales learn from solutions alone, so they don't know how to stop after one."""
        return step.entropy > self.tau and not (step.family and step.read(_by_lines).concluded)

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return [self.gate]

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return votes[0].token

    def summary(self) -> str:
        return "the model decides with every head multiplied by a learned scale"

    @classmethod
    def defaults_from(cls, bundle: "Bundle", given: Mapping[str, Any]) -> dict[str, Any]:
        return {"tau": bundle.scales_tau}

    def gated_heads(self, family: str | None) -> tuple[Head, ...]:
        return self.gate.heads[:1]

    def recorded(self) -> dict[str, Any]:
        return {"scales": digest(self.gate.scale), "scaled_families": "+".join(self.families)}

    def caution(self, families: Collection[str | None]) -> str | None:
        if set(families) <= set(self.families):
            return None
        kept_to = ", ".join(self.families) or "the families that its bundle.json names"
        return (
            "The bundle's scales were not trained on this kind of text, and can do harm on it. "
            f"combine=by-family keeps them to {kept_to}."
        )

    @cached_property
    def gate(self) -> Gate:
        assert self.bundle is not None
        return rescaling(self.bundle.scale_tensor())

    @property
    def families(self) -> tuple[str, ...]:
        """Those that the scales were trained on."""
        return tuple(self.bundle.scales.families) if self.bundle and self.bundle.scales else ()


@dataclass(frozen=True)
class _ByLines:
    """Feeds a follower whole lines, since a feed for each token would slow decoding."""

    follower: Follower
    line: str = ""

    def feed(self, text: str) -> "_ByLines":
        if "\n" in text:
            return _ByLines(self.follower.feed(self.line + text))
        return _ByLines(self.follower, self.line + text)

    @property
    def concluded(self) -> bool:
        return self.follower.concluded


def _by_lines(step: DecodingStep) -> _ByLines:
    return _ByLines(Follower(get_family(step.family or "").grammar))
