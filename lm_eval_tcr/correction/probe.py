"""A linear selector on the model's own last hidden state (the paper's G.6, Exp2)."""

import torch

from lm_eval_tcr.decoding.step import StepSource


class Probe:
    def __init__(self, width: int, heads: int) -> None:
        self.module = torch.nn.Module()
        self.module.weight = torch.nn.Parameter(torch.zeros(heads, width))
        self.module.bias = torch.nn.Parameter(torch.zeros(heads))
        self.module.register_buffer("mean", torch.zeros(width))
        self.module.register_buffer("spread", torch.ones(width))

    def scores(self, step: StepSource) -> list[float]:
        batch = step.batch
        if self not in batch.shared:
            batch.shared[self] = self.of_states(batch.hidden.float().cpu()).tolist()
        return batch.shared[self][step.offset]

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def load(self, weights: dict[str, torch.Tensor]) -> None:
        self.module.load_state_dict(weights)

    def of_states(self, hidden: torch.Tensor) -> torch.Tensor:
        weights = self.module.state_dict(keep_vars=True)
        standardised = (hidden - weights["mean"]) / weights["spread"]
        return standardised @ weights["weight"].T + weights["bias"]
