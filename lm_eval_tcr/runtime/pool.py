"""One tensor for each layer that holds the KV caches of all rows and branches.

A kernel can then write, or read, every row's keys at once. Each cache has one run of slots in each
tensor, since torch's attention kernels take a start and a length but no table of pages.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from lm_eval_tcr.runtime.caches import KVCache, Span, empty_slots

# No cache owns this slot, so tokens that must not be stored are written there.
SCRATCH = 0
# Once rows come and go, the gaps that they leave don't all fit the next row.
_SHARE_FOR_GAPS = 1 / 16


@dataclass
class _Store:
    """One layer's keys and values, or its residuals."""

    layer: int
    of_residuals: bool
    size: int = 1
    # The starts and stops of the free runs, in order.
    gaps: list[list[int]] = field(default_factory=list)
    # Made on first use, where its layer lives.
    tensor: torch.Tensor | None = None

    def serves(self, cache: KVCache) -> bool:
        return cache.is_trunk if self.of_residuals else self.layer >= cache.first_layer

    def gap_for(self, cache: KVCache) -> list[int] | None:
        return next((gap for gap in self.gaps if gap[1] - gap[0] >= cache.capacity), None)

    def free(self, start: int, stop: int) -> None:
        gaps, self.gaps = sorted([*self.gaps, [start, stop]]), []
        for gap in gaps:
            if self.gaps and self.gaps[-1][1] == gap[0]:
                self.gaps[-1][1] = gap[1]
            elif gap[0] < gap[1]:
                self.gaps.append(gap)

    def lend(self, cache: KVCache, start: int) -> None:
        if self.tensor is not None:
            views = cache.residuals if self.of_residuals else cache.keys_values
            views[self.layer] = self.tensor[start : start + cache.capacity]


class KVPool:
    """A cache that was added holds views of the pool, and is used like any other.

    The stores are numbered: the layers' keys and values, then the residuals of `resume_layers`.
    """

    def __init__(self, layer_count: int, resume_layers: Iterable[int]) -> None:
        self.layer_count = layer_count
        self._stores = [_Store(layer, False) for layer in range(layer_count)]
        self.residual_store = {layer: layer_count + n for n, layer in enumerate(resume_layers)}
        self._stores += [_Store(layer, True) for layer in self.residual_store]
        # Each cache's first slot in each store.
        self.starts: dict[KVCache, np.ndarray] = {}
        self._has_gaps = False

    def add(self, cache: KVCache, expected: Iterable[KVCache] = ()) -> None:
        """If the pool has to grow, it makes room for the `expected` caches too."""
        if not all(store.gap_for(cache) for _, store in self._serving(cache)):
            self._repack([cache, *expected])
        self.starts[cache] = starts = np.full(len(self._stores), SCRATCH)
        for number, store in self._serving(cache):
            gap = store.gap_for(cache)
            assert gap is not None
            starts[number] = gap[0]
            store.lend(cache, gap[0])
            gap[0] += cache.capacity

    def remove(self, cache: KVCache) -> None:
        if (starts := self.starts.pop(cache, None)) is None:
            return
        for number, store in self._serving(cache):
            store.free(int(starts[number]), int(starts[number]) + cache.capacity)
        cache.keys_values, cache.residuals, cache.length = {}, {}, 0
        self._has_gaps = True

    def tensor(self, number: int, like: torch.Tensor) -> torch.Tensor:
        """A store's slots. Each has the shape of one token of `like`."""
        store = self._stores[number]
        if store.tensor is None:
            store.tensor = empty_slots(store.size, like)
            for cache in filter(store.serves, self.starts):
                store.lend(cache, self.starts[cache][number])
        return store.tensor

    def first_slots(self, spans: list[Span]) -> np.ndarray:
        """[stores, spans]: those of the cache that each span reads."""
        return np.array([self.starts[span.cache or span.context.trunk] for span in spans]).T

    def _serving(self, cache: KVCache) -> list[tuple[int, _Store]]:
        return [(number, store) for number, store in enumerate(self._stores) if store.serves(cache)]

    def _repack(self, coming: list[KVCache]) -> None:
        """Moves the caches together into new tensors, a store at a time to save memory."""
        for number, store in enumerate(self._stores):
            caches = list(filter(store.serves, self.starts))
            used = 1 + sum(cache.capacity for cache in caches)
            size = used + sum(cache.capacity for cache in filter(store.serves, coming))
            size += int(self._has_gaps * _SHARE_FOR_GAPS * size)
            store.size, store.gaps = size, [[used, size]]
            self._move_together(number, caches)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # Nothing else could use the blocks of old tensors or graphs.

    def _move_together(self, number: int, caches: list[KVCache]) -> None:
        """Only what is written is copied. On a CPU, the other slots then take no memory yet."""
        store, start = self._stores[number], 1
        if (old := store.tensor) is not None:
            store.tensor = empty_slots(store.size, old)
        for cache in caches:
            if old is not None and store.tensor is not None:
                written = old.narrow(0, self.starts[cache][number], cache.length)
                store.tensor[start : start + cache.length] = written
            self.starts[cache][number] = start
            store.lend(cache, start)
            start += cache.capacity
