"""The Python interface: a model in memory, decoding in any mode and with any parts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.prompting import PromptStyle, encode_prompt
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.records import Request, Response, Trigger
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Heads, parse_heads
from lm_eval_tcr.training.bundle_choice import choose_bundle, load_rescale, load_scorer

logger = logging.getLogger(__name__)


class CorrectedModel:
    """Takes the settings of `tcr-hf`. Between passes the model is as it was given."""

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        given, backbone = Settings.of(settings), Backbone(model)
        self._bundle = choose_bundle(given, backbone)
        filled = self._bundle.fill(given) if self._bundle else given
        scorer = load_scorer(filled, self._bundle, backbone)
        rescale = load_rescale(filled, self._bundle, given.tau)
        self._rule_is_known = given.combine is not None
        skipped = self._bundle.skipped_heads(given) if self._bundle else None
        self._decoder = Decoder(backbone, tokenizer, filled, scorer, rescale, skipped)
        for part in (self._decoder.detector, self._decoder.corrector):
            if hasattr(part, "prepare"):
                part.prepare(self)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that bears on the text, with defaults filled in."""
        return self._decoder.description()

    def generate(
        self,
        prompts: str | Problem | Sequence[str | Problem],
        *,
        chat: bool = False,
        system: str = "",
        demonstrations: int = 2,
        chat_template_args: dict[str, Any] | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        batch_size: int = 32,
        on_text: Callable[[int, str, Trigger | None], None] | None = None,
        **gen_kwargs: Any,
    ) -> list[Response]:
        """One response for each prompt. A `Problem` is asked as lm-eval would ask it.

        `on_text` gets the prompt's index, each token's text once it is final, and its trigger.
        `gen_kwargs` are `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty` and `eos_token_id`. A prompt that is listed twice is sampled twice.
        """
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        style = PromptStyle(chat, system, demonstrations, chat_template_args or {})
        requests: list[Request] = []
        repeats: Counter[str] = Counter()
        for prompt in [prompts] if isinstance(prompts, str | Problem) else prompts:
            request = style.request(self.tokenizer, prompt, max_new_tokens, stops)
            requests.append(replace(request, key=digest(request.prompt, repeats[request.prompt])))
            repeats[request.prompt] += 1

        def stream(index: int, row: Row, start: int) -> None:
            if on_text:
                triggers = {trigger.position: trigger for trigger in row.triggers}
                for position in range(start, len(row.tokens)):
                    on_text(index, row.marks[position + 1].piece, triggers.get(position))

        policy = self._decoder.policy(gen_kwargs)
        self._decoder.check(requests)
        self._warn_about(requests)
        responses = dict(self._decoder.decode(requests, policy, batch_size, stream))
        return [responses[index] for index in range(len(requests))]

    def head_outputs(self, head: Heads, text: str) -> torch.Tensor:
        """The values that a `Gate` on `head` acts on while `text` is read: [tokens, head_dim]."""
        heads = parse_heads(head)
        if len(heads) != 1:
            raise TcrError(f"head_outputs takes one head, not {len(heads)}.")
        with self._decoder.evaluating():
            tokens = encode_prompt(self.tokenizer, text)
            return self._decoder.backbone.head_outputs(heads[0], tokens)

    def _warn_about(self, requests: Sequence[Request]) -> None:
        self._warn_of_scales(requests)
        style = self._bundle.prompt if self._bundle else None
        samples = {request.task: request for request in requests if request.task}.values()
        if style and not all(style.wrote(self.tokenizer, request) for request in samples):
            logger.warning(
                "The bundle was fitted on another prompt format (%s). What it learned may "
                "not carry over to this one.",
                style,
            )

    def _warn_of_scales(self, requests: Sequence[Request]) -> None:
        rescale, settings = self._decoder.rescale, self._decoder.settings
        if rescale is None or not settings.needs_heads:
            return
        trained, everywhere = (
            [*map(rescale.was_trained_for, requests)],
            settings.combine == "rescale",
        )
        if not self._rule_is_known and (everywhere or any(trained)):
            self._rule_is_known = True
            logger.warning(
                "The bundle's rule, combine=%s, uses learned scales and is not the paper's. "
                "Pass combine=majority for the paper's TCR.",
                settings.combine,
            )
        if everywhere and not all(trained):
            logger.warning(
                "The bundle's scales were not trained on this kind of text, and can do harm on it. "
                "combine=by-family keeps them to %s.",
                ", ".join(rescale.families) or "the families that its bundle.json names",
            )
