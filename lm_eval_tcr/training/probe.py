"""A linear selector on the model's own last hidden state (the paper's G.6, Exp2)."""

from collections.abc import Iterable

import torch

from lm_eval_tcr.decoding.steps import DecodingStep
from lm_eval_tcr.training.examples import Example


class Probe:
    decay, epochs, keeps_best, validation_texts = 0.1, 24, True, 2000

    def __init__(self, width: int, heads: int, digest: str = "") -> None:
        self.digest, self.rate = digest, 0.05 / width**0.5
        self.module = torch.nn.Module()
        self.module.weight = torch.nn.Parameter(torch.zeros(heads, width))
        self.module.bias = torch.nn.Parameter(torch.zeros(heads))
        self.module.register_buffer("mean", torch.zeros(width))
        self.module.register_buffer("spread", torch.ones(width))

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

    def scores(self, step: DecodingStep) -> list[float]:
        batch = step._batch
        if self not in batch.shared:
            batch.shared[self] = self.of_states(batch.hidden.float().cpu()).tolist()
        return batch.shared[self][step._index]

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def load(self, weights: dict[str, torch.Tensor]) -> None:
        self.module.load_state_dict(weights)

    def of_states(self, hidden: torch.Tensor) -> torch.Tensor:
        own = self.module.state_dict(keep_vars=True)
        return (hidden - own["mean"]) / own["spread"] @ own["weight"].T + own["bias"]
