"""What a sceptic would try in place of focus. Each gives the likeliest tokens of a gold solution.

Those that train get focus's problems, prompts, optimizer, schedule and skipped positions. Like
focus, they act on the response alone.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import ForcedText, TeacherForcing
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import label_text
from lm_eval_tcr.pipelines.fit.focus_stage import training_styles
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Family, Problem
from lm_eval_tcr.problems.items import find_items
from lm_eval_tcr.problems.prompts import plain_prompt
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.focus import Focus
from lm_eval_tcr.runtime.hooks import hooked
from lm_eval_tcr.training.focus import FocusTrainer, skip_positions
from lm_eval_tcr.training.lofit import SHARE_OF_HEADS
from lm_eval_tcr.training.scales import RATE as SCALES_RATE
from lm_eval_tcr.training.solutions import SolutionTrainer
from lm_eval_tcr.training.trainer import ParameterGroup

Batches = Sequence[Sequence[Problem]]
Likeliest = Callable[[Problem], list[int]]
LOFIT_RATES, LOFIT_L1 = (0.005, 0.01), 0.001
LORA_RANK, LORA_RATE = 8, 0.001


@dataclass(frozen=True)
class Study:
    prompted: PromptedModel
    work: StageRunner
    batches: Batches
    # Multiplies the rates of the scales, LoFiT and LoRA, so that they can be tuned on validation.
    rate: float

    @property
    def styles(self) -> list[PromptStyle]:
        return training_styles(self.prompted, self.batches[0][0])


def forced(prompted: PromptedModel, focus: Focus | None = None) -> Likeliest:
    forcing = TeacherForcing(prompted)

    def likeliest(problem: Problem) -> list[int]:
        request = prompted.request(problem)
        solution = prompted.solution_tokens(request, problem)
        labels = label_text(request, prompted.vocabulary, solution) if focus else []
        text = ForcedText.predicting(request.tokens, solution)._replace(focus=focus, labels=labels)
        return forcing.likeliest([text], forcing.states([text], [None])[0])

    return likeliest


def _read_whole(family: Family, question: str) -> Problem:
    problem = family.read(question)
    assert problem is not None
    return problem


def _numbered(problem: Problem) -> Problem:
    """Each item gets the number that its step is written with."""
    steps = [step for step in problem.trace if step.stage == problem.family.grammar.loop]
    question = problem.question
    for item in reversed(find_items(problem.family, question) or []):
        at = item.stop - len(question[item.start : item.stop].lstrip())
        question = f"{question[:at]}({steps[item.number - 1].number}) {question[at:]}"
    return replace(problem, question=question)


class NumberedItems(PromptStyle):
    def text(self, tokenizer: Any, question: str, family: Family | None) -> str:
        assert family is not None
        shown = map(_numbered, family.demonstrations(self.demonstrations))
        return plain_prompt(shown, _numbered(_read_whole(family, question)).question)


class MatchingDemonstrations(PromptStyle):
    def text(self, tokenizer: Any, question: str, family: Family | None) -> str:
        assert family is not None
        hops = _read_whole(family, question).hops
        return plain_prompt(family.problems(hops, self.demonstrations, "demo"), question)


class OneBiasTrainer(FocusTrainer):
    """All heads use the first head's biases. Each still has its own scale."""

    def focus(self) -> Focus:
        each = super().focus()
        return Focus(each.biases[:1, :1].expand_as(each.biases), each.scales)


def trained_focus(kind: type[FocusTrainer], study: Study) -> Likeliest:
    trainer = kind(study.prompted, study.batches, study.styles)
    trainer.run(study.work, kind.__name__, "Training")
    with torch.no_grad():
        return forced(study.prompted, trainer.focus())


