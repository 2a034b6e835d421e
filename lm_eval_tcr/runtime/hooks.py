"""The one way to read or edit the heads' outputs, and the interventions that are built on it.

Each is a context manager, and acts on every forward pass inside its block: the model's, and
`Backbone.run`. A KV cache that was filled on one side of the block is not valid on the other.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Gate, Head, check_heads

# From a layer's number and its heads' outputs, [batch, tokens, heads, head_dim], to the outputs
# that take their place. It must not change the given tensor.
Hook = Callable[[int, torch.Tensor], torch.Tensor]


@contextmanager
def hooked(layout: Layout, layers: Iterable[int], hook: Hook) -> Iterator[None]:
    """Calls `hook` in each of `layers`, before the output projection mixes the heads."""

    def before_projection(layer: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
        heads = inputs[0].unflatten(-1, (-1, layout.head_dim))
        return (hook(layer, heads).flatten(-2), *inputs[1:])

    with ExitStack() as stack:
        for layer in layers:
            projection = layout.output_projections[layer]
            handle = projection.register_forward_pre_hook(partial(before_projection, layer))
            stack.callback(handle.remove)
        yield


def gated(layout: Layout, gates: Sequence[tuple[slice, Gate]]) -> AbstractContextManager[None]:
    """Each gate acts on its slice of a pass's tokens."""

    def apply_gates(layer: int, heads: torch.Tensor) -> torch.Tensor:
        heads = heads.clone()
        for tokens, gate in gates:
            if layer in gate.by_layer:
                _apply_in_place(gate, layer, heads[:, tokens])
        return heads

    return hooked(layout, {layer for _, gate in gates for layer in gate.by_layer}, apply_gates)


def knocked_out(layout: Layout, head: Head | None) -> AbstractContextManager[None]:
    """The head's output is zero at every token. With None, the model stays intact."""
    return gated(layout, [(slice(None), Gate(head))] if head else [])


def scaled(layout: Layout, scales: torch.Tensor) -> AbstractContextManager[None]:
    """Each head is multiplied by `scales[layer, head]`, and gradients reach `scales`."""

    def multiply(layer: int, heads: torch.Tensor) -> torch.Tensor:
        return heads * scales[layer, :, None].to(heads)

    return hooked(layout, range(layout.layer_count), multiply)


@contextmanager
def recorded(
    layout: Layout, layers: Iterable[int], positions: Sequence[int]
) -> Iterator[dict[int, torch.Tensor]]:
    """Yields a dict that a pass over one text fills, by layer: [positions, heads, head_dim]."""
    outputs = {}

    def record(layer: int, heads: torch.Tensor) -> torch.Tensor:
        outputs[layer] = heads[0, list(positions)]
        return heads

    with hooked(layout, layers, record):
        yield outputs


@torch.no_grad()
def head_outputs(layout: Layout, head: Head, tokens: list[int]) -> torch.Tensor:
    """What the gate of `head` would act on: [tokens, head_dim]."""
    check_heads([head], layout.layer_count, layout.head_count)
    with recorded(layout, [head.layer], range(len(tokens))) as outputs:
        layout.model(input_ids=layout.tensor([tokens]), use_cache=False)
    return outputs[head.layer][:, head.head].clone()


def _apply_in_place(gate: Gate, layer: int, heads: torch.Tensor) -> None:
    places = gate.by_layer[layer]
    if isinstance(gate.scale, tuple):
        heads.mul_(_factors(gate, heads.shape[-2], heads.device)[layer])
    else:
        for place in places:
            heads.select(-2, gate.heads[place].head).mul_(gate.scale)
    if gate.offset is not None:
        offsets = _offsets(gate, heads.dtype, heads.device)
        for place in places:
            heads.select(-2, gate.heads[place].head).add_(offsets[place])


@lru_cache(maxsize=16)
def _factors(gate: Gate, head_count: int, device: torch.device) -> torch.Tensor:
    """[layers, heads, 1], so that one kernel scales all of a layer's heads."""
    factors = torch.ones(max(gate.by_layer) + 1, head_count)
    layers, heads = torch.tensor(gate.heads).T
    factors[layers, heads] = torch.tensor(gate.scale)
    return factors[..., None].to(device)


@lru_cache(maxsize=16)
def _offsets(gate: Gate, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[the gate's heads, head_dim]"""
    return torch.tensor(gate.offset, dtype=dtype, device=device).view(len(gate.heads), -1)
