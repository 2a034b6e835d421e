"""Our rule for long chains: a learned bias turns each head's attention to what a step needs."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.runtime.focus import Focus
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.bundles import FOCUS

if TYPE_CHECKING:
    from lm_eval_tcr.correction.bundles import Bundle


class Focused(Rule):
    weights = FOCUS
    triggers = False
    fixed: ClassVar = {"heads": (), "selector": None, "votes": 1, "scope": "response"}

    @cached_property
    def focus(self) -> Focus:
        assert self.bundle is not None
        return self.bundle.focus_tensors()

    def summary(self) -> str:
        return "a learned bias on attention acts at every token that keeps to the task's template"

    @classmethod
    def defaults_from(cls, bundle: "Bundle", given: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def gated_heads(self, family: str | None) -> tuple[Head, ...]:
        return ()

    def recorded(self) -> dict[str, Any]:
        assert self.bundle is not None
        assert self.focus  # Reading the weights refuses a damaged bundle.
        return {"focus": self.bundle.sha256[FOCUS]}

    def caution(self, families: Collection[str | None]) -> str | None:
        unsuited = {
            family or "text that has no template"
            for family in families
            if family is None or not stepwise_lists(get_family(family))
        }
        trained = self.bundle.focus.families if self.bundle and self.bundle.focus else []
        unseen = set(filter(None, families)) - unsuited - set(trained)
        sentences = []
        if unsuited:
            abstains = self.bundle and self.bundle.abstaining
            other = "abstaining, our selector," if abstains else "majority, the paper's vote,"
            sentences.append(
                f"Focus stands aside in {' and '.join(sorted(unsuited))}, so decoding there is "
                "plain. It needs a task whose step k uses item k of its question. "
                f"combine={other} acts on any text."
            )
        if unseen:
            sentences.append(
                f"Focus acts in {' and '.join(sorted(unseen))}, but was not trained or validated "
                "there. Compare it with mode=base."
            )
        return " ".join(sentences) or None
