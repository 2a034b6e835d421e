"""The model under study, and cached passes over whole texts with and without gates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lm_eval_tcr.decoding import scores
from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.prompting import PromptStyle, response_tokens
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.token_ends import stops_short
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import Context, common_length
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.kernels import LinearKernels
from lm_eval_tcr.runtime.runner import Query, Runner

_LONGEST_TOKEN = 32
_LOGITS_AT_ONCE = 256
_SHARE_OF_FREE_MEMORY = 0.5


class Text(NamedTuple):
    tokens: list[int]
    positions: list[int]
    prompt_length: int = 1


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
        layers, heads = range(self.backbone.layer_count), range(self.backbone.head_count)
        return [Head(layer, head) for layer in layers for head in heads]

    def identity(self) -> dict[str, Any]:
        """What stored work depends on, besides its own settings."""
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
        """As in a plain demonstration, the last token may hold the blank line that follows."""
        tokens = self.tokens_after(request, problem.solution)
        if self.style.chat:
            return tokens
        shown = self.tokens_after(request, f"{problem.solution}\n{STOP[0]}")
        length, start = len(self.vocabulary.response_text(tokens)), common_length(tokens, shown)
        starts = (shown[:count] for count in range(start, len(shown) + 1))
        return next(own for own in starts if len(self.vocabulary.response_text(own)) >= length)

    def tokens_that_begin(self, text: str, shortest: int = 1) -> list[int]:
        """But for those that end a number, or a run of line breaks, before `text` does."""
        return [
            token
            for length in range(shortest, min(len(text), _LONGEST_TOKEN) + 1)
            for token in self._by_text.get(text[:length], ())
            if not stops_short(self.vocabulary, text[:length], text[length:])
        ]

    def scores(self, texts: Sequence[Text], states: torch.Tensor) -> Iterator[scores.Scores]:
        """What decoding would make of the states, a few positions at a time."""
        sites = [_choice_at(text.tokens, position) for text in texts for position in text.positions]
        for start in range(0, len(sites), _LOGITS_AT_ONCE):
            some = slice(start, start + _LOGITS_AT_ONCE)
            with torch.no_grad(), self.kernels.installed():
                logits = self.backbone.logits(states[some])
            yield scores.Scores(logits, sites[some], self.policy.sampling)

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        tokens = defaultdict(list)
        for token in range(min(len(self.vocabulary.tokenizer), self.backbone.config.vocab_size)):
            if token not in self.vocabulary.special:
                tokens[self.vocabulary.text(token)].append(token)
        return tokens


def _choice_at(tokens: list[int], position: int) -> scores.TokenChoice:
    return scores.TokenChoice(lambda: set(tokens[: position + 1]), None, ())


class Passes:
    """Reads texts once, and under a gate only from its layer up.

    The texts of the last call stay cached. Their demonstrations serve the next ones, under each of
    the last `gates_kept` gates too.
    """

    def __init__(
        self, prompted: PromptedModel, heads: Sequence[Head] = (), gates_kept: int = 1
    ) -> None:
        self.prompted, self._gates_kept = prompted, gates_kept
        layers = {head.layer for head in heads}
        self._runner = Runner(
            prompted.backbone, layers, kernels=prompted.kernels, work=prompted.decoder.work
        )
        self._memory = _SHARE_OF_FREE_MEMORY * prompted.backbone.free_bytes()
        self._texts: list[Text] = []
        self._contexts: list[Context] = []

    def states(self, texts: Sequence[Text], gates: Sequence[Gate | None]) -> list[torch.Tensor]:
        """For each gate, the final hidden states at the positions of all the texts."""
        parts = []
        with self.prompted.decoder.evaluating(), self._runner.computing():
            for group in self._groups(texts):
                if group != self._texts:
                    self._open(group)
                parts.append([self._read(gate) if gate else self._intact for gate in gates])
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _groups(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        size = self.prompted.backbone.cache_bytes
        each = size(1, residuals=len(self._runner.resume_layers)) + self._gates_kept * size(1)
        longest = max(len(text.tokens) for text in texts)
        count = max(1, int(self._memory // (each * longest)) - 1)
        return (list(texts[start : start + count]) for start in range(0, len(texts), count))

    def _open(self, texts: list[Text]) -> None:
        for context in self._contexts:
            self._runner.close(context)
        lengths = [len(text.tokens) for text in (*texts, *self._texts[-1:])]
        self._runner.branch_budget = self._gates_kept * self.prompted.backbone.cache_bytes(
            sum(lengths)
        )
        self._texts = texts
        self._contexts = [
            self._runner.open(t.tokens, len(t.tokens), t.prompt_length) for t in texts
        ]
        self._intact = self._read(None)

    def _read(self, gate: Gate | None) -> torch.Tensor:
        pairs = zip(self._contexts, self._texts, strict=True)
        return self._runner.read([Query(c, gate, text.positions) for c, text in pairs])[:, -1]
