"""Factors on heads as a LoRA on the output projection, and its files in peft's format.

A picks the heads' inputs, and B is their columns of the projection times the factor less one.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Head

SCALES_ADAPTER = "scales-everywhere"


def knockout_name(head: Head) -> str:
    return f"knockout-{head.layer}-{head.head}"


@dataclass(frozen=True)
class Adapter:
    """`matrices` has A, [rank, inputs], and B, [outputs, rank], by layer. Alpha is the rank."""

    rank: int
    matrices: dict[int, tuple[torch.Tensor, torch.Tensor]]

    @classmethod
    def of(cls, layout: Layout, factors: Mapping[Head, float]) -> "Adapter":
        matrices = {}
        for layer in sorted({head.layer for head in factors}):
            _, projection, heads, width = layout.attentions[layer]
            by_head = [factors.get(Head(layer, head), 1.0) for head in range(heads)]
            change = torch.tensor(by_head).repeat_interleave(width) - 1
            if len(picked := change.nonzero()[:, 0]):
                picker = torch.nn.functional.one_hot(picked, len(change)).float()
                matrices[layer] = picker, _weight(projection)[:, picked] * change[picked]
        # Servers take one rank for a whole adapter.
        rank, pad = max((len(a) for a, _ in matrices.values()), default=0), torch.nn.functional.pad
        for layer, (a, b) in matrices.items():
            matrices[layer] = pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))
        return cls(rank, matrices)

    def peft_files(self, layout: Layout, model_name: str) -> dict[str, bytes]:
        names = {module: name for name, module in layout.model.named_modules()}
        projections = {layer: layout.output_projections[layer] for layer in self.matrices}
        tensors = {
            f"base_model.model.{names[projections[layer]]}.lora_{side}.weight": matrix.contiguous()
            for layer, pair in self.matrices.items()
            for side, matrix in zip("AB", pair, strict=True)
        }
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model_name,
            "r": self.rank,
            "lora_alpha": self.rank,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": [names[projection] for projection in projections.values()],
            "fan_in_fan_out": any(isinstance(module, Conv1D) for module in projections.values()),
            "inference_mode": True,
        }
        return {
            "adapter_config.json": (json.dumps(config, indent=1) + "\n").encode(),
            "adapter_model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        }


def _weight(projection: torch.nn.Linear | Conv1D) -> torch.Tensor:
    """[outputs, inputs], in float32."""
    weight = projection.weight.detach().to("cpu", torch.float32)
    return weight.T if isinstance(projection, Conv1D) else weight
