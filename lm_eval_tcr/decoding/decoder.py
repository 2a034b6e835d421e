"""The way into decoding: checks requests against the model, and runs the scheduler on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from lm_eval_tcr.decoding.guided import TokenGuide
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.scheduler import OnProgress, Resources, Scheduler
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.runner import Work
from lm_eval_tcr.runtime.verify import verify
from lm_eval_tcr.storage.traces import Response


class Decoder:
    def __init__(
        self, backbone: Backbone, tokenizer: Any, resources: Resources | None = None
    ) -> None:
        self.backbone, self.vocabulary = backbone, Vocabulary(tokenizer)
        self.work = Work()
        self._resources = resources or Resources()
        with self.evaluating():
            verify(backbone, self.vocabulary.encode("One, two, three, and then 4.") * 2)

    def sampling(self, gen_kwargs: Mapping[str, Any]) -> Sampling:
        config = getattr(self.backbone.model, "generation_config", None)
        return Sampling.resolve(gen_kwargs, config, self.vocabulary.tokenizer.eos_token_id)

    def check(self, requests: Sequence[Request], context_length: int | None = None) -> None:
        """Refuses what can't be decoded, before any of it is."""
        limit = context_length or getattr(self.backbone.config, "max_position_embeddings", None)
        limit = min((n for n in (limit, self.backbone.stable_length) if n), default=None)
        check_lengths(requests, limit)

    def decode(
        self,
        requests: Sequence[Request],
        policy: Policy,
        batch_size: int,
        on_progress: OnProgress = lambda *_: None,
    ) -> Iterator[tuple[int, Response]]:
        """See `Scheduler.run`."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise TcrError(f"batch_size={batch_size!r} must be a whole number from 1 up.")
        families = dict.fromkeys(request.family for request in requests)
        heads = (head for family in families for head in policy.gated_heads(family))
        resources = replace(
            self._resources,
            batch_size=batch_size,
            gated_heads=tuple(dict.fromkeys(heads)),
            drafts=self._resources.drafts and policy.is_stateless and not policy.guided,
            fast_linear=self._resources.fast_linear and not torch.is_autocast_enabled("cpu"),
        )
        guide = self._token_guide if policy.guided else None
        new_row = partial(
            Row,
            vocabulary=self.vocabulary,
            eos_token_ids=policy.sampling.eos_token_ids,
            token_guide=guide,
            labelled=policy.focus is not None,
        )
        scheduler = Scheduler(self.backbone, self.vocabulary, policy, resources, self.work)
        with self.evaluating():
            yield from scheduler.run(requests, new_row, on_progress)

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

    @cached_property
    def _token_guide(self) -> TokenGuide:
        return TokenGuide(self.vocabulary, self.backbone.config.vocab_size)


def check_lengths(requests: Sequence[Request], limit: int | None) -> None:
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
