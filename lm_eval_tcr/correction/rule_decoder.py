"""A decoder that follows a `Rule`: it puts the rule's parts into the decoding loop."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lm_eval_tcr.correction import gold
from lm_eval_tcr.correction.announcement import announcement
from lm_eval_tcr.correction.bundle_choice import choose_bundle, possible_bundles
from lm_eval_tcr.correction.controls import CONTROLS
from lm_eval_tcr.correction.record import record_of
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.selectors import HeadSelector, load_scorer, trained_selector
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding import dola
from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.randomness import default_seed
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.scheduler import Resources
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import check_heads

logger = logging.getLogger(__name__)


def check_against_config(settings: Settings, model: str, config: Any, is_fine_tune: bool) -> None:
    """Refuses all that `RuleDecoder` would, as far as that can be told without the weights."""
    shape = getattr(config, "num_hidden_layers", 0), getattr(config, "num_attention_heads", 0)
    if not all(shape):
        return
    check_heads(settings.heads or (), *shape)
    dola.candidate_layers(settings.mode, settings.dola_layers, config)
    bundles = possible_bundles(settings, model, shape, is_fine_tune)
    # `resolve` would make an instance of each of the user's parts, which may be costly.
    if len(bundles) < 2 and settings.detector is None and settings.corrector is None:
        trained_selector(resolve(settings, bundles[0] if bundles else None, config))


class RuleDecoder(Decoder):
    def __init__(self, backbone: Backbone, tokenizer: Any, settings: Settings) -> None:
        self.rule = rule = resolve(settings, choose_bundle(settings, backbone), backbone.config)
        backbone.check_heads(rule.heads)
        self.record()  # Reads the rule's weights, so that a damaged bundle is refused now.
        self.selector = HeadSelector(rule, load_scorer(rule, backbone))
        self.detector, self.corrector = parts_of(rule)
        resources = Resources(
            branch_bytes=settings.branch_memory,
            drafts=settings.drafts,
            fast_linear=settings.fast_linear,
        )
        super().__init__(backbone, tokenizer, resources)
        if rule.focus is not None:
            backbone.require_fast_engine("Focus", "Use combine=majority.")
        logger.warning("%s", announcement(rule))
        unchosen = rule.selector == "random" and settings.selector is None
        unchosen &= not (rule.bundle and rule.bundle.selector == "random")
        if rule.corrects and unchosen and len(rule.heads) > 1:
            logger.warning(
                "No selector is known for these heads, so they are drawn at random at each "
                "trigger. Pass selector=ranked to try them in the order given."
            )

    @property
    def seed(self) -> int:
        """Read late, since one model may serve evaluations with several seeds."""
        return default_seed() if self.rule.seed is None else self.rule.seed

    def record(self) -> dict[str, Any]:
        return record_of(self.rule, self.seed)

    def policy(self, gen_kwargs: Mapping[str, Any]) -> Policy:
        rule, given, layers = self.rule, dict(gen_kwargs), self.rule.dola_layers
        if "dola_layers" in given:
            layers = dola.candidate_layers(
                rule.mode, given.pop("dola_layers"), self.backbone.config
            )
        if layers and given.get("repetition_penalty") is None:
            given["repetition_penalty"] = dola.DEFAULT_PENALTY
        asks_gates = rule.corrects or rule.corrector is not None
        return Policy(
            self.sampling(given),
            self.seed,
            self.detector,
            self.corrector,
            partial(self.selector, self.seed),
            rule.gated_heads if asks_gates else lambda _: (),
            rule.entropy == "processed",
            rule.guided,
            layers,
            rule.focus,
        )

    def check(self, requests: Sequence[Request], context_length: int | None = None) -> None:
        super().check(requests, context_length)
        check_suits(self.rule, requests, self.vocabulary.tokenizer)


def check_suits(rule: Rule, requests: Sequence[Request], tokenizer: Any) -> None:
    """Refuses requests that the rule can't act on, and warns of those it was not made for."""
    is_gold = rule.detector == "gold"
    for request in requests:
        if request.task is None and (is_gold or rule.guided):
            raise TcrError(
                f"{'tcr-gold (detector=gold)' if is_gold else 'guided=true'} needs a "
                "task with a solution template, such as parity_nl_10, and this one has none. "
                "Use mode=tcr without guided."
            )
        if is_gold:
            gold.problem_of(request.family, request.question)
    if rule.corrects and (caution := rule.caution({request.family for request in requests})):
        logger.warning("%s", caution)
    style = rule.bundle and rule.bundle.prompt
    samples = {request.task: request for request in requests if request.task}.values()
    if (
        style
        and rule.focus is None
        and not all(style.wrote(tokenizer, request) for request in samples)
    ):
        logger.warning(
            "The bundle was fitted on another prompt format (%s). What it learned may "
            "not carry over to this one.",
            style,
        )


def parts_of(rule: Rule) -> tuple[Any, Any]:
    """The detector and the corrector. The rule is both, unless the settings name others."""
    detector = rule.detector
    if detector is None:
        return None, None
    if isinstance(detector, str):
        detector = gold.GoldDetector() if detector == "gold" else rule
    return detector, CONTROLS.get(rule.mode, rule) if rule.corrector is None else rule.corrector
