"""Gold solutions as a stand-in for guided decoding: what each gated model says at each choice.

Guided, greedy decoding writes a right chain if it takes a right token at every choice.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import ForcedText, TeacherForcing
from lm_eval_tcr.decoding.guided import TokenGuide
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.gates import Gate

# A rule chooses among this many of the intact model's likeliest tokens.
CANDIDATES = 32
Tensors = dict[str, torch.Tensor]


class Choices:
    def __init__(
        self, prompted: PromptedModel, problems: Sequence[Problem], gates: list[Gate]
    ) -> None:
        self._prompted = prompted
        self._forcing = TeacherForcing(prompted, [min(gate.heads) for gate in gates])
        self._guide = TokenGuide(prompted.vocabulary, prompted.backbone.config.vocab_size)
        self._choices: list[dict[str, Any]] = []
        # 0 is a choice between wordings, outside any slot.
        self._slots: dict[str | None, int] = {None: 0}
        self._texts = [self._walk(number, problem) for number, problem in enumerate(problems)]
        (self._hidden,) = self._forcing.states(self._texts, [None])
        self._logits = self._logits_of(self._hidden)
        allowed = torch.stack([choice["allowed"] for choice in self._choices])
        top = self._logits.masked_fill(~allowed, -torch.inf).topk(CANDIDATES)
        self._tokens, self._allowed = top.indices, top.values.isfinite()

    def intact(self) -> Tensors:
        """A row for each choice. `right` and `scores` have a column for each candidate token."""
        pairs = zip(self._tokens.tolist(), self._choices, strict=True)
        right = [[token in choice["right"] for token in tokens] for tokens, choice in pairs]
        return {
            "problem": torch.tensor([choice["problem"] for choice in self._choices]),
            "slot": torch.tensor([choice["slot"] for choice in self._choices]),
            "right": torch.tensor(right),
            "entropy": torch.distributions.Categorical(logits=self._logits).entropy(),
            "hidden": self._hidden.contiguous(),
            "scores": self._scores(self._logits),
        }

    def gated(self, gate: Gate) -> torch.Tensor:
        return self._scores(self._logits_of(self._forcing.states(self._texts, [gate])[0]))

    def _logits_of(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([scores.logits for scores in self._forcing.scores(self._texts, states)])

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(1).gather(1, self._tokens).masked_fill(~self._allowed, -1e4)

    def _walk(self, number: int, problem: Problem) -> ForcedText:
        prompted, positions = self._prompted, []
        request = prompted.request(problem)
        row = Row(request, prompted.vocabulary, (), self._guide)
        gold = prompted.tokens_after(request, problem.solution)
        while len(row.tokens) < len(gold):
            state = row.states[-1]
            if row.tokens != gold[: len(row.tokens)] or state.place is None:
                raise SystemExit(f"Guided decoding cuts {problem.id} into other tokens.")
            positions.append(len(row.all_tokens) - 1)
            self._choices.append(
                {
                    "problem": number,
                    "slot": self._slots.setdefault(state.place.guide.slot, len(self._slots)),
                    "allowed": self._guide.mask(state.place, (), torch.device("cpu")),
                    "right": set(prompted.tokens_that_begin(problem.solution[state.length :])),
                }
            )
            row.push(gold[len(row.tokens)])
        return ForcedText(row.all_tokens[: positions[-1] + 1], positions, len(request.tokens))
