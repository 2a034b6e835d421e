"""The same prompts and response length for every contender, on a model that writes junk.

With one length, replacing finished rows gains nothing. Where the text is dictated, no vote changes
a token.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any
from unittest import mock

import torch

from benchmarks.timing import timed
from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.decoding.iteration import Iteration, RunningRow
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.scores import TokenChoice
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.traces import Response
from tests import oracles

PENALTY = 1.05
TRIGGER_RATE = 0.05
_REREADS = 8


class Workload:
    def __init__(self, model: Any, tokenizer: Any, task: str, count: int, length: int) -> None:
        self.model, self.tokenizer, self.length = model, tokenizer, length
        family, hops = parse_task(task)
        problems = family.problems(hops, count, "validation")
        self._problems = problems
        # As plain text, the prompts have no stop string.
        self.prompts = [PromptStyle().text(tokenizer, p.question, family) for p in problems]
        self._solutions = {
            prompt: tokenizer.encode(problem.solution)
            for prompt, problem in zip(self.prompts, problems, strict=True)
        }

    def hf(self, batch_size: int) -> dict[str, Any]:
        def generate() -> None:
            for start in range(0, len(self.prompts), batch_size):
                prompts = self.prompts[start : start + batch_size]
                inputs = self.tokenizer(
                    prompts, padding=True, padding_side="left", return_tensors="pt"
                ).to(self.model.device)
                output = self.model.generate(
                    **inputs, max_new_tokens=self.length, repetition_penalty=PENALTY
                )
                assert output.shape[1] == inputs["input_ids"].shape[1] + self.length

        return {"seconds": timed(generate)[0]}

    def ours(
        self, dictated: bool = False, as_problems: bool = False, **settings: Any
    ) -> dict[str, Any]:
        """Focus acts only if the prompts are asked `as_problems`, and the text is dictated."""
        corrected = CorrectedModel(self.model, self.tokenizer, seed=0, **settings)
        seconds, responses = timed(lambda: self._responses(corrected, dictated, as_problems))
        assert all(len(response.tokens) == self.length for response in responses)
        triggers = [trigger for response in responses for trigger in response.triggers]
        return {
            "seconds": seconds,
            "passes": corrected._decoder.work.passes,
            "triggers": len(triggers),
            "changed": sum(trigger.changed for trigger in triggers),
            "focused": sum(response.focus.tokens for response in responses if response.focus),
            "distinct_tokens": len({token for response in responses for token in response.tokens}),
        }

    def tau(self, dictated: bool) -> float:
        """The entropy that `TRIGGER_RATE` of the uncorrected text's tokens exceed."""
        sham = CorrectedModel(self.model, self.tokenizer, mode="sham", tau=0)
        responses = self._responses(sham, dictated)
        entropies = [trigger.entropy for response in responses for trigger in response.triggers]
        return float(torch.tensor(entropies).quantile(1 - TRIGGER_RATE))

    def rereading(self, heads: tuple[Head, ...]) -> dict[str, Any]:
        """The time of one trigger whose votes each read the context again."""

        def vote(tokens: list[int]) -> None:
            for head in heads:
                with oracles.columns_zeroed(self.model, head):
                    int(oracles.next_logits(self.model, tokens).argmax())

        seconds = []
        for n in range(_REREADS):
            prompt = self.prompts[n % len(self.prompts)]
            written = self._solutions[prompt][: (2 * n + 1) * self.length // (2 * _REREADS)]
            seconds.append(timed(lambda: vote(self.tokenizer.encode(prompt) + written))[0])  # noqa: B023
        return {"seconds": fmean(seconds)}

    def _responses(
        self, corrected: CorrectedModel, dictated: bool, as_problems: bool = False
    ) -> list[Response]:
        with self._dictating() if dictated else nullcontext():
            return corrected.generate(
                self._problems if as_problems else self.prompts,
                max_new_tokens=self.length,
                batch_size=len(self.prompts),
                repetition_penalty=PENALTY,
            )

    @contextmanager
    def _dictating(self) -> Iterator[None]:
        """Masks all but the solver's next token, so that drafts meet a real solution's text."""
        usual = Iteration._choice_at

        @cache
        def only(token: int) -> torch.Tensor:
            return torch.arange(self.model.config.vocab_size, device=self.model.device) == token

        def choice_at(this: Iteration, running: RunningRow, position: int) -> TokenChoice:
            request = running.row.request
            solution = self._solutions[request.prompt]
            token = solution[(position + 1 - len(request.tokens)) % len(solution)]
            return replace(usual(this, running, position), allowed=only(token))

        with mock.patch.object(Iteration, "_choice_at", choice_at):
            yield
