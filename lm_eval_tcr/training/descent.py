"""AdamW with a cosine schedule, whose steps come out the same after a stop."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError

MAX_GRADIENT_NORM = 1.0
Tensors = dict[str, torch.Tensor]


def clip_gradients(parameters: list[torch.Tensor], step: int, remedy: str) -> None:
    if not torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM).isfinite():
        raise TcrError(
            f"Training broke down at step {step + 1}: a gradient is not a finite number. "
            f"Try dtype=float32, or {remedy}."
        )


class Descent:
    def __init__(self, groups: list[dict[str, Any]], seed: int, remedy: str) -> None:
        """`groups` are AdamW's, each with its `params`, first `lr` and `weight_decay`.

        `remedy` is what the user can change if training breaks down.
        """
        self.parameters: list[torch.Tensor] = [p for group in groups for p in group["params"]]
        self._rates, self._seed = [group["lr"] for group in groups], seed
        self._remedy = remedy
        self._optimiser = torch.optim.AdamW([dict(group) for group in groups])

    def step(self, number: int, share_done: float, backward: Callable[[], float]) -> float:
        """`backward` adds one batch's gradients, and returns its loss."""
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * ((1 + math.cos(math.pi * share_done)) / 2)
        self._optimiser.zero_grad()
        device = self.parameters[0].device
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type), torch.enable_grad():
            torch.manual_seed(self._seed * 1_000_003 + number)  # For dropout.
            loss = backward()
        clip_gradients(self.parameters, number, self._remedy)
        self._optimiser.step()
        return loss

    def moments(self) -> Tensors:
        """Each name begins with a parameter's number."""
        state = self._optimiser.state_dict()["state"]
        return {f"{index}/{name}": t for index, own in state.items() for name, t in own.items()}

    def restore_moments(self, tensors: Tensors) -> None:
        """From those of `tensors` that `moments` gave."""
        state: dict[int, Tensors] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition("/")
            if index.isdigit():
                state.setdefault(int(index), {})[name] = tensor
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
