"""The model under study, with the prompt style and the sampling that it is studied under."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.prompting import PromptStyle, end_of_turn, response_tokens
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.token_ends import stops_short
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import common_length
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.kernels import LinearKernels

_LONGEST_TOKEN = 32


class PromptedModel:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        style: PromptStyle | None = None,
        gen_kwargs: Mapping[str, Any] | None = None,
        seed: int = 0,
        max_new_tokens: int | None = None,
    ) -> None:
        self.backbone = Backbone(model)
        self.decoder = Decoder(self.backbone, tokenizer)
        self.vocabulary = self.decoder.vocabulary
        self.style = style or PromptStyle()
        self.policy = Policy(self.decoder.sampling({"do_sample": True, **(gen_kwargs or {})}), seed)
        self.kernels = LinearKernels(model)
        self._max_new_tokens = max_new_tokens

    @property
    def heads(self) -> list[Head]:
        return self.backbone.heads

    def in_style(self, style: PromptStyle) -> "PromptedModel":
        restyled = copy.copy(self)
        restyled.style = style
        return restyled

    def identity(self) -> dict[str, Any]:
        """What stored work depends on, besides its settings."""
        tokenizer = self.vocabulary.tokenizer
        return {
            "weights": weights_digest(self.backbone.model),
            "tokenizer": digest(sorted(tokenizer.get_vocab().items()), tokenizer.chat_template),
            "sampling": asdict(self.policy.sampling),
        }

    def request(self, problem: Problem) -> Request:
        request = self.style.request(self.vocabulary.tokenizer, problem, self._max_new_tokens)
        self.decoder.check([request])
        return replace(request, key=problem.id)

    def tokens_after(self, request: Request, text: str) -> list[int]:
        return response_tokens(self.vocabulary, request.prompt, text)

    def solution_tokens(self, request: Request, problem: Problem) -> list[int]:
        """Cut as a demonstration is: after Phi-3's chat prompt, the first is `▁Let`, not `Let`.

        After a plain prompt, the last token may hold the blank line that follows.
        """
        tokens = self.tokens_after(request, problem.solution)
        if self.style.chat:
            return tokens
        shown = self.tokens_after(request, f"{problem.solution}\n{STOP[0]}")
        length, start = len(self.vocabulary.response_text(tokens)), common_length(tokens, shown)
        cuts = (shown[:count] for count in range(start, len(shown) + 1))
        return next(cut for cut in cuts if len(self.vocabulary.response_text(cut)) >= length)

    def ending_tokens(self, request: Request, problem: Problem) -> list[int]:
        """The token after a solution: a chat turn's end, or a line break unless it has one."""
        if self.style.chat:
            return end_of_turn(self.vocabulary)
        tokens = self.solution_tokens(request, problem)
        if self.vocabulary.text(tokens[-1]).endswith("\n"):
            return []
        return self.tokens_after(request, f"{problem.solution}\n{STOP[0]}")[len(tokens) :][:1]

    def why_focus_stands_aside(self, problem: Problem) -> str | None:
        """In the gold solution. None if it acts to the end."""
        request = self.request(problem)
        row = Row(request, self.vocabulary, (), labelled=True)
        for token in self.solution_tokens(request, problem):
            row.push(token)
        use = row.response().focus
        return use.stood_aside if use else None

    def tokens_that_begin(self, text: str, shortest: int = 1) -> list[int]:
        """All tokens that `text` starts with, but for those that cut a number or a gap short."""
        return [
            token
            for length in range(shortest, min(len(text), _LONGEST_TOKEN) + 1)
            for token in self._by_text.get(text[:length], ())
            if not stops_short(self.vocabulary, text[:length], text[length:])
        ]

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        tokens = defaultdict(list)
        for token in range(min(len(self.vocabulary.tokenizer), self.backbone.config.vocab_size)):
            if token not in self.vocabulary.special:
                tokens[self.vocabulary.text(token)].append(token)
        return tokens