class EditTrainer(SolutionTrainer):
    """`edit(first)` acts on a pass's tokens from `first` on."""

    remedy, if_out_of_memory, learns_to_stop = "a lower --rate", "Use fewer hops.", True

    def __init__(
        self,
        study: Study,
        name: str,
        group: ParameterGroup,
        edit: Callable[[int], AbstractContextManager[None]],
        penalty: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        groups = [group._replace(rate=group.rate * study.rate)]
        super().__init__(study.prompted, groups, study.batches, study.styles)
        self._edit, self._penalty = edit, penalty
        self.run(study.work, f"{name}-{study.rate}", "Training")

    def intervention(self, contexts: Sequence[Context]) -> AbstractContextManager[None]:
        skip_positions(self.backbone, contexts, random.Random(self.step))
        return self._edit(0)

    def backward(self, batch: Sequence[Problem]) -> list[float]:
        if self._penalty:
            self._penalty().backward()
        return super().backward(batch)

    @torch.no_grad()
    def likeliest(self, problem: Problem) -> list[int]:
        request = self.prompted.request(problem)
        solution = self.prompted.solution_tokens(request, problem)
        text = ForcedText.predicting(request.tokens, solution)
        with self._edit(text.positions[0]):
            return self.backbone.uncached_logits(text.tokens, text.positions).argmax(1).tolist()


def _from(first: int, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    return torch.cat([before[:, :first], after[:, first:].to(before)], dim=1)


def _on_heads(
    study: Study, change: Callable[[int, torch.Tensor], torch.Tensor]
) -> Callable[[int], AbstractContextManager[None]]:
    backbone = study.prompted.backbone
    layers = range(backbone.layer_count)
    return lambda first: hooked(backbone, layers, lambda n, z: _from(first, z, change(n, z)))


def _zeros(study: Study, width: int) -> torch.Tensor:
    backbone = study.prompted.backbone
    shape = backbone.layer_count, backbone.head_count, width
    return torch.zeros(shape, device=backbone.device, requires_grad=True)


def scales(study: Study) -> Likeliest:
    change = _zeros(study, 1)
    edit = _on_heads(study, lambda layer, z: z * (1 + change[layer]))
    return EditTrainer(study, "scales", ParameterGroup([change], SCALES_RATE / 2), edit).likeliest


def lofit(study: Study) -> Likeliest:
    """Vectors of scales choose the heads, and are then dropped for offsets in those heads."""
    vectors, offsets = (_zeros(study, study.prompted.backbone.head_dim) for _ in range(2))
    edit = _on_heads(study, lambda layer, z: z * (1 + vectors[layer]))
    group = ParameterGroup([vectors], LOFIT_RATES[0])
    EditTrainer(study, "lofit-scales", group, edit, lambda: LOFIT_L1 * vectors.abs().sum())
    norms = vectors.detach().norm(dim=2, keepdim=True)
    kept = norms >= norms.quantile(1 - SHARE_OF_HEADS)
    edit = _on_heads(study, lambda layer, z: z + offsets[layer] * kept[layer])
    return EditTrainer(study, "lofit", ParameterGroup([offsets], LOFIT_RATES[1]), edit).likeliest


def lora(study: Study) -> Likeliest:
    """On every attention projection. Not peft's, which can't leave the prompt alone."""
    backbone, generator = study.prompted.backbone, torch.Generator().manual_seed(0)
    factors = {}
    for layer in backbone.layers:
        for module in layer.self_attn.children():
            if isinstance(module, torch.nn.Linear):
                down = torch.randn(module.in_features, LORA_RANK, generator=generator)
                pair = down / module.in_features**0.5, torch.zeros(LORA_RANK, module.out_features)
                factors[module] = [part.to(backbone.device).requires_grad_() for part in pair]

    def adapt(first: int, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        down, up = factors[module]
        return _from(first, output, output + inputs[0].float() @ down @ up)

    @contextmanager
    def edit(first: int) -> Iterator[None]:
        with ExitStack() as stack:
            for module in factors:
                stack.enter_context(module.register_forward_hook(partial(adapt, first)))
            yield

    group = ParameterGroup([part for pair in factors.values() for part in pair], LORA_RATE)
    return EditTrainer(study, "lora", group, edit).likeliest


METHODS: dict[str, Callable[[Study], Likeliest]] = {
    "focus": partial(trained_focus, FocusTrainer),
    "plain": lambda study: forced(study.prompted),
    "numbered": lambda study: forced(study.prompted.in_style(NumberedItems())),
    "matching": lambda study: forced(study.prompted.in_style(MatchingDemonstrations())),
    "one-bias": partial(trained_focus, OneBiasTrainer),
    "scales": scales,
    "lofit": lofit,
    "lora": lora,
}
