"""The residual stream, taken apart into what each head adds to it (the paper's Eq. 1)."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.hooks import recorded

_ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_PRECISION_ROUNDING = 0.05


class Residuals(NamedTuple):
    """At one position, in float32."""

    states: torch.Tensor  # [layers + 1, hidden]: entering each layer, and leaving the last
    middles: torch.Tensor  # [layers, hidden]: after attention
    heads: torch.Tensor  # [layers, heads, hidden]


@torch.no_grad()
def residuals_at(layout: Layout, tokens: list[int], positions: list[int]) -> list[Residuals]:
    """From one call of the model's `forward`. Refuses a model whose heads don't add up."""
    layers = range(layout.layer_count)
    before_mlps = [layout.norms_after_attention(index)[1] for index in layers]
    if None in (*before_mlps, layout.norm) or not layout.is_uniform:
        raise _not_additive(layout)
    stream: dict[torch.nn.Module, torch.Tensor] = {}

    def record_input(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        stream[module] = inputs[0][0, positions].float().cpu()

    with ExitStack() as stack, recorded(layout, layers, positions) as outputs:
        for module in (*layout.layers, layout.norm, *before_mlps):
            stack.enter_context(module.register_forward_pre_hook(record_input))
        inputs, last = (
            layout.tensor([tokens[: max(positions) + 1]]),
            positions.index(max(positions)),
        )
        logits = layout.model(input_ids=inputs, use_cache=False, logits_to_keep=1).logits[0, -1]

    states = torch.stack([stream[module] for module in (*layout.layers, layout.norm)], 1)
    middles = torch.stack([stream[module] for module in before_mlps], 1)
    parts = [_contributions(layout, index, outputs[index].flatten(-2)) for index in layers]
    heads, biases = (torch.stack(column, 1) for column in zip(*parts, strict=True))
    if getattr(layout.config, "use_parallel_residual", False):
        # GPT-NeoX's MLP reads the layer's input, so the stream never stands after attention alone.
        middles = middles + heads.sum(2) + biases
    gap = (states[:, :-1] + heads.sum(2) + biases - middles).norm(dim=-1)
    size = states[:, :-1].norm(dim=-1) + middles.norm(dim=-1)
    rounding = _ROUNDING.get(layout.model.dtype, _HALF_PRECISION_ROUNDING)
    if (gap > size * rounding).any():
        raise _not_additive(layout)
    final = layout.norm(states[last, -1].to(layout.device, layout.model.dtype))
    if (layout.capped(layout.unembed(final)) - logits).norm() > logits.float().norm() * rounding:
        raise _not_additive(layout)
    return list(map(Residuals, states, middles, heads))


def _contributions(
    layout: Layout, index: int, joined_heads: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """[positions, heads, hidden], and the projection's bias, which is no head's.

    Calling the projection, rather than slicing its weight, serves adapters and quantised layers.
    """
    count = layout.head_count
    masks = torch.eye(count + 1, count).repeat_interleave(layout.head_dim, 1).to(joined_heads)
    outputs = layout.output_projections[index](joined_heads[:, None] * masks).float()
    outputs[:, :-1] -= outputs[:, -1:]
    norm, _ = layout.norms_after_attention(index)
    if norm is not None:
        # Gemma-2 normalises the sum. With the norm's scale held fixed, the shares still add up.
        whole = outputs.sum(1, keepdim=True)
        spread = (whole.square().mean(-1, keepdim=True) + layout.config.rms_norm_eps).sqrt()
        outputs = outputs / spread * norm(torch.ones_like(whole))
    return outputs[:, :-1].cpu(), outputs[:, -1].cpu()


def _not_additive(layout: Layout) -> TcrError:
    return TcrError(
        f"In {type(layout.model).__name__} the heads' outputs don't add up to a residual stream "
        "that the final norm unembeds, so the logit lens would mislead. "
        "`tcr fit --stage locate` still scans its heads."
    )
