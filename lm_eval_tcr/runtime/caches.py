"""The KV cache: what is kept of one text between forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lm_eval_tcr.runtime.focus import Focus, Part, label
from lm_eval_tcr.runtime.gates import Gate


@dataclass(eq=False)
class KVCache:
    """Keys and values of layers `first_layer` and up, for the first `length` tokens.

    Nothing is evicted at a sliding window, so rolling back is just lowering `length`. Each tensor
    is allocated once, on first use, where its layer lives, unless a `KVPool` has lent it.
    """

    capacity: int
    first_layer: int = 0
    is_trunk: bool = True
    length: int = 0
    keys_values: dict[int, torch.Tensor] = field(default_factory=dict)
    # The residual stream as it enters the layers from which branches resume.
    residuals: dict[int, torch.Tensor] = field(default_factory=dict)
    # In the general engine: the model's own cache, as it was after each of these numbers of tokens.
    snapshots: dict[int, Any] = field(default_factory=dict)

    def reserve(
        self, store: dict[int, torch.Tensor], layer: int, like: torch.Tensor
    ) -> torch.Tensor:
        """The layer's tensor in `store`; tokens run along its first dimension."""
        if layer not in store:
            store[layer] = empty_slots(self.capacity, like)
        return store[layer]

    def copy_prefix(self, donor: "KVCache", length: int) -> None:
        assert donor.length >= length
        for store, donated in (
            (self.keys_values, donor.keys_values),
            (self.residuals, donor.residuals),
        ):
            for layer, tensor in donated.items():
                self.reserve(store, layer, tensor)[:length] = tensor[:length]
        self.length, self.snapshots = length, donor.snapshots

    def branch_from(self, trunk: "KVCache", length: int) -> None:
        """For a gate that leaves the first `length` positions alone."""
        for layer, tensor in trunk.keys_values.items():
            if layer >= self.first_layer:
                self.reserve(self.keys_values, layer, tensor)[:length] = tensor[:length]
        self.length, self.snapshots = length, trunk.snapshots


def empty_slots(count: int, like: torch.Tensor) -> torch.Tensor:
    """Room for `count` tokens, each with the shape of one token of `like`."""
    *heads, width = like.shape[1:]
    if like.device.type == "cpu":
        # A CPU reads one head at a time, and faster if its positions lie together.
        return like.new_empty((*heads, count, width)).movedim(-2, 0)
    return like.new_empty((count, *heads, width))


class Context:
    """A text and its KV caches. The trunk is the intact model's. Each gate that was asked has a
    branch, which lags behind until it is asked again.

    With a `focus`, the trunk itself is biased from `response_from` on, by the tokens' `labels`.
    A label follows from the tokens up to its own, so it stays valid for as long as they do.
    """

    def __init__(self, tokens: list[int], capacity: int, prompt_length: int = 1) -> None:
        self.tokens = list(tokens)
        # The position that predicts the response's first token.
        self.response_from = prompt_length - 1
        self.trunk = KVCache(capacity)
        self.branches: dict[Gate, KVCache] = {}
        self.focus: Focus | None = None
        self.labels: list[int] | np.ndarray = []
        # In training, positions are skipped before the response, as if the prompt lay further back.
        self.skipped_positions = 0

    @property
    def shareable(self) -> int:
        """How many of the trunk's first positions depend on their tokens alone."""
        return self.response_from if self.focus else len(self.tokens)

    def cache_of(self, gate: Gate | None) -> KVCache | None:
        return self.trunk if gate is None else self.branches.get(gate)

    def release(self) -> None:
        """Frees the caches now, whoever still refers to this context."""
        self.trunk = KVCache(self.trunk.capacity)

    def rewrite(self, tokens: list[int], start: int = 0) -> None:
        """Replaces the text from `start` on, keeping what the caches hold of the common prefix."""
        kept = start + common_length(self.tokens[start:], tokens)
        self.tokens[start:] = tokens
        for cache in (self.trunk, *self.branches.values()):
            cache.length = min(cache.length, kept)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Bisects, since comparing slices is far quicker than a Python loop over tokens."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False)
class Span:
    """Positions `start` to `stop` of one context, as one forward pass computes them.

    A span whose `cache` is None reads the trunk's earlier positions, and stores nothing.
    """

    context: Context
    gate: Gate | None
    cache: KVCache | None
    first_layer: int
    start: int
    stop: int
    outputs: list[int]

    @property
    def positions(self) -> range:
        """As the rotary embedding gets them. A span never straddles positions that are skipped."""
        skipped = self.context.skipped_positions if self.start >= self.context.response_from else 0
        return range(self.start + skipped, self.stop + skipped)

    @property
    def is_biased(self) -> bool:
        return self.context.focus is not None and self.stop > self.context.response_from

    def __len__(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Span":
        outputs = [position for position in self.outputs if start <= position < stop]
        return Span(self.context, self.gate, self.cache, self.first_layer, start, stop, outputs)

    def first_seen(self, window: int | None) -> int:
        """The earliest position that any of its tokens attends to."""
        return max(0, self.start - window + 1) if window else 0

    def labels(self, first: int) -> np.ndarray:
        """Those of positions `first` to `stop`."""
        if self.context.focus is None:
            return np.full(self.stop - first, label(Part.NONE))
        return np.asarray(self.context.labels[first : self.stop], dtype=np.int64)


def focus_of(spans: list[Span]) -> Focus | None:
    """The texts of one pass have one focus, or none."""
    return next((span.context.focus for span in spans if span.context.focus), None)
