"""Learns a factor for each head, by which `combine=rescale` multiplies it while the model answers.

A knockout is the factor 0 for one head. The factors act on the response alone, so a prompt is read
once by the intact model, and no gradient passes through it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.scans import only_gates_learn
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.caches import Context, Span
from lm_eval_tcr.runtime.runner import Query, Runner
from lm_eval_tcr.training.descent import clip_gradients

RATE = 0.04
BATCH_PROBLEMS = 3
# The tokens of the responses that go forward and back together, unless one alone has more.
_TOKENS_AT_ONCE = 512
_WARM_UP_STEPS = 4


class ScaleTraining:
    """Adam on the cross-entropy of gold solutions, with a rate that falls to 0 at `steps`."""

    def __init__(self, prompted: PromptedModel, steps: int) -> None:
        self._prompted, self._steps = prompted, steps
        backbone = prompted.backbone
        self.scales = torch.ones(backbone.layer_count, backbone.head_count, requires_grad=True)
        self._optimiser = torch.optim.Adam([self.scales], betas=(0.8, 0.98))
        self._runner = Runner(backbone, kernels=prompted.kernels, work=prompted.decoder.work)
        # One prompt of each family stays open, and lends its demonstrations to the others.
        self._donors: dict[str, Context] = {}

    def step(self, number: int, problems: Sequence[Problem]) -> list[float]:
        """Takes step `number`, from 0, and returns each problem's loss before it, in nats."""
        self._optimiser.zero_grad()
        losses = self.add_gradients(problems)
        # One problem with many errors must not undo what the others taught.
        clip_gradients([self.scales], number, "--scales 0")
        share = min((number + 1) / _WARM_UP_STEPS, 1 - number / self._steps)
        self._optimiser.param_groups[0]["lr"] = RATE * share
        self._optimiser.step()
        with torch.no_grad():
            self.scales.clamp_(min=0)
        return losses

    def add_gradients(self, problems: Sequence[Problem]) -> list[float]:
        groups: list[list[Span]] = [[]]
        with self._prompted.decoder.evaluating():
            spans = self._after_prompts(problems)
            for span in spans:
                if groups[-1] and sum(map(len, [*groups[-1], span])) > _TOKENS_AT_ONCE:
                    groups.append([])
                groups[-1].append(span)
            losses = [loss for group in groups for loss in self._forward_and_back(group)]
        for problem, span in zip(problems, spans, strict=True):
            if self._donors.setdefault(problem.family.name, span.context) is not span.context:
                self._runner.close(span.context, keep_as_donor=False)
        return losses

    def state(self) -> dict[str, torch.Tensor]:
        return {"scales": self.scales.detach().clone()} | self._optimiser.state[self.scales]

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        with torch.no_grad():
            self.scales.copy_(state["scales"])
        self._optimiser.state[self.scales] = {k: v for k, v in state.items() if k != "scales"}

    def _after_prompts(self, problems: Sequence[Problem]) -> list[Span]:
        """Reads the prompts, and returns the positions that predict each solution."""
        spans, queries = [], []
        for problem in problems:
            request = self._prompted.request(problem)
            tokens = [*request.tokens, *self._prompted.solution_tokens(request, problem)]
            start, stop = len(request.tokens) - 1, len(tokens) - 1
            context = self._runner.open(tokens, start)
            queries.append(Query(context, None, [start - 1]))
            spans.append(Span(context, None, None, 0, start, stop, list(range(start, stop))))
        with self._runner.computing():
            self._runner.read(queries)
        return spans

    def _forward_and_back(self, spans: list[Span]) -> list[float]:
        backbone = self._prompted.backbone
        targets = [token for span in spans for token in span.context.tokens[span.start + 1 :]]
        wanted = torch.tensor(targets, device=backbone.device)
        advice = "Training the heads' scales needs more memory. Use fewer hops, or --scales 0."
        with only_gates_learn(backbone.model, advice), backbone.scaled(self.scales):
            logits = backbone.logits(backbone.run(spans, frozenset())[:, -1])
            losses = F.cross_entropy(logits, wanted, reduction="none")
            losses.sum().backward()
        return [float(own.sum()) for own in losses.detach().split(list(map(len, spans)))]
