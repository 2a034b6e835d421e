"""What the probe needs in order to be trained."""

from collections.abc import Iterable

import torch

from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.training.examples import Example


class TrainableProbe(Probe):
    decay, epochs, keeps_best, validation_texts = 0.1, 24, True, 2000

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.rate = 0.05 / width**0.5

    def standardise(self, examples: Iterable[Example]) -> None:
        """A few dimensions of a hidden state dwarf the rest."""
        count, sums = 0, torch.zeros(2, len(self.module.get_buffer("mean")), dtype=torch.float64)
        for example in examples:
            hidden = example.hidden.double()
            count, sums = count + len(hidden), sums + torch.stack([hidden, hidden**2]).sum(1)
        mean, square = sums / count
        spread = (square - mean**2).clamp(min=0).sqrt()
        self.module.get_buffer("mean").copy_(mean)
        self.module.get_buffer("spread").copy_(spread.clamp(min=0.1 * float(spread.mean()) or 1))

    def site_scores(self, example: Example) -> torch.Tensor:
        return self.of_states(example.hidden)
