"""Attention over the pool, which on a GPU launches as many kernels for any number of rows.

FlashAttention reads the pool in place. What it can't do goes through a mask: short spans together,
on a copy of their keys, and long ones one by one. On a CPU, copies cost more than calls, so spans
attend in pairs, or one by one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from lm_eval_tcr.runtime import flash, paired_attention
from lm_eval_tcr.runtime.attention import Attend, Options, causal_mask, masked_attention
from lm_eval_tcr.runtime.caches import Span, focus_of
from lm_eval_tcr.runtime.focus import relations
from lm_eval_tcr.runtime.memory import upload
from lm_eval_tcr.runtime.pool import SCRATCH, KVPool
from lm_eval_tcr.runtime.siblings import find_siblings
from lm_eval_tcr.runtime.span_attention import SpanAttention

# Spans up to this length are padded to one length, and attend in one call.
SHORT_SPAN = 64
# Bounds the keys that one call copies: 512 MiB for Qwen2.5-7B.
MOST_GATHERED = 2**18
# CUDA's attention copies a mask whose rows are not a multiple of this.
_ALIGNMENT = 16


class _Share(NamedTuple):
    """A kind of attention, and the tokens of the pass that it serves. None stands for all."""

    attend: Attend
    tokens: torch.Tensor | None


class PooledAttention:
    """Works out once what a pass's layers share, for each kind of layer and each device."""

    def __init__(self, spans: list[Span], pool: KVPool, on_accelerator: bool) -> None:
        self._spans, self._pool = spans, pool
        self._on_accelerator = on_accelerator
        self._lengths = np.array(list(map(len, spans)))
        self._positions = np.array([p for span in spans for p in range(span.start, span.stop)])
        # [stores, tokens]
        self._starts = pool.first_slots(spans).repeat(self._lengths, axis=1)
        self._slots: dict[torch.device, tuple[torch.Tensor, ...]] = {}
        self._shares: dict[tuple[Any, ...], list[_Share]] = {}

    def __call__(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        self._store(options.layer, fresh)
        if (kind := (options.window, options.softcap, query.device)) not in self._shares:
            share_out = self._for_a_gpu if self._on_accelerator else self._for_a_cpu
            self._shares[kind] = share_out(query, fresh, options)
        output = None
        for attend, tokens in self._shares[kind]:
            if tokens is None:
                output = attend(query, fresh, options)
            else:
                part = attend(query[tokens], fresh[tokens], options)
                output = part.new_empty(query.shape) if output is None else output
                output.index_copy_(0, tokens, part.to(output.dtype))  # They differ under autocast.
        assert output is not None
        return output

    def save_residuals(self, layer: int, hidden: torch.Tensor) -> None:
        self._store(self._pool.residual_store[layer], hidden)

    def _store(self, store: int, values: torch.Tensor) -> None:
        if values.device not in self._slots:
            cached = np.repeat([span.cache is not None for span in self._spans], self._lengths)
            kept = cached & (self._starts != SCRATCH)
            slots = np.where(kept, self._starts + self._positions, SCRATCH)
            self._slots[values.device] = upload(slots, values.device).unbind()
        self._pool.tensor(store, values).index_copy_(0, self._slots[values.device][store], values)

    def _for_a_cpu(
        self, query: torch.Tensor, fresh: torch.Tensor, options: Options
    ) -> list[_Share]:
        is_plain = not (options.window or options.softcap) and query.dtype == fresh.dtype
        in_pairs = is_plain and paired_attention.kernel is not None
        cached = [span for span in self._spans if in_pairs and span.cache is not None]
        group, shares = query.shape[1] // fresh.shape[2], []
        for siblings in find_siblings(cached):
            spans, prefix = siblings.members, siblings.length
            attend = paired_attention.PairedAttention(spans, prefix, self._pool, group, query.dtype)
            shares.append(_Share(attend, self._tokens_of(spans)))
        if rest := [span for span in self._spans if span not in cached]:
            shares.append(_Share(SpanAttention(rest), self._tokens_of(rest)))
        return shares

    def _tokens_of(self, spans: list[Span]) -> torch.Tensor | None:
        is_served = np.repeat([span in spans for span in self._spans], self._lengths)
        return None if is_served.all() else torch.from_numpy(is_served.nonzero()[0])

    def _for_a_gpu(
        self, query: torch.Tensor, fresh: torch.Tensor, options: Options
    ) -> list[_Share]:
        """A later share overwrites an earlier one's results."""
        device, (count, heads, dim), key_heads = query.device, query.shape, fresh.shape[2]
        in_place = options.softcap is None and query.dtype == fresh.dtype
        in_place = in_place and flash.has_flash(device, query.dtype, heads, key_heads, dim)
        # The end of each span that needs a mask, by the place in the pass where it stops.
        masked: dict[int, Span] = {}
        for span, stop in zip(self._spans, self._lengths.cumsum().tolist(), strict=True):
            if not in_place or span.cache is None:
                masked[stop] = span
            elif span.is_biased:
                first = span.context.response_from
                masked[stop] = span if span.start >= first else span.part(first, span.stop)
        shares = []
        if sum(map(len, masked.values())) < count:
            shares.append(_Share(self._in_place(options.window, heads // key_heads, device), None))
        short = {stop: span for stop, span in masked.items() if len(span) <= SHORT_SPAN}
        long = [stop for stop in masked if stop not in short]
        for stops in filter(None, [*_gatherable(short), long]):
            spans = [masked[stop] for stop in stops]
            tokens = [n for stop in stops for n in range(stop - len(masked[stop]), stop)]
            attend: Attend = (
                SpanAttention(spans)
                if stops is long
                else _Gathered(spans, self._pool, query, key_heads, options.window)
            )
            shares.append(_Share(attend, None if len(tokens) == count else upload(tokens, device)))
        return shares

    def _in_place(self, window: int | None, group: int, device: torch.device) -> Attend:
        pool, layout = self._pool, (self._starts, self._positions, self._lengths)
        sequences = flash.Sequences.of(*layout, window, group, device)
        return lambda query, fresh, options: flash.flash_attention(
            query, pool.tensor(options.layer, fresh), sequences, options
        )


class _Gathered:
    """Spans as one rectangle of queries and one of keys.

    Padding repeats a span's last query, so no row of the mask is empty. It repeats the last key
    too, since a masked NaN from an unwritten slot would still spread.
    """

    def __init__(
        self,
        spans: list[Span],
        pool: KVPool,
        query: torch.Tensor,
        key_heads: int,
        window: int | None,
    ) -> None:
        device, self._pool, self._focus = query.device, pool, focus_of(spans)
        bounds = np.array([(span.first_seen(window), span.start, span.stop) for span in spans])
        lengths = bounds[:, 2] - bounds[:, 1]
        longest, begins = int(lengths.max()), lengths.cumsum() - lengths
        width = -(-int((bounds[:, 2] - bounds[:, 0]).max()) // _ALIGNMENT) * _ALIGNMENT
        firsts, starts, stops = upload(bounds, device).T[:, :, None]
        steps = torch.arange(longest, device=device).minimum(stops - starts - 1)
        key_positions = firsts + torch.arange(width, device=device)
        self._keys = key_positions.minimum(stops - 1)
        self._starts = upload(pool.first_slots(spans), device)[..., None].unbind()
        self._queries = upload(begins, device)[:, None] + steps
        owners = np.arange(len(spans)).repeat(lengths)
        steps_in = np.arange(len(owners)) - begins[owners]
        self._results = upload(np.stack([owners, steps_in]), device).unbind()
        # The tokens that the pool doesn't hold, and their places among the keys.
        uncached = np.array([span.cache is None for span in spans])[owners].nonzero()[0]
        places = owners * width + (bounds[:, 1] - bounds[:, 0])[owners] + steps_in
        self._uncached = upload(np.stack([uncached, places[uncached]]), device)
        group = query.shape[1] // key_heads
        self._mask = causal_mask(
            starts + steps, key_positions[:, None], window, group, query.dtype
        )[:, None]
        if self._focus:
            padded = np.zeros((len(spans), width), dtype=np.int64)
            for row, span, (first, _, stop) in zip(padded, spans, bounds.tolist(), strict=True):
                row[: stop - first] = span.labels(first)
            labels = upload(padded, device)
            asking = labels.gather(1, starts + steps - firsts)
            cells = relations(asking[:, None, :, None, None], labels[:, None, None, None])
            self._relations = cells.expand(-1, key_heads, -1, group, -1)

    def __call__(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        slots = self._starts[options.layer] + self._keys
        history = self._pool.tensor(options.layer, fresh).index_select(0, slots.view(-1))
        if self._uncached.numel():
            history.index_copy_(0, self._uncached[1], fresh[self._uncached[0]])
        keys, values = history.unflatten(0, slots.shape).permute(2, 0, 3, 1, 4).unbind()
        # [spans, kv heads, steps, group, dim]
        queries = query[self._queries].unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
        mask = self._mask
        if self._focus:
            table = self._focus.table(options.layer, keys.shape[1]).to(query)
            bias = table.expand(*queries.shape[:4], -1).gather(4, self._relations)
            mask = bias.flatten(2, 3).add_(mask)
        output = masked_attention(queries.flatten(2, 3), keys, values, mask, options)
        return output.unflatten(2, queries.shape[2:4]).transpose(1, 2)[self._results].flatten(1, 2)


def _gatherable(spans: dict[int, Span]) -> list[list[int]]:
    """Their keys in the dict, in as few groups as `MOST_GATHERED` allows."""
    size = max(1, MOST_GATHERED // max((span.stop for span in spans.values()), default=1))
    stops = list(spans)
    return [stops[start : start + size] for start in range(0, len(stops), size)]
