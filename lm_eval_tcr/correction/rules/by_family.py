"""`rescale` in the families that the scales were trained on, and `majority` on all other text."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.rules.majority import Majority
from lm_eval_tcr.correction.rules.rescale import Rescale
from lm_eval_tcr.decoding.step import DecodingStep, Vote
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.discovery import is_family
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.storage.bundles import SCALES

if TYPE_CHECKING:
    from lm_eval_tcr.correction.bundles import Bundle

logger = logging.getLogger(__name__)


class ByFamily(Rule):
    weights = SCALES

    def fires(self, step: DecodingStep) -> bool:
        return self._rule_for(step.family).fires(step)

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return self._rule_for(step.family).gates(step)

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return self._rule_for(step.family).choose(step, votes)

    def summary(self) -> str:
        named = ", ".join(self._rescale.families)
        return f"{self._rescale.summary()} in {named}, and elsewhere {self._majority.summary()}"

    def trigger_summary(self) -> str:
        inside = self._rescale.trigger_summary()
        return f"{inside} in the families that have scales, and above {self.tau:g} elsewhere"

    @classmethod
    def defaults_from(cls, bundle: "Bundle", given: Mapping[str, Any]) -> dict[str, Any]:
        """A `tau` that the user gives serves both rules."""
        scales_tau = given.get("tau", bundle.scales_tau)
        return super().defaults_from(bundle, given) | {"scales_tau": scales_tau}

    def gated_heads(self, family: str | None) -> tuple[Head, ...]:
        return self._rule_for(family).gated_heads(family)

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | self._rescale.recorded() | {"scales_tau": self.scales_tau}

    def _rule_for(self, family: str | None) -> Rule:
        return self._rescale if family in self._rescale.families else self._majority

    @cached_property
    def _majority(self) -> Majority:
        return Majority(**self._fields())

    @cached_property
    def _rescale(self) -> Rescale:
        rescale = Rescale(**self._fields(tau=self.scales_tau))
        name = self.bundle and self.bundle.name
        if not rescale.families:
            raise TcrError(
                f"The bundle {name} names no families for its scales, so combine=by-family "
                "would never use them. Use combine=rescale or majority."
            )
        if unknown := [family for family in rescale.families if not is_family(family)]:
            logger.warning(
                "The bundle %s has scales for %s, which is not a family here.", name, min(unknown)
            )
        return rescale

    def _fields(self, **changes: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | changes
