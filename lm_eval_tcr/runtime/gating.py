"""A pass's gates, and the scales of focus, as tensors that are indexed by token."""

from functools import lru_cache

import numpy as np
import torch

from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.caches import Span, focus_of
from lm_eval_tcr.runtime.focus import is_focused
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.runtime.memory import upload


class Gating:
    def __init__(self, layout: Layout, spans: list[Span]) -> None:
        numbers: dict[Gate | None, int] = {}
        by_span = [numbers.setdefault(span.gate, len(numbers)) for span in spans]
        gates, focus, device = [gate for gate in numbers if gate], focus_of(spans), layout.device
        self._scaled = {layer for gate in gates for layer in gate.by_layer}
        self._shifted = {layer for gate in gates if gate.offset for layer in gate.by_layer}
        if not gates and not focus:
            return
        shape = layout.layer_count, layout.head_count
        self._gate_of = upload(np.repeat(by_span, list(map(len, spans))), device)
        # [layers, tokens, heads]
        scales = torch.stack([_scales(gate, shape, device) for gate in numbers], 1)
        scales = scales[:, self._gate_of]
        if focus:
            labels = upload(np.concatenate([span.labels(span.start) for span in spans]), device)
            factors = focus.scales.to(device)[:, None]
            scales = scales * torch.where(is_focused(labels)[:, None], factors, 1)
            self._scaled = set(range(layout.layer_count))
        self._scales = scales[:, None, :, :, None].unbind()
        if self._shifted:
            tables = [_offsets(gate, (*shape, layout.head_dim), device) for gate in numbers]
            self._offsets = torch.stack(tables, 1)

    def at(self, layer: int, count: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The scales and offsets of the first `count` tokens, or None where no gate has any."""
        scales = self._scales[layer][:, :count] if layer in self._scaled else None
        is_shifted = layer in self._shifted
        return scales, self._offsets[layer][self._gate_of[None, :count]] if is_shifted else None


@lru_cache(maxsize=64)
def _scales(gate: Gate | None, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    scales = np.ones(shape, dtype=np.float32)
    if gate:
        scales[tuple(np.array(gate.heads).T)] = gate.scale
    return upload(scales, device)


@lru_cache(maxsize=16)
def _offsets(gate: Gate | None, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    offsets = np.zeros(shape, dtype=np.float32)
    if gate and gate.offset:
        offsets[tuple(np.array(gate.heads).T)] = np.reshape(gate.offset, (len(gate.heads), -1))
    return upload(offsets, device)
