"""Our rule for any text: at a trigger, a selector knocks out one head, or leaves the token alone.

The paper's selector learns from errors only, so it knocks heads out at right tokens too.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.storage.bundles import ABSTAINING

if TYPE_CHECKING:
    from lm_eval_tcr.correction.bundles import Bundle


class Abstaining(Rule):
    weights = ABSTAINING
    fixed: ClassVar = {"selector": None, "votes": 1, "scope": "context", "skipped_heads": {}}

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        choice = int(self._probe.of_states(step.hidden.float().cpu()).argmax())
        return [Gate(self.heads[choice - 1])] if choice else []

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return votes[0].token if votes else step.proposed

    def summary(self) -> str:
        return f"a selector knocks out one of {len(self.heads)} heads, or none"

    @classmethod
    def defaults_from(cls, bundle: "Bundle", given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("heads", bundle.heads) != bundle.heads:
            raise TcrError(
                "combine=abstaining chooses among its bundle's own heads. Leave `heads` out, or "
                "use combine=majority."
            )
        return {"heads": bundle.heads, "tau": bundle.abstaining and bundle.abstaining.tau}

    def recorded(self) -> dict[str, Any]:
        assert self.bundle is not None
        assert self._probe  # Reading the weights refuses a damaged bundle.
        return {"selector_weights": self.bundle.sha256[ABSTAINING]}

    @cached_property
    def _probe(self) -> Probe:
        """Its first score is for the intact model, and the others are for the heads."""
        assert self.bundle is not None
        weights = self.bundle.tensors(ABSTAINING)
        choices, width = weights["weight"].shape
        if choices != 1 + len(self.heads):
            raise TcrError(f"The abstaining selector of {self.bundle.name} is for other heads.")
        probe = Probe(width, choices)
        probe.load(weights)
        return probe
