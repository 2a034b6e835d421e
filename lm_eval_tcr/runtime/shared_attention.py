"""Attention for spans that begin with the same text, on a CPU.

Attention there is bound by reading keys and values. So all the spans' queries meet one copy of the
shared text in one call, each span then meets the rest of its text, and the softmaxes are merged.
"""

from dataclasses import dataclass

import torch

from lm_eval_tcr.runtime.caches import Span, common_length

SHORTEST_PREFIX = 64
# The public function doesn't return the log of the softmax's sum, which merging needs.
_flash = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)


@dataclass(frozen=True)
class Siblings:
    """Spans, by their place in a pass, whose caches agree on the first `length` positions."""

    members: list[int]
    length: int


def find_siblings(spans: list[Span]) -> list[Siblings]:
    groups: dict[object, list[int]] = {}
    for i, span in enumerate(spans):
        if _flash and _shareable(span) >= SHORTEST_PREFIX:
            groups.setdefault((span.gate, *span.context.tokens[:SHORTEST_PREFIX]), []).append(i)
    siblings = []
    for members in groups.values():
        if len(members) > 1:
            first = spans[members[0]].context.tokens
            lengths = (
                min(_shareable(spans[i]), common_length(first, spans[i].context.tokens))
                for i in members
            )
            siblings.append(Siblings(members, min(lengths)))
    return siblings


def _shareable(span: Span) -> int:
    """Under a gate on the response, the same tokens have other keys after another prompt."""
    on_response = span.gate is not None and span.gate.scope == "response"
    return min(span.start, span.context.response_from if on_response else span.context.shareable)


def attend_siblings(
    queries: list[torch.Tensor],
    histories: list[torch.Tensor],
    masks: list[torch.Tensor | None],
    shared_bias: torch.Tensor | None,
    length: int,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    """Histories are [2, 1, kv heads, positions, dim]; masks cover the positions from `length`."""
    assert _flash is not None
    keys, values = histories[0][:, :, :, :length].unbind()
    shared, shared_sums = _flash(
        torch.cat(queries, dim=2), keys, values, attn_mask=shared_bias, scale=scale
    )
    unshared = [
        _flash(query, *history[:, :, :, length:].unbind(), attn_mask=mask, scale=scale)
        for query, history, mask in zip(queries, histories, masks, strict=True)
    ]
    outputs, sums = (torch.cat(parts, dim=2) for parts in zip(*unshared, strict=True))
    weight = torch.sigmoid(shared_sums - sums)[..., None].to(outputs.dtype)
    return outputs.lerp_(shared, weight)[0].split([query.shape[2] for query in queries], dim=1)
