"""Attention that takes a pass's spans one by one, and reads each KV cache where it lies.

It needs no pool, takes any window or soft cap, and gradients pass through it.
"""

import torch

from lm_eval_tcr.runtime.attention import Options, causal_mask, masked_attention
from lm_eval_tcr.runtime.caches import Span, focus_of
from lm_eval_tcr.runtime.focus import BiasLookup


class SpanAttention:
    """Keeps the masks that a pass's layers share."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans, self._lengths = spans, list(map(len, spans))
        self._focus = focus_of(spans)
        self._masks: dict[tuple[object, ...], tuple[torch.Tensor | None, BiasLookup | None]] = {}

    def __call__(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        key_heads, lengths, window = fresh.shape[2], self._lengths, options.window
        group = query.shape[1] // key_heads
        table = self._focus.table(options.layer, key_heads).to(query) if self._focus else None
        # [1, kv heads, tokens * group, dim]
        grouped = query.unflatten(1, (key_heads, group)).transpose(0, 1).flatten(1, 2)[None]
        queries, outputs = grouped.split([length * group for length in lengths], dim=2), []
        for span, asking, piece in zip(self._spans, queries, fresh.split(lengths), strict=True):
            history = _history(span, options.layer, piece)[span.first_seen(window) :]
            keys, values = history.permute(1, 2, 0, 3)[:, None].unbind()
            if (kind := (span, window, query.device)) not in self._masks:
                self._masks[kind] = _mask_and_bias(span, window, group, query)
            mask, bias = self._masks[kind]
            if bias:
                assert table is not None
                mask = bias(table)[None] if mask is None else bias(table)[None].add_(mask)
            outputs.append(masked_attention(asking, keys, values, mask, options)[0])
        return torch.cat(outputs, dim=1).unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)

    def save_residuals(self, layer: int, hidden: torch.Tensor) -> None:
        for span, piece in zip(self._spans, hidden.split(self._lengths), strict=True):
            if span.gate is None:
                trunk = span.context.trunk
                trunk.reserve(trunk.residuals, layer, hidden)[span.start : span.stop] = piece


def _mask_and_bias(
    span: Span, window: int | None, group: int, query: torch.Tensor
) -> tuple[torch.Tensor | None, BiasLookup | None]:
    first, mask, bias = span.first_seen(window), None, None
    if len(span) > 1:
        positions = torch.arange(first, span.stop, device=query.device)
        mask = causal_mask(positions[-len(span) :], positions, window, group, query.dtype)
    if span.is_biased:
        bias = BiasLookup([(span.labels(span.start), span.labels(first))], query.device)
    return mask, bias


def _history(span: Span, layer: int, fresh: torch.Tensor) -> torch.Tensor:
    """Keys and values of positions 0 to `span.stop`, with the fresh ones cached on the way."""
    if span.cache is None:
        return torch.cat([span.context.trunk.keys_values[layer][: span.start], fresh])
    stored = span.cache.reserve(span.cache.keys_values, layer, fresh)
    stored[span.start : span.stop] = fresh
    return stored[: span.stop]
