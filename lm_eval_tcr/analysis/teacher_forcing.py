"""Teacher forcing: one pass over a given text yields the model's prediction at every position."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.scores import Scores, TokenChoice
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.focus import Focus
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.runner import Query, Runner
from lm_eval_tcr.storage.sites import Trajectory

_LOGITS_AT_ONCE = 256
_SHARE_OF_FREE_MEMORY = 0.5


class ForcedText(NamedTuple):
    """The tokens to read, and the positions whose predictions are wanted."""

    tokens: list[int]
    positions: list[int]
    prompt_length: int = 1  # Only focus and a gate with `scope="response"` need it.
    # With these, the text is read under focus.
    focus: Focus | None = None
    labels: Sequence[int] = ()

    @classmethod
    def predicting(cls, prompt: Sequence[int], response: Sequence[int]) -> "ForcedText":
        """The text whose positions predict every token of the response."""
        tokens = [*prompt, *response][:-1]
        return cls(tokens, list(range(len(prompt) - 1, len(tokens))), len(prompt))


def texts_of(trajectories: Iterable[Trajectory]) -> list[ForcedText]:
    """The texts whose positions predict the sites."""
    return [
        ForcedText(trajectory.context, trajectory.positions, len(trajectory.prompt))
        for trajectory in trajectories
    ]


class TeacherForcing:
    """Reads texts once with the intact model, and under a gate only from the gate's layer up.

    `heads` are those that gates will act on. The KV caches of the last call are kept, under each of
    the last `gates_kept` gates too, so that the next texts don't read the demonstrations again.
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
        self._texts: list[ForcedText] = []
        self._contexts: list[Context] = []

    def states(
        self, texts: Sequence[ForcedText], gates: Sequence[Gate | None]
    ) -> list[torch.Tensor]:
        """For each gate, the final hidden states at the positions of all the texts.

        None stands for the intact model.
        """
        parts = []
        with self.prompted.decoder.evaluating(), self._runner.computing():
            for group in self._groups_that_fit(texts):
                if group != self._texts:
                    self._open(group)
                parts.append([self._read(gate) if gate else self._intact for gate in gates])
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def scores(self, texts: Sequence[ForcedText], states: torch.Tensor) -> Iterator[Scores]:
        """What decoding would make of the states, a few positions at a time."""
        prompted = self.prompted
        choices = [_choice_at(text, position) for text in texts for position in text.positions]
        for start in range(0, len(choices), _LOGITS_AT_ONCE):
            chunk = slice(start, start + _LOGITS_AT_ONCE)
            with torch.no_grad(), prompted.kernels.installed():
                logits = prompted.backbone.logits(states[chunk])
            yield Scores(logits, choices[chunk], prompted.policy.sampling)

    def likeliest(self, texts: Sequence[ForcedText], states: torch.Tensor) -> list[int]:
        return [token for scores in self.scores(texts, states) for token in scores.likeliest]

    def _groups_that_fit(self, texts: Sequence[ForcedText]) -> Iterator[list[ForcedText]]:
        cache_bytes = self.prompted.backbone.cache_bytes
        token_bytes = cache_bytes(1, residuals=len(self._runner.resume_layers))
        token_bytes += self._gates_kept * cache_bytes(1)
        longest = max(len(text.tokens) for text in texts)
        count = max(1, int(self._memory // (token_bytes * longest)) - 1)
        return (list(texts[start : start + count]) for start in range(0, len(texts), count))

    def _open(self, texts: list[ForcedText]) -> None:
        for context in self._contexts:
            self._runner.close(context)
        tokens = sum(len(text.tokens) for text in (*texts, *self._texts[-1:]))
        self._runner.branch_budget = self._gates_kept * self.prompted.backbone.cache_bytes(tokens)
        self._texts = texts
        self._contexts = [
            self._runner.open(text.tokens, len(text.tokens), text.prompt_length) for text in texts
        ]
        for context, text in zip(self._contexts, texts, strict=True):
            context.focus, context.labels = text.focus, list(text.labels)
        self._intact = self._read(None)

    def _read(self, gate: Gate | None) -> torch.Tensor:
        pairs = zip(self._contexts, self._texts, strict=True)
        queries = [Query(context, gate, text.positions) for context, text in pairs]
        return self._runner.read(queries)[:, -1]


def _choice_at(text: ForcedText, position: int) -> TokenChoice:
    return TokenChoice(lambda: text.tokens[: position + 1], None, ())
