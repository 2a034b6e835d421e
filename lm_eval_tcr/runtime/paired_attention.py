"""Attention over the pool on a CPU, which reads every key where it lies.

The CPU's kernel takes a rectangle of queries and keys, and shares its heads out between threads.
One text has too few heads to keep them busy. But any two runs of slots are evenly spaced, so two
texts of about one size can attend as a batch, with no copy.

Texts that begin alike all meet one copy of that prefix in one more call, and the two softmaxes of
each query are merged.
"""

from dataclasses import dataclass

import numpy as np
import torch

from lm_eval_tcr.runtime.attention import Options, causal_mask
from lm_eval_tcr.runtime.caches import Span, focus_of
from lm_eval_tcr.runtime.focus import BiasLookup
from lm_eval_tcr.runtime.pool import KVPool

# The public function doesn't return the log of the softmax's sum, which merging needs.
kernel = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
# Reading a key takes about as long as its arithmetic for this many tokens.
_READING = 5
# Two texts attend alone if padding them to one size would cost more than this factor.
MOST_PADDING = 1.35


@dataclass
class _Batch:
    """One call of the kernel. `slots` has, for each layer, the slot of each text's first key."""

    slots: list[list[int]]
    key_count: int
    mask: torch.Tensor | None
    bias: BiasLookup | None

    def attend(
        self,
        query: torch.Tensor,
        stored: torch.Tensor,
        table: torch.Tensor | None,
        options: Options,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """From [queries, kv heads, dim], to outputs of that shape and the logs of their sums."""
        assert kernel is not None
        slots, mask = self.slots[options.layer], self.mask
        both = stored[slots[0] : slots[-1] + self.key_count]
        runs = both.unfold(0, self.key_count, max(1, slots[-1] - slots[0]))
        keys, values = runs.permute(1, 0, 2, 4, 3).unbind()
        if self.bias:
            assert table is not None
            bias = self.bias(table).unflatten(1, (len(slots), -1)).transpose(0, 1)
            mask = bias if mask is None else bias.add_(mask)
        queries = query.view(len(slots), -1, *query.shape[1:]).transpose(1, 2)
        outputs, sums = kernel(queries, keys, values, attn_mask=mask, scale=options.scale)
        return outputs.transpose(1, 2).flatten(0, 1), sums.transpose(1, 2).flatten(0, 1)


class PairedAttention:
    """For cached spans whose first `prefix` keys are the same, with no window and no soft cap."""

    def __init__(
        self, spans: list[Span], prefix: int, pool: KVPool, group: int, dtype: torch.dtype
    ) -> None:
        self._pool, self._focus, self._prefix = pool, focus_of(spans), prefix
        self._starts = dict(zip(spans, pool.first_slots(spans).T, strict=True))
        pairs = self._paired(spans)
        self._batches = [self._own_keys(pair, group, dtype) for pair in pairs]
        self._sizes = [len(pair) * max(map(len, pair)) * group for pair in pairs]
        self._shared = self._shared_keys(spans) if prefix else None
        begins = dict(zip(spans, np.cumsum([0, *map(len, spans)]), strict=False))
        padded = np.concatenate(
            [begins[span] + _padded_steps(span, pair) for pair in pairs for span in pair]
        )
        # The token at each padded place, and the first padded place of each token.
        self._padded = torch.from_numpy(padded)
        self._unpadded = torch.from_numpy(np.unique(padded, return_index=True)[1])

    def __call__(self, query: torch.Tensor, fresh: torch.Tensor, options: Options) -> torch.Tensor:
        stored, key_heads = self._pool.tensor(options.layer, fresh), fresh.shape[2]
        table = self._focus.table(options.layer, key_heads).to(query) if self._focus else None
        # [tokens, group, kv heads, dim]
        grouped = query.unflatten(1, (key_heads, -1)).transpose(1, 2).contiguous()
        queries = grouped.index_select(0, self._padded).flatten(0, 1).split(self._sizes)
        results = [
            batch.attend(asking, stored, table, options)
            for batch, asking in zip(self._batches, queries, strict=True)
        ]
        outputs, sums = (
            torch.cat(parts).unflatten(0, (-1, grouped.shape[1])).index_select(0, self._unpadded)
            for parts in zip(*results, strict=True)
        )
        if self._shared:
            shared, shared_sums = self._shared.attend(grouped.flatten(0, 1), stored, table, options)
            weight = torch.sigmoid(shared_sums.view_as(sums) - sums)[..., None]
            outputs.lerp_(shared.view_as(outputs), weight.to(outputs.dtype))
        return outputs.transpose(1, 2).flatten(1, 2)

    def _paired(self, spans: list[Span]) -> list[list[Span]]:
        """Each span is in one list, alone or with the next in size, in the order of their slots."""
        pairs: list[list[Span]] = []
        for span in sorted(spans, key=lambda span: (len(span), span.stop)):
            if pairs and len(pairs[-1]) == 1:
                pair = sorted([*pairs[-1], span], key=self._last_layers_slot)
                if self._can_pair(*pair):
                    pairs[-1] = pair
                    continue
            pairs.append([span])
        return pairs

    def _last_layers_slot(self, span: Span) -> int:
        return int(self._starts[span][self._pool.layer_count - 1])

    def _can_pair(self, first: Span, second: Span) -> bool:
        """The shorter text is padded with keys of its own prefix, since they are surely finite."""
        layers = slice(max(first.first_layer, second.first_layer), self._pool.layer_count)
        return (
            abs(first.stop - second.stop) <= self._prefix
            and self._cost(first, second) <= MOST_PADDING * (self._cost(first) + self._cost(second))
            and bool((self._starts[first][layers] < self._starts[second][layers]).all())
        )

    def _cost(self, *spans: Span) -> int:
        return len(spans) * self._key_count(*spans) * (_READING + max(map(len, spans)))

    def _key_count(self, *spans: Span) -> int:
        return max(span.stop for span in spans) - self._prefix

    def _own_keys(self, pair: list[Span], group: int, dtype: torch.dtype) -> _Batch:
        count = self._key_count(*pair)
        seen = np.array([np.arange(span.stop - count, span.stop) for span in pair])
        asking = np.array([span.start + _padded_steps(span, pair) for span in pair])
        positions = torch.from_numpy(seen)[:, None]
        mask = causal_mask(torch.from_numpy(asking), positions, None, group, dtype)
        mask.masked_fill_(positions < self._prefix, -torch.inf)
        slots = np.array([self._starts[span] for span in pair]).T + seen[:, 0]
        return _Batch(slots.tolist(), count, mask[:, None], _bias(pair, list(asking), list(seen)))

    def _shared_keys(self, spans: list[Span]) -> _Batch:
        asking = [np.arange(span.start, span.stop) for span in spans]
        bias = _bias(spans, asking, [np.arange(self._prefix)] * len(spans))
        return _Batch(self._starts[spans[0]][:, None].tolist(), self._prefix, None, bias)


def _padded_steps(span: Span, pair: list[Span]) -> np.ndarray:
    """Padding repeats the last query, so no row of a mask is empty."""
    return np.arange(max(map(len, pair))).clip(max=len(span) - 1)


def _bias(spans: list[Span], asking: list[np.ndarray], seen: list[np.ndarray]) -> BiasLookup | None:
    """From the positions of each span's queries and keys."""
    if not any(span.is_biased for span in spans):
        return None
    texts = zip((span.labels(0) for span in spans), asking, seen, strict=True)
    pairs = [(labels[queries], labels[keys]) for labels, queries, keys in texts]
    return BiasLookup(pairs, torch.device("cpu"))
