"""The one way to read or edit the heads' outputs, and the interventions that are built on it.

Each is a context manager, and acts on every forward pass inside its block: the model's, and
`Backbone.run`. A KV cache that was filled on one side of the block is not valid on the other.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Gate, Head

# From a layer's number and its heads' outputs, [batch, tokens, heads, head_dim], to the outputs
# that take their place. It must not change the given tensor.
Hook = Callable[[int, torch.Tensor], torch.Tensor]


@contextmanager
def hooked(layout: Layout, layers: Iterable[int], hook: Hook) -> Iterator[None]:
    """Calls `hook` in each of `layers`, before the output projection mixes the heads."""

    def before_projection(layer: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
        joined, attention = inputs[0], layout.attentions[layer]
        heads = joined.reshape(*joined.shape[:2], attention.heads, attention.head_dim)
        return (hook(layer, heads).reshape(joined.shape), *inputs[1:])

    with ExitStack() as stack:
        for layer in layers:
            if (projection := layout.output_projections[layer]) is None:
                continue
            handle = projection.register_forward_pre_hook(partial(before_projection, layer))
            stack.callback(handle.remove)
        yield


def gated(
    layout: Layout, layer: int, scales: torch.Tensor, offsets: torch.Tensor | None = None
) -> AbstractContextManager[None]:
    """One layer's heads become `scales * heads + offsets`. Both broadcast to the heads' shape."""

    def apply_gates(_: int, heads: torch.Tensor) -> torch.Tensor:
        heads = (heads * scales.to(heads.device)).to(heads.dtype)
        return heads if offsets is None else heads + offsets.to(heads)

    return hooked(layout, [layer], apply_gates)


def gate_applied(
    layout: Layout, gate: Gate, reach: Callable[[], int]
) -> AbstractContextManager[None]:
    """For the model's own `forward`. The gate acts on a pass's last `reach()` tokens.

    They are counted from the end, since Gemma-4's upper layers may see only the last ones.
    """
    scales, offsets = gate.scales, gate.offsets(layout.widths(gate))

    def apply_gate(layer: int, heads: torch.Tensor) -> torch.Tensor:
        places = [
            place for place in gate.by_layer[layer] if gate.heads[place].head < heads.shape[2]
        ]
        first = max(0, heads.shape[1] - reach())
        chosen = [gate.heads[place].head for place in places]
        factors = torch.tensor([scales[place] for place in places], device=heads.device)
        edited = (heads[:, first:, chosen] * factors[:, None]).to(heads.dtype)
        if offsets:
            edited = edited + heads.new_tensor([offsets[place] for place in places])
        heads = heads.clone()
        heads[:, first:, chosen] = edited
        return heads

    return hooked(layout, gate.by_layer, apply_gate)


def knocked_out(layout: Layout, head: Head | None) -> AbstractContextManager[None]:
    """The head's output is zero at every token. With None, the model stays intact."""
    if head is None:
        return nullcontext()
    count = layout.attentions[head.layer].heads
    return gated(layout, head.layer, (torch.arange(count) != head.head)[:, None])


def scaled(layout: Layout, scales: torch.Tensor) -> AbstractContextManager[None]:
    """Each head is multiplied by `scales[layer, head]`, and gradients reach `scales`.

    Tokens that the general engine reads again are left alone, as they are when a cache has them.
    """

    def multiply(layer: int, heads: torch.Tensor) -> torch.Tensor:
        edited, first = (
            heads * scales[layer, : heads.shape[2], None].to(heads),
            layout.tokens_reread,
        )
        return torch.cat([heads[:, :first], edited[:, first:]], 1) if first else edited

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
    layout.check_heads([head])
    with recorded(layout, [head.layer], range(len(tokens))) as outputs:
        layout.model(input_ids=layout.tensor([tokens]), use_cache=False)
    return outputs[head.layer][:, head.head].clone()
