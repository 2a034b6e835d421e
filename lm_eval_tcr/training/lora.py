"""What the LoRA selector needs in order to be trained."""

import torch

from lm_eval_tcr.correction.lora_selector import LoraSelector
from lm_eval_tcr.training.examples import Example


class TrainableLoraSelector(LoraSelector):
    rate, decay, epochs, keeps_best, validation_texts = 1e-4, 0.0, 3, False, 32

    def site_scores(self, example: Example) -> torch.Tensor:
        trajectory = example.trajectory
        pieces = trajectory.pieces[: trajectory.sites[-1].index]
        tokens, ends = self.tokens(trajectory.question, pieces)
        return self.read_afresh(tokens, [ends[site.index] - 1 for site in trajectory.sites])
