"""LoFiT (Yin et al., 2024), which first learns a vector of scales for every head.

It keeps the heads whose vectors have the largest norms, drops the scales, and learns offsets there.
"""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager

import peft
import torch

from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.hooks import hooked
from lm_eval_tcr.training.adapters import adapted, adapter_files, output_projection_name

SHARE_OF_HEADS = 0.03
_INITIAL_SPREAD = 0.001


class HeadVectors:
    """A vector v for each of `heads`. Its output z becomes (1 + v) * z if `scales`, else z + v."""

    def __init__(self, backbone: Backbone, heads: Sequence[Head], scales: bool, seed: int) -> None:
        self.heads, self._backbone, self._scales = list(heads), backbone, scales
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(len(heads), backbone.head_dim, generator=generator) * _INITIAL_SPREAD
        self.values = values.to(backbone.device).requires_grad_()
        self._rows_by_layer: dict[int, list[int]] = {}
        for row, head in enumerate(heads):
            self._rows_by_layer.setdefault(head.layer, []).append(row)

    def applied(self) -> AbstractContextManager[None]:
        return hooked(self._backbone, self._rows_by_layer, self._edit)

    def largest(self, count: int) -> list[Head]:
        order = self.values.detach().norm(dim=1).argsort(descending=True, stable=True)
        return [self.heads[row] for row in order[:count].tolist()]

    @torch.no_grad()
    def as_adapter(self) -> dict[str, bytes]:
        """W(z + v) is Wz + Wv, so offsets are a LoRA adapter with zero matrices and the bias Wv."""
        backbone = self._backbone
        biases = {}
        for layer in self._rows_by_layer:
            # By a call, since quantised weights can't be read. The zeros yield the layer's bias.
            offset = self._of_layer(layer).flatten().to(backbone.model.dtype)
            inputs = torch.stack([offset, torch.zeros_like(offset)])
            shifted, plain = backbone.output_projections[layer](inputs).float()
            biases[layer] = shifted - plain
        config = peft.LoraConfig(
            r=1,
            lora_alpha=1,
            lora_bias=True,
            target_modules=[output_projection_name(backbone)],
            layers_to_transform=sorted(biases),
            task_type="CAUSAL_LM",
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`lora_bias=True`")  # It is about merging.
            with adapted(backbone.model, config) as tuned:
                for name, weight in tuned.named_parameters():
                    if ".lora_" in name:
                        weight.zero_()
                projections = Backbone(tuned).output_projections
                for layer, bias in biases.items():
                    projections[layer].lora_B["default"].bias.copy_(bias)
                return adapter_files(tuned)

    def _of_layer(self, layer: int) -> torch.Tensor:
        """[heads, head_dim], with zeros for the heads that have no vector."""
        rows = self._rows_by_layer[layer]
        vectors = self.values.new_zeros(self._backbone.head_count, self._backbone.head_dim)
        vectors[[self.heads[row].head for row in rows]] = self.values[rows]
        return vectors

    def _edit(self, layer: int, heads: torch.Tensor) -> torch.Tensor:
        # In float32, since in 16 bits 1 + v would round to 1.
        vectors = self._of_layer(layer).to(heads.device)
        edited = heads * (1 + vectors) if self._scales else heads + vectors
        return edited.to(heads.dtype)
