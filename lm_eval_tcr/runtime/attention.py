"""Attention over packed spans, plugged into transformers as an attention implementation.

A pass lays the tokens of many texts end to end, so the linear layers never see padding. Only
attention has to tell the texts apart, and it keeps their KV caches itself: transformers' cache
classes, which change between releases, are not involved.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.focus import Part, is_focused, label, relations
from lm_eval_tcr.runtime.shared_attention import attend_siblings, find_siblings

IMPLEMENTATION = "tcr_packed"
# Spans up to this length attend in one padded call on a GPU, where kernel launches cost most.
SHORT_SPAN = 64
# CUDA's attention copies a mask whose rows are not a multiple of this.
_ALIGNMENT = 16
_NOT_GIVEN = object()


class _Padding(NamedTuple):
    """How a pass's short spans become one rectangle, the same in every layer."""

    queries: torch.Tensor  # [spans, steps]: places in the pass
    results: torch.Tensor  # for each token of the pass, its place among spans times steps
    fillers: list[torch.Tensor]  # what brings each history to one length
    mask: torch.Tensor
    relations: torch.Tensor | None  # [spans, 1, steps, 1, keys], under focus


class Packing:
    """The spans that have joined a pass, and the masks that its layers share."""

    def __init__(self, spans: list[Span], padded: bool) -> None:
        self.spans = spans
        self.bounds = list(accumulate(map(len, spans), initial=0))
        # No gradient passes through a batched write to the caches.
        padded = padded and not torch.is_grad_enabled()
        self.padded = [i for i, span in enumerate(spans) if padded and len(span) <= SHORT_SPAN]
        # No gradient passes through the sums by which the siblings' softmaxes are merged.
        self.siblings = [] if padded or torch.is_grad_enabled() else find_siblings(spans)
        self._plans: dict[tuple[Any, ...], Any] = {}
        # The texts of one pass have one focus, or none.
        self.focus = next((span.context.focus for span in spans if span.context.focus), None)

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
        if self.focus is None:
            return self._attend(layer, query, fresh, window, scale, softcap)
        by_head = len(query), 1, query.shape[2], -1
        self._table = self.focus.table(layer).to(query).view(by_head)
        if (key := ("focused", query.device)) not in self._plans:
            labels = [_labels(span)[span.start : span.stop] for span in self.spans]
            self._plans[key] = is_focused(torch.cat(labels)).to(query.device)[:, None, None]
        scales = self.focus.scales[layer].to(query.device).view(by_head)
        output = self._attend(layer, query, fresh, window, scale, softcap)
        return (output * torch.where(self._plans[key], scales, 1)).to(output.dtype)

    def _attend(
        self,
        layer: int,
        query: torch.Tensor,
        fresh: torch.Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> torch.Tensor:
        lengths = [len(span) for span in self.spans]
        pieces = fresh.split(lengths)
        if self.padded:
            output = self._attend_padded(layer, query, pieces, window, scale, softcap)
            for i in (i for i, length in enumerate(lengths) if length > SHORT_SPAN):
                tokens = slice(*self.bounds[i : i + 2])
                history = _history(self.spans[i], layer, pieces[i])
                alone = self._attend_alone(i, query[:, tokens], history, window, scale, softcap)
                output[:, tokens] = alone.unflatten(1, (lengths[i], -1))
            return output
        histories = [
            _history(span, layer, piece) for span, piece in zip(self.spans, pieces, strict=True)
        ]
        outputs: dict[int, torch.Tensor] = {}
        queries = query.flatten(1, 2)[None].split([n * query.shape[2] for n in lengths], dim=2)
        for siblings in self.siblings if window is None and softcap is None else ():
            members, length = siblings.members, siblings.length
            results = attend_siblings(
                [queries[i] for i in members],
                [_by_head(histories[i]) for i in members],
                [self._span_mask(i, length, None, query) for i in members],
                self.focus and torch.cat([self._bias(i, 0, length) for i in members], dim=2),
                length,
                scale,
            )
            outputs.update(zip(members, results, strict=True))
        for i, part in enumerate(query.split(lengths, dim=1)):
            if i not in outputs:
                outputs[i] = self._attend_alone(i, part, histories[i], window, scale, softcap)
        return torch.cat([outputs[i] for i in range(len(self.spans))], dim=1).view(query.shape)

    def _attend_alone(
        self,
        i: int,
        query: torch.Tensor,
        history: torch.Tensor,
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> torch.Tensor:
        first = max(0, self.spans[i].start - window + 1) if window else 0
        keys, values = _by_head(history[first:]).unbind()
        mask = self._span_mask(i, first, window, query)
        return _attention(query.flatten(1, 2)[None], keys, values, mask, scale, softcap)[0]

    def _span_mask(
        self, i: int, first: int, window: int | None, query: torch.Tensor
    ) -> torch.Tensor | None:
        span = self.spans[i]
        is_biased = span.context.focus is not None and span.stop > span.context.response_from
        bias = self._bias(i, first, span.stop) if is_biased else None
        if len(span) == 1:
            return bias
        key = (i, first, window, query.device)
        if key not in self._plans:
            positions = torch.arange(first, span.stop, device=query.device)
            self._plans[key] = _mask(positions[-len(span) :], positions, window, query)
        return self._plans[key] if bias is None else bias.add_(self._plans[key])

    def _bias(self, i: int, first: int, stop: int) -> torch.Tensor:
        """[1, kv heads, queries, keys]. It is looked up once for all the queries of one step."""
        span, table = self.spans[i], self._table
        if (key := ("relations", i, table.device)) not in self._plans:
            labels = _labels(span).to(table.device)
            steps, step_of = labels[span.start :].unique_consecutive(return_inverse=True)
            self._plans[key] = relations(steps[:, None, None], labels), step_of
        places, step_of = self._plans[key]
        shape = len(table), len(places), table.shape[2], -1
        by_step = table.expand(shape).gather(3, places[..., first:stop].expand(shape))
        return by_step.index_select(1, step_of).flatten(1, 2)[None]

    def _attend_padded(
        self,
        layer: int,
        query: torch.Tensor,
        pieces: tuple[torch.Tensor, ...],
        window: int | None,
        scale: float,
        softcap: float | None,
    ) -> torch.Tensor:
        """Launches as many kernels for any number of spans. Long spans' results are left wrong."""
        key = (window, query.device)
        if key not in self._plans:
            self._plans[key] = self._padding(window, query, pieces[0])
        padding: _Padding = self._plans[key]
        parts: list[torch.Tensor] = []
        slots, stored = [], []
        for i, filler in zip(self.padded, padding.fillers, strict=True):
            span, fresh = self.spans[i], pieces[i]
            if (cache := span.cache) is None:
                past = span.context.trunk.keys_values[layer][: span.start]
            else:
                sizes = (span.start, span.stop - span.start, cache.capacity - span.stop)
                whole = cache.reserve(cache.keys_values, layer, fresh)
                past, slot, _ = whole.split_with_sizes(sizes)
                slots.append(slot)
                stored.append(fresh)
            parts += past, fresh, filler
        if slots:
            torch._foreach_copy_(slots, stored)
        history = torch.cat(parts).unflatten(0, (len(self.padded), -1))
        keys, values = history.permute(2, 0, 3, 1, 4).unbind()
        queries = query[:, padding.queries].transpose(0, 1).flatten(2, 3)
        mask = padding.mask
        if padding.relations is not None:
            shape = len(keys), len(query), padding.queries.shape[1], query.shape[2], -1
            bias = self._table.expand(shape).gather(4, padding.relations.expand(shape))
            mask = mask + bias.flatten(2, 3)
        output = _attention(queries, keys, values, mask, scale, softcap)
        by_token = output.unflatten(2, (-1, query.shape[2])).transpose(0, 1).flatten(1, 2)
        return by_token[:, padding.results]

    def _padding(self, window: int | None, query: torch.Tensor, fresh: torch.Tensor) -> _Padding:
        """Padding repeats each span's last query, so no row of the mask is empty."""
        spans = [self.spans[i] for i in self.padded]
        longest = max(map(len, spans))
        width = -(-max(span.stop for span in spans) // _ALIGNMENT) * _ALIGNMENT
        results = [0] * self.bounds[-1]
        for n, (i, span) in enumerate(zip(self.padded, spans, strict=True)):
            results[self.bounds[i] : self.bounds[i + 1]] = range(
                n * longest, n * longest + len(span)
            )
        rows = [(self.bounds[i], self.spans[i].start, self.spans[i].stop) for i in self.padded]
        begins, starts, stops = torch.tensor(rows, device=query.device).T[:, :, None]
        steps = torch.arange(longest, device=query.device).minimum(stops - starts - 1)
        # Not the caches' unwritten ends: a masked NaN would still spread.
        zeros = fresh.new_zeros((width - min(span.stop for span in spans), *fresh.shape[1:]))
        places = None
        if self.focus:
            labels = torch.stack([F.pad(_labels(s), (0, width - s.stop)) for s in spans])
            labels = labels.to(query.device)
            asking = labels.gather(1, starts + steps)
            places = relations(asking[:, None, :, None, None], labels[:, None, None, None])
        return _Padding(
            begins + steps,
            torch.tensor(results, device=query.device),
            [zeros[: width - span.stop] for span in spans],
            _mask(starts + steps, torch.arange(width, device=query.device), window, query)[:, None],
            places,
        )


def _labels(span: Span) -> torch.Tensor:
    if span.context.focus is None:
        return torch.full((span.stop,), label(Part.NONE))
    return torch.tensor(span.context.labels[: span.stop])


def _history(span: Span, layer: int, fresh: torch.Tensor) -> torch.Tensor:
    """Keys and values of positions 0 to `span.stop`, with the fresh ones cached on the way."""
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
    latest = query_positions.repeat_interleave(query.shape[2], dim=-1)[..., None]
    hidden = key_positions > latest
    if window:
        hidden |= key_positions <= latest - window
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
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
