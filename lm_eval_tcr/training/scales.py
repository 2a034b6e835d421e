"""Learns a factor for each head, by which `combine=rescale` multiplies it while the model answers.

A knockout is the factor 0 for one head.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.caches import Context
from lm_eval_tcr.runtime.hooks import scaled
from lm_eval_tcr.training.solutions import SolutionTrainer
from lm_eval_tcr.training.trainer import ParameterGroup

RATE = 0.04
BATCH_PROBLEMS = 3


class ScaleTrainer(SolutionTrainer):
    remedy = "--scales 0"
    if_out_of_memory = (
        "Training the heads' scales needs more memory. Use fewer hops, or --scales 0."
    )

    def __init__(self, prompted: PromptedModel, batches: Sequence[Sequence[Problem]]) -> None:
        backbone = prompted.backbone
        self.scales = torch.ones(backbone.layer_count, backbone.head_count, requires_grad=True)
        super().__init__(prompted, [ParameterGroup([self.scales], RATE)], batches)

    def intervention(self, contexts: Sequence[Context]) -> AbstractContextManager[None]:
        return scaled(self.backbone, self.scales)

    @torch.no_grad()
    def after_step(self) -> None:
        self.scales.clamp_(min=0)
