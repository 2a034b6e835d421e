"""Which heads to try at a trigger."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.decoding.step import StepSource
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.bundles import TRAINED_SELECTORS, SelectorName


class Scorer(Protocol):
    """A trained selector, which gives each of the bundle's heads a score."""

    def scores(self, step: StepSource) -> list[float]: ...


@dataclass(frozen=True)
class HeadSelector:
    rule: Rule
    scorer: Scorer | None = None

    def __call__(self, seed: int, step: StepSource) -> tuple[Head, ...]:
        rule, request = self.rule, step.row.request
        if not rule.heads:
            raise TcrError("A part asked for `step.heads`, but none are known. Pass `heads`.")
        order = list(rule.heads)
        if self.scorer:
            order = [rule.heads[index] for index in best_first(self.scorer.scores(step))]
        elif rule.selector == "random":
            key = (seed, request.key, step.position)
            order.sort(key=lambda head: keyed_integer("select", *key, str(head)))
        skipped = rule.skipped_heads.get(request.family or "", ())
        return tuple(head for head in order if head not in skipped)[: rule.votes]


def best_first(scores: Sequence[float]) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def trained_selector(rule: Rule) -> SelectorName | None:
    """The name of the bundle's trained selector, if the rule will ask one."""
    kind, bundle = rule.selector, rule.bundle
    if kind not in TRAINED_SELECTORS or not (rule.corrects or rule.corrector is not None):
        return None
    if bundle is None or kind not in bundle.trained or rule.heads != bundle.heads:
        raise TcrError(
            f"selector={kind} needs a bundle from `tcr fit --selector {kind}`, and that bundle's "
            "own heads. Without one, use selector=ranked or random."
        )
    return kind


def load_scorer(rule: Rule, backbone: Backbone) -> Scorer | None:
    kind, bundle = trained_selector(rule), rule.bundle
    if kind is None or bundle is None:
        return None
    weights, heads, width = bundle.tensors(kind), len(bundle.heads), backbone.state_size
    if kind == "probe":
        if weights["weight"].shape != (heads, width):
            raise TcrError(f"The probe of the bundle {bundle.name} is for other heads or widths.")
        probe = Probe(width, heads)
        probe.load(weights)
        return probe
    from lm_eval_tcr.correction.lora_selector import CachedLoraSelector, LoraSelector

    selector = LoraSelector(str(bundle.trained[kind].backbone), heads, backbone.device)
    selector.load(weights)
    return CachedLoraSelector(selector)
