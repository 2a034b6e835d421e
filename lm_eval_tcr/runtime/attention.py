"""Our attention, plugged into transformers as an attention implementation, and its arithmetic.

A pass lays the tokens of many texts end to end, so the linear layers never see padding. Only
attention has to tell the texts apart, and it keeps their KV caches itself: transformers' cache
classes, which change between releases, are not involved. span_attention.py takes the texts one by
one, and pooled_attention.py together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

IMPLEMENTATION = "tcr_packed"
_NOT_GIVEN = object()


class Options(NamedTuple):
    """What a layer says about its attention."""

    layer: int
    window: int | None
    scale: float
    softcap: float | None


# From a pass's queries, [tokens, heads, dim], and its fresh keys and values, [tokens, 2, kv heads,
# dim], to the heads' outputs, which have the queries' shape.
Attend = Callable[[torch.Tensor, torch.Tensor, Options], torch.Tensor]


def causal_mask(
    query_positions: torch.Tensor,
    key_positions: torch.Tensor,
    window: int | None,
    group: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The `group` query heads that share a key head attend as extra queries: no key is repeated."""
    latest = query_positions.repeat_interleave(group, dim=-1)[..., None]
    hidden = key_positions > latest
    if window:
        hidden |= key_positions <= latest - window
    return hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)


def masked_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    options: Options,
) -> torch.Tensor:
    scale, softcap = options.scale, options.softcap
    if softcap is None and mask is not None and mask.requires_grad:
        # The fused kernels give a mask no gradient, and torch's fallback is several times slower.
        return ((queries * scale) @ keys.mT + mask).softmax(-1) @ values
    if softcap is None:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = torch.tanh(queries @ keys.transpose(-1, -2) * (scale / softcap)) * softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tcr_attend: Attend,
    scaling: float | None = None,
    sliding_window: Any = _NOT_GIVEN,
    softcap: float | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    # In 16 bits, rounding could hide these from the check of the logits at load.
    if extra := [name for name, given in others.items() if isinstance(given, torch.Tensor)]:
        raise NotImplementedError(f"its attention takes `{extra[0]}`")
    if sliding_window is _NOT_GIVEN:
        sliding_window = None
        kinds = getattr(module.config, "layer_types", None)
        windowed = getattr(module.config, "sliding_window", None)
        if kinds[module.layer_idx] == "sliding_attention" if kinds else windowed:
            raise NotImplementedError("its attention is not told of its sliding window")
    options = Options(module.layer_idx, sliding_window, scaling or query.shape[-1] ** -0.5, softcap)
    fresh = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    return tcr_attend(query[0].transpose(0, 1), fresh, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
