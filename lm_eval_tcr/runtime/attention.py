"""Attention over packed spans, plugged into transformers as an attention implementation.

A pass lays the tokens of many texts end to end, so the linear layers never see padding. Only
attention has to tell the texts apart, and it keeps their caches itself: transformers' cache
classes, which change between releases, are not involved.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.shared_attention import attend_siblings, find_siblings

IMPLEMENTATION = "tcr_packed"
# Spans up to this length attend in one padded call on an accelerator, where launches cost most.
SHORT_SPAN = 32
_NOT_GIVEN = object()


class Packing:
    """The spans that have joined a pass, and the masks that its layers share."""

    def __init__(self, spans: list[Span], padded: bool) -> None:
        self.spans = spans
        self.bounds = list(accumulate(map(len, spans), initial=0))
        self.padded = [i for i, span in enumerate(spans) if padded and len(span) <= SHORT_SPAN]
        # No gradient passes through the sums by which the siblings' softmaxes are merged.
        self.siblings = [] if padded or torch.is_grad_enabled() else find_siblings(spans)
        self._plans: dict[tuple[Any, ...], Any] = {}

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        fresh: torch.Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> torch.Tensor:
        """`query` is [kv heads, tokens, group, dim]; `fresh` is [tokens, 2, kv heads, dim]."""
        lengths = [len(span) for span in self.spans]
        histories = [
            _history(span, layer, own)
            for span, own in zip(self.spans, fresh.split(lengths), strict=True)
        ]
        outputs: dict[int, torch.Tensor] = {}
        if self.padded:
            outputs = self._attend_padded(query, histories, window, scale, softcap)
        queries = query.flatten(1, 2)[None].split([n * query.shape[2] for n in lengths], dim=2)
        for siblings in self.siblings if window is None and softcap is None else ():
            members, length = siblings.members, siblings.length
            results = attend_siblings(
                [queries[i] for i in members],
                [_by_head(histories[i]) for i in members],
                [self._span_mask(i, length, None, query) for i in members],
                length,
                scale,
            )
            outputs.update(zip(members, results, strict=True))
        for i, span in enumerate(self.spans):
            if i not in outputs:
                first = max(0, span.start - window + 1) if window else 0
                keys, values = _by_head(histories[i][first:]).unbind()
                mask = self._span_mask(i, first, window, query)
                outputs[i] = _attention(queries[i], keys, values, mask, scale, softcap)[0]
        return torch.cat([outputs[i] for i in range(len(self.spans))], dim=1).view(query.shape)

    def _span_mask(
        self, i: int, first: int, window: int | None, query: torch.Tensor
    ) -> torch.Tensor | None:
        span = self.spans[i]
        if len(span) == 1:
            return None
        key = (i, first, window, query.device)
        if key not in self._plans:
            positions = torch.arange(first, span.stop, device=query.device)
            self._plans[key] = _mask(positions[-len(span) :], positions, window, query)
        return self._plans[key]

    def _attend_padded(
        self,
        query: torch.Tensor,
        histories: list[torch.Tensor],
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> dict[int, torch.Tensor]:
        key = (window, query.device)
        if key not in self._plans:
            self._plans[key] = self._padded_plan(window, query)
        query_index, history_index, mask = self._plans[key]
        history = torch.cat([histories[i] for i in self.padded])[history_index]
        keys, values = history.permute(2, 0, 3, 1, 4).unbind()
        queries = query[:, query_index].transpose(0, 1).flatten(2, 3)
        output = _attention(queries, keys, values, mask, scale, softcap)
        group = query.shape[2]
        return {i: output[n, :, : len(self.spans[i]) * group] for n, i in enumerate(self.padded)}

    def _padded_plan(self, window: int | None, query: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Padding repeats each span's last query and key, so no row of the mask is empty."""
        spans = [self.spans[i] for i in self.padded]
        rows = [(self.bounds[i], self.spans[i].start, self.spans[i].stop) for i in self.padded]
        begins, starts, stops = torch.tensor(rows, device=query.device).T[:, :, None]
        steps = torch.arange(max(map(len, spans)), device=query.device).minimum(stops - starts - 1)
        positions = torch.arange(max(span.stop for span in spans), device=query.device)
        history_index = stops.cumsum(0) - stops + positions.minimum(stops - 1)
        mask = _mask(starts + steps, positions, window, query)
        return begins + steps, history_index, mask[:, None]


def _history(span: Span, layer: int, fresh: torch.Tensor) -> torch.Tensor:
    """Keys and values of positions 0 to `span.stop`, with the span's own stored on the way."""
    if span.cache is None:
        return torch.cat([span.context.trunk.keys_values[layer][: span.start], fresh])
    stored = span.cache.reserve(span.cache.keys_values, layer, fresh)
    stored[span.start : span.stop] = fresh
    return stored[: span.stop]


def _by_head(history: torch.Tensor) -> torch.Tensor:
    return history.permute(1, 2, 0, 3)[:, None]


def _mask(
    query_positions: torch.Tensor,
    key_positions: torch.Tensor,
    window: int | None,
    query: torch.Tensor,
) -> torch.Tensor:
    distance = query_positions.repeat_interleave(query.shape[2], dim=-1)[..., None] - key_positions
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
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
    tcr_packing: Packing,
    scaling: float | None = None,
    sliding_window: Any = _NOT_GIVEN,
    softcap: float | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    _batch, heads, tokens, dim = query.shape
    # In 16 bits, rounding could hide these from the check of the logits at load.
    if extra := [name for name, given in others.items() if isinstance(given, torch.Tensor)]:
        raise NotImplementedError(f"its attention takes `{extra[0]}`")
    if sliding_window is _NOT_GIVEN:
        sliding_window = None
        kinds = getattr(module.config, "layer_types", None)
        windowed = getattr(module.config, "sliding_window", None)
        if kinds[module.layer_idx] == "sliding_attention" if kinds else windowed:
            raise NotImplementedError("its attention is not told of its sliding window")
    # The query heads that share a key head attend as extra queries, so no key is repeated.
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).contiguous()
    fresh = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    output = tcr_packing.attend(
        module.layer_idx, grouped, fresh, sliding_window, scaling or dim**-0.5, softcap
    )
    return output.transpose(0, 1).reshape(1, tokens, heads, dim), None


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
