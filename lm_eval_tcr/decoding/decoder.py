"""Turns settings into parts, checks requests against them, and starts the engine."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from lm_eval_tcr.decoding import dola, parts
from lm_eval_tcr.decoding.engine import Engine, Resources
from lm_eval_tcr.decoding.guided import TokenGuide
from lm_eval_tcr.decoding.plugins import load_part, part_name
from lm_eval_tcr.decoding.randomness import default_seed
from lm_eval_tcr.decoding.records import Request, Response
from lm_eval_tcr.decoding.rescaling import ByFamily, EntropyUntilConclusion, Rescale
from lm_eval_tcr.decoding.rounds import Policy
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.selectors import Scorer, Selector
from lm_eval_tcr.decoding.settings import DEFAULT_SCOPE, DEFAULT_TAU, DEFAULT_VOTES, Settings
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head, check_heads
from lm_eval_tcr.runtime.runner import Work
from lm_eval_tcr.runtime.verify import verify

logger = logging.getLogger(__name__)

OnProgress = Callable[[int, Row, int], None]


class Decoder:
    def __init__(
        self,
        backbone: Backbone,
        tokenizer: Any,
        settings: Settings,
        scorer: Scorer | None = None,
        rescale: Rescale | None = None,
        skipped_heads: Mapping[str, tuple[Head, ...]] | None = None,
    ) -> None:
        self.backbone, self.settings, self.rescale = backbone, settings, rescale
        self._scope = settings.scope or DEFAULT_SCOPE
        self.vocabulary = Vocabulary(tokenizer)
        self.work = Work()
        self.tau = DEFAULT_TAU if settings.tau is None else float(settings.tau)
        heads = settings.heads or ()
        check_heads(heads, backbone.layer_count, backbone.head_count)
        if settings.needs_heads and settings.selector is None and len(heads) > 1:
            logger.warning(
                "No selector is known for these heads, so they are drawn at random at each "
                "trigger. Pass selector=ranked to try them in the order given."
            )
        votes = settings.votes or DEFAULT_VOTES
        kind = settings.selector or "random"
        self.selector = Selector(kind, heads, votes, scorer, skipped_heads or {})
        self.own_parts: dict[str, Any] = {}
        self.detector, self.corrector = self._choose_parts()
        self.dola_layers = self._dola_layers(settings.dola_layers)
        with self.evaluating():
            verify(backbone, self.vocabulary.encode("One, two, three, and then 4.") * 2)

    @property
    def seed(self) -> int:
        """Read late, since one model may serve evaluations with several seeds."""
        return default_seed() if self.settings.seed is None else self.settings.seed

    def description(self) -> dict[str, Any]:
        """Every setting that bears on the text, with defaults filled in."""
        settings = self.settings
        described = {
            "mode": settings.mode,
            "bundle": settings.bundle,
            "heads": "+".join(map(str, self.selector.heads)) or None,
            "selector": self.selector.kind,
            "selector_weights": self.selector.scorer and self.selector.scorer.digest,
            "transfer": bool(settings.transfer),
            "tau": self.tau,
            "entropy": settings.entropy,
            "votes": self.selector.votes,
            "combine": settings.combine or "majority",
            "detector": self.detector and ("gold" if self._is_gold else "entropy"),
            "corrector": None,
            "seed": self.seed,
            "scope": self._scope,
            "guided": bool(settings.guided),
            "dola_layers": list(self.dola_layers) or None,
        }
        if skipped := self.selector.skipped:
            described["skipped_heads"] = {k: "+".join(map(str, v)) for k, v in skipped.items()}
        if self.rescale:
            described |= self.rescale.description()
            if settings.combine == "rescale":
                described |= {"selector": None, "votes": 1, "scope": self.rescale.gate.scope}
            else:
                described["scales_tau"] = self.rescale.tau
        return described | {role: part_name(part) for role, part in self.own_parts.items()}

    def policy(self, gen_kwargs: Mapping[str, Any]) -> Policy:
        given = dict(gen_kwargs)
        layers = self._dola_layers(given.pop("dola_layers", self.settings.dola_layers))
        if layers and given.get("repetition_penalty") is None:
            given["repetition_penalty"] = dola.DEFAULT_PENALTY
        config = getattr(self.backbone.model, "generation_config", None)
        return Policy(
            Sampling.resolve(given, config, self.vocabulary.tokenizer.eos_token_id),
            self.seed,
            partial(self.selector, self.seed),
            self.detector,
            self.corrector,
            self.settings.entropy == "processed",
            layers,
        )

    def check(self, requests: Sequence[Request], context_length: int | None = None) -> None:
        """Refuses what can't be decoded, before any of it is."""
        limit = context_length or getattr(self.backbone.config, "max_position_embeddings", None)
        limit = min((n for n in (limit, self.backbone.stable_length) if n), default=None)
        for request in requests:
            budget, name = request.max_new_tokens, request.task or "a request"
            if isinstance(budget, bool) or not isinstance(budget, int) or budget < 1:
                raise TcrError(f"max_new_tokens={budget!r} must be a whole number from 1 up.")
            if not request.tokens:
                raise TcrError("A prompt is empty, and the model needs at least one token.")
            if limit and len(request.tokens) + budget > limit:
                raise TcrError(
                    f"The prompt of {name} ({len(request.tokens)} tokens) and its response (up to "
                    f"{budget}) don't fit the model's context of {limit} tokens. Use fewer hops "
                    "or demonstrations, or a lower max_new_tokens."
                )
            if request.task is None and (self._is_gold or self.settings.guided):
                raise TcrError(
                    f"{'tcr-gold (detector=gold)' if self._is_gold else 'guided=true'} needs a "
                    "task with a solution template, such as parity_nl_10, and this one has none. "
                    "Use mode=tcr without guided."
                )
            if self._is_gold:
                parts.GoldDetector.reader(request)

    def decode(
        self,
        requests: Sequence[Request],
        policy: Policy,
        batch_size: int,
        on_progress: OnProgress = lambda *_: None,
    ) -> Iterator[tuple[int, Response]]:
        """See `Engine.run`."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise TcrError(f"batch_size={batch_size!r} must be a whole number from 1 up.")
        settings, both = self.settings, (self.detector, self.corrector)
        stateless = all(part is None or getattr(part, "stateless", False) for part in both)
        resources = Resources(
            batch_size,
            self._branch_heads(requests),
            settings.branch_memory,
            drafts=settings.drafts and stateless and not settings.guided,
            fast_linear=settings.fast_linear and not torch.is_autocast_enabled("cpu"),
        )
        guide = self._token_guide if settings.guided else None
        eos = policy.sampling.eos_token_ids
        engine = Engine(self.backbone, self.vocabulary, policy, resources, self.work)
        with self.evaluating():
            yield from engine.run(
                requests, lambda request: Row(request, self.vocabulary, eos, guide), on_progress
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Dropout, in an adapter above all, must be off."""
        with ExitStack() as stack:
            for module in self.backbone.model.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            stack.enter_context(torch.no_grad())
            yield

    def _branch_heads(self, requests: Sequence[Request]) -> tuple[Head, ...]:
        """The first head of each gate that will need room for a branch."""
        if self.corrector is None or isinstance(self.corrector, parts.Sham):
            return ()
        if self.rescale is None:
            return self.selector.likely_heads
        everywhere = self.settings.combine == "rescale"
        scaled = {everywhere or self.rescale.was_trained_for(request) for request in requests}
        first = self.rescale.gate.heads[:1] if True in scaled else ()
        return first + (self.selector.likely_heads if False in scaled else ())

    @property
    def _is_gold(self) -> bool:
        return isinstance(self.detector, parts.GoldDetector)

    @cached_property
    def _token_guide(self) -> TokenGuide:
        return TokenGuide(self.vocabulary, self.backbone.config.vocab_size)

    def _choose_parts(self) -> tuple[Any, Any]:
        settings, rescale = self.settings, self.rescale
        if settings.mode in ("base", "dola"):
            return None, None
        detector = settings.detector
        if detector is None:
            detector = "gold" if settings.mode == "tcr-gold" else "entropy"
        if detector == "gold":
            detector = parts.GoldDetector()
        elif detector == "entropy":
            detector = parts.EntropyDetector(self.tau)
            if rescale and settings.combine == "by-family":
                detector = ByFamily(rescale, EntropyUntilConclusion(rescale.tau), detector)
            elif rescale:
                detector = EntropyUntilConclusion(self.tau)
        else:
            detector = self._own_part("detector", detector)
        if settings.corrector is not None:
            return detector, self._own_part("corrector", settings.corrector)
        vote: Any = parts.MajorityVote(self.selector.heads, self._scope)
        if rescale:
            vote = rescale if settings.combine == "rescale" else ByFamily(rescale, rescale, vote)
        return detector, {"sham": parts.Sham(), "rr": parts.Resample()}.get(settings.mode, vote)

    def _own_part(self, role: str, given: Any) -> Any:
        self.own_parts[role] = load_part(role, given)
        return self.own_parts[role]

    def _dola_layers(self, choice: Any) -> tuple[int, ...]:
        return dola.candidate_layers(self.settings.mode, choice, self.backbone.config)
