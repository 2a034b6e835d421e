"""Attention that takes a pass's spans one by one, and reads each KV cache where it lies.

That suits a CPU, where copies cost more than calls, and gradients pass through it.
"""

from typing import Any

import torch

from lm_eval_tcr.runtime.attention import Options, causal_mask, masked_attention
from lm_eval_tcr.runtime.caches import Span, focus_of
from lm_eval_tcr.runtime.focus import relations
from lm_eval_tcr.runtime.shared_attention import attend_siblings, find_siblings


class SpanAttention:
    """Keeps the masks that a pass's layers share."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self._spans, self._lengths = spans, list(map(len, spans))
        # No gradient passes through the sums by which the siblings' softmaxes are merged.
        merges = device.type == "cpu" and not torch.is_grad_enabled()
        self._siblings = find_siblings(spans) if merges else []
        self._focus = focus_of(spans)
        self._plans: dict[tuple[Any, ...], Any] = {}

    def __call__(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        # [kv heads, tokens, group, dim]
        grouped = query.unflatten(1, (fresh.shape[2], -1)).transpose(0, 1).contiguous()
        if self._focus:
            table = self._focus.table(options.layer).to(query)
            self._table = table.view(len(grouped), 1, grouped.shape[2], -1)
        return self._attend(grouped, fresh, options).transpose(0, 1).reshape(query.shape)

    def save_residuals(self, layer: int, hidden: torch.Tensor) -> None:
        for span, piece in zip(self._spans, hidden.split(self._lengths), strict=True):
            if span.gate is None:
                trunk = span.context.trunk
                trunk.reserve(trunk.residuals, layer, hidden)[span.start : span.stop] = piece

    def _attend(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        lengths = self._lengths
        pieces = zip(self._spans, fresh.split(lengths), strict=True)
        histories = [_history(span, options.layer, piece) for span, piece in pieces]
        outputs: dict[int, torch.Tensor] = {}
        queries = query.flatten(1, 2)[None].split([n * query.shape[2] for n in lengths], dim=2)
        for siblings in () if options.window or options.softcap else self._siblings:
            members, length = siblings.members, siblings.length
            biases = [self._bias(i, 0, length) for i in members if self._focus]
            results = attend_siblings(
                [queries[i] for i in members],
                [_by_head(histories[i]) for i in members],
                [self._mask(i, length, None, query) for i in members],
                torch.cat(biases, dim=2) if biases else None,
                length,
                options.scale,
            )
            outputs.update(zip(members, results, strict=True))
        for i, span in enumerate(self._spans):
            if i not in outputs:
                first = span.first_seen(options.window)
                keys, values = _by_head(histories[i][first:]).unbind()
                mask = self._mask(i, first, options.window, query)
                outputs[i] = masked_attention(queries[i], keys, values, mask, options)[0]
        return torch.cat([outputs[i] for i in range(len(lengths))], dim=1).view(query.shape)

    def _mask(
        self, i: int, first: int, window: int | None, query: torch.Tensor
    ) -> torch.Tensor | None:
        span = self._spans[i]
        is_biased = span.context.focus is not None and span.stop > span.context.response_from
        bias = self._bias(i, first, span.stop) if is_biased else None
        if len(span) == 1:
            return bias
        key = (i, first, window, query.device)
        if key not in self._plans:
            positions = torch.arange(first, span.stop, device=query.device)
            asking = positions[-len(span) :]
            self._plans[key] = causal_mask(asking, positions, window, query.shape[2], query.dtype)
        return self._plans[key] if bias is None else bias.add_(self._plans[key])

    def _bias(self, i: int, first: int, stop: int) -> torch.Tensor:
        """[1, kv heads, queries, keys]. It is looked up once for all the queries of one step."""
        span, table = self._spans[i], self._table
        if (key := ("relations", i, table.device)) not in self._plans:
            labels = torch.from_numpy(span.labels(0)).to(table.device)
            steps, step_of = labels[span.start :].unique_consecutive(return_inverse=True)
            self._plans[key] = relations(steps[:, None, None], labels), step_of
        places, step_of = self._plans[key]
        shape = len(table), len(places), table.shape[2], -1
        by_step = table.expand(shape).gather(3, places[..., first:stop].expand(shape))
        return by_step.index_select(1, step_of).flatten(1, 2)[None]


def _history(span: Span, layer: int, fresh: torch.Tensor) -> torch.Tensor:
    """Keys and values of positions 0 to `span.stop`, with the fresh ones cached on the way."""
    if span.cache is None:
        return torch.cat([span.context.trunk.keys_values[layer][: span.start], fresh])
    stored = span.cache.reserve(span.cache.keys_values, layer, fresh)
    stored[span.start : span.stop] = fresh
    return stored[: span.stop]


def _by_head(history: torch.Tensor) -> torch.Tensor:
    return history.permute(1, 2, 0, 3)[:, None]
