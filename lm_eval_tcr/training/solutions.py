"""Trains an intervention on the heads, by the cross-entropy of gold solutions.

The intervention acts on the response alone. So the intact model prefills each prompt, and no
gradient passes through it. The model's weights are frozen.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.caches import Context, Span
from lm_eval_tcr.runtime.memory import frozen_weights
from lm_eval_tcr.runtime.runner import Query, Runner
from lm_eval_tcr.training.trainer import ParameterGroup, Trainer

_WARM_UP_STEPS = 4
# The tokens of the responses that go forward and back together, unless one alone has more.
_TOKENS_AT_ONCE = 512


class SolutionTrainer(Trainer[Sequence[Problem]]):
    """The rate warms up briefly, and decays linearly. `losses` has each problem's, in nats.

    Each problem is asked in one of `styles`, drawn by its id, or else in the model's own style.
    """

    betas = (0.8, 0.98)
    # The message for a user whose gradients don't fit.
    if_out_of_memory: str
    # An intervention that acts on every token must also learn the one that ends a solution.
    learns_to_stop = False

    def __init__(
        self,
        prompted: PromptedModel,
        groups: Sequence[ParameterGroup],
        batches: Sequence[Sequence[Problem]],
        styles: Sequence[PromptStyle] = (),
    ) -> None:
        super().__init__(groups, batches, len(batches))
        self.prompted, self.backbone = prompted, prompted.backbone
        self._runner = Runner(self.backbone, kernels=prompted.kernels, work=prompted.decoder.work)
        self._styled = [prompted.in_style(style) for style in styles] or [prompted]
        # One prompt of each family and style stays cached, so that demonstrations are read once.
        self._cached_prompts: dict[tuple[str, PromptedModel], Context] = {}

    @abstractmethod
    def intervention(self, contexts: Sequence[Context]) -> AbstractContextManager[None]:
        """Applies the parameters to the pass in its block, as those of runtime/hooks.py do."""

    def prepare(self, context: Context, request: Request) -> None:
        """Adds to a text's context what the intervention needs to know of it."""

    def rate_factor(self) -> float:
        return min((self.step + 1) / _WARM_UP_STEPS, 1 - self.step / self.total)

    def backward(self, batch: Sequence[Problem]) -> list[float]:
        with self.prompted.decoder.evaluating():
            spans = self._prefill(batch)
            losses = [loss for group in _in_groups(spans) for loss in self._backward_of(group)]
        for problem, span in zip(batch, spans, strict=True):
            key = problem.family.name, self._asked_by(problem)
            cached = self._cached_prompts.setdefault(key, span.context)
            if cached is not span.context:
                self._runner.close(span.context, keep_as_donor=False)
        return losses

    def _asked_by(self, problem: Problem) -> PromptedModel:
        return self._styled[keyed_integer("style", problem.id) % len(self._styled)]

    def _prefill(self, problems: Sequence[Problem]) -> list[Span]:
        """Reads the prompts, and returns the positions that predict each solution."""
        spans, queries = [], []
        for problem in problems:
            prompted = self._asked_by(problem)
            request = prompted.request(problem)
            tokens = [*request.tokens, *prompted.solution_tokens(request, problem)]
            tokens += prompted.ending_tokens(request, problem) if self.learns_to_stop else []
            start, stop = len(request.tokens) - 1, len(tokens) - 1
            context = self._runner.open(tokens, start, len(request.tokens))
            self.prepare(context, request)
            queries.append(Query(context, None, [start - 1]))
            spans.append(Span(context, None, None, 0, start, stop, list(range(start, stop))))
        with self._runner.computing():
            self._runner.read(queries)
        return spans

    def _backward_of(self, spans: list[Span]) -> list[float]:
        backbone = self.backbone
        targets = [token for span in spans for token in span.context.tokens[span.start + 1 :]]
        contexts = [span.context for span in spans]
        with frozen_weights(backbone.model, self.if_out_of_memory), self.intervention(contexts):
            logits = backbone.logits(backbone.run(spans, frozenset())[:, -1])
            losses = F.cross_entropy(logits, backbone.tensor(targets), reduction="none")
            losses.sum().backward()
        return [float(part.sum()) for part in losses.detach().split(list(map(len, spans)))]


def _in_groups(spans: list[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = [[]]
    for span in spans:
        if groups[-1] and sum(map(len, groups[-1])) + len(span) > _TOKENS_AT_ONCE:
            groups.append([])
        groups[-1].append(span)
    return groups
