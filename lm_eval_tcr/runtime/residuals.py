"""The residual stream, taken apart into what each head adds to it (the paper's Eq. 1)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head

_ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_PRECISION_ROUNDING = 0.05


class Residuals(NamedTuple):
    """At one position, in float32."""

    states: torch.Tensor  # [layers + 1, hidden]: entering each layer, and leaving the last
    middles: torch.Tensor  # [layers, hidden]: after attention
    heads: torch.Tensor  # [layers, heads, hidden]


@contextmanager
def knocked_out(backbone: Backbone, head: Head | None) -> Iterator[None]:
    """Every pass in the block lacks the head. No cache may live across the block's edge."""

    def zero(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        assert head is not None
        heads = inputs[0].unflatten(-1, (-1, backbone.head_dim)).clone()
        heads[..., head.head, :] = 0
        return (heads.flatten(-2), *inputs[1:])

    with backbone.hooked(head.layer if head else 0, zero if head else None):
        yield


@torch.no_grad()
def residuals_at(backbone: Backbone, tokens: list[int], positions: list[int]) -> list[Residuals]:
    """From one pass of the model's own. Refuses a model whose heads don't add up."""
    seen: dict[tuple[str, int], torch.Tensor] = {}

    def keep(key: tuple[str, int], _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        seen[key] = inputs[0][0, positions]

    watched = {("state", backbone.layer_count): backbone.norm}
    for index, layer in enumerate(backbone.layers):
        after = getattr(layer, "pre_feedforward_layernorm", None)
        after = after or getattr(layer, "post_attention_layernorm", None)
        if after is None:
            raise _not_additive(backbone)
        watched |= {("state", index): layer, ("middle", index): after}
        watched["heads", index] = layer.self_attn.o_proj
    with ExitStack() as stack:
        for key, module in watched.items():
            stack.enter_context(module.register_forward_pre_hook(partial(keep, key)))
        inputs = torch.tensor([tokens], device=backbone.device)
        backbone.model(input_ids=inputs, use_cache=False, logits_to_keep=1)

    def stacked(name: str, count: int) -> torch.Tensor:
        return torch.stack([seen[name, index].float().cpu() for index in range(count)], 1)

    count = backbone.layer_count
    states, middles = stacked("state", count + 1), stacked("middle", count)
    parts = [_contributions(backbone, index, seen["heads", index]) for index in range(count)]
    heads, biases = (torch.stack(column, 1) for column in zip(*parts, strict=True))
    gap = (states[:, :-1] + heads.sum(2) + biases - middles).norm(dim=-1)
    size = states[:, :-1].norm(dim=-1) + middles.norm(dim=-1)
    if (gap > size * _ROUNDING.get(backbone.model.dtype, _HALF_PRECISION_ROUNDING)).any():
        raise _not_additive(backbone)
    return [Residuals(*own) for own in zip(states, middles, heads, strict=True)]


def _contributions(
    backbone: Backbone, index: int, mixed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """[positions, heads, hidden], and the projection's bias, which is no head's.

    Calling the projection, rather than slicing its weight, serves adapters and quantised layers.
    """
    layer, count = backbone.layers[index], backbone.head_count
    masks = torch.eye(count + 1, count).repeat_interleave(backbone.head_dim, 1).to(mixed)
    outputs = layer.self_attn.o_proj(mixed[:, None] * masks).float()
    outputs[:, :-1] -= outputs[:, -1:]
    if hasattr(layer, "pre_feedforward_layernorm"):
        # Gemma-2 normalises the sum. With the norm's scale held fixed, the shares still add up.
        norm, whole = layer.post_attention_layernorm, outputs.sum(1, keepdim=True)
        spread = (whole.square().mean(-1, keepdim=True) + backbone.config.rms_norm_eps).sqrt()
        outputs = outputs / spread * norm(torch.ones_like(whole))
    return outputs[:, :-1].cpu(), outputs[:, -1].cpu()


def _not_additive(backbone: Backbone) -> TcrError:
    return TcrError(
        f"In {type(backbone.model).__name__} the heads' outputs don't add up to the residual "
        "stream, so the logit lens would mislead. `tcr fit --stage locate` still scans its heads."
    )
