"""Brings KV caches up to date, as lazily as it can, to answer queries about positions.

Prefix caching is here too: a new text copies the longest prefix that another text has computed, so
demonstrations are prefilled once. A long prefill is cut into chunks of `pass_tokens`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import Context, KVCache, Span, common_length
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.runtime.graphs import LayerGraphs
from lm_eval_tcr.runtime.kernels import LinearKernels
from lm_eval_tcr.runtime.pool import KVPool

# A query waits for another to finish if that saves it reading this many shared tokens.
WORTH_SHARING = 32


@dataclass(eq=False)
class Query:
    """Asks for the states at rising `positions`, of the intact model if `gate` is None.

    A gated query may only ask for positions that the intact model has already read.
    """

    context: Context
    gate: Gate | None
    positions: list[int]


@dataclass
class Work:
    """What was computed, in units that don't depend on the machine."""

    passes: int = 0
    token_layers: int = 0
    branches_dropped: int = 0
    peak_branch_bytes: int = 0


class Runner:
    """Owns the live contexts, their shared prefixes, and the memory budget of their branches.

    With a head gated, the layers below it compute what the intact model did. So a branch starts
    from the trunk's saved residual at the nearest of `resume_layers`, and only when it is asked.
    If the caches are `pooled`, no gradient may pass through them.
    """

    def __init__(
        self,
        backbone: Backbone,
        resume_layers: Iterable[int] = (),
        branch_budget: int = 2**62,
        kernels: LinearKernels | None = None,
        work: Work | None = None,
        pooled: bool = False,
    ) -> None:
        self.backbone = backbone
        self.resume_layers = frozenset(() if backbone.general else resume_layers) - {0}
        self.branch_budget = branch_budget
        self.pass_tokens = 768 if backbone.device.type == "cpu" else 2048
        self.work = work or Work()
        self.graphs: LayerGraphs | None = None
        self._kernels = kernels
        pooled = pooled and not backbone.general
        self._pool = KVPool(backbone.layer_count, self.resume_layers) if pooled else None
        self._contexts: list[Context] = []
        self._spare: Context | None = None
        # Bytes of each branch, least recently used first.
        self._branches: dict[tuple[Context, Gate | None], int] = {}

    def open(self, tokens: list[int], capacity: int, prompt_length: int = 1) -> Context:
        self._contexts.append(Context(tokens, capacity, prompt_length))
        return self._contexts[-1]

    def close(self, context: Context, keep_as_donor: bool = True) -> None:
        """The last context closed stays, so that even a batch of one reads shared text once."""
        for old in (self._spare, None if keep_as_donor else context):
            if old is not None:
                self._release(old)
        self._spare = context if keep_as_donor else None

    def clear(self) -> None:
        """Closes every context, and gives back the memory of the pool and the graphs."""
        for context in list(self._contexts):
            self._release(context)
        self._spare = self.graphs = None
        self._pool = self._pool and KVPool(self.backbone.layer_count, self.resume_layers)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._kernels:
                stack.enter_context(self._kernels.installed())
            yield

    def read(self, queries: list[Query], taps: tuple[int, ...] = ()) -> torch.Tensor:
        """[positions of all queries in order, taps + 1, hidden]; see `Backbone.run`."""
        states: dict[tuple[Context, Gate | None], list[torch.Tensor]] = {}
        for gate in {query.gate for query in queries}:
            if gate is not None:
                self.backbone.check_gate(gate)
        waiting = queries
        while waiting:
            spans, waiting = self._next_wave(waiting)
            for chunk in self._passes(sorted(spans, key=lambda span: span.first_layer)):
                output = self.backbone.run(chunk, self.resume_layers, taps, self._pool, self.graphs)
                self.work.passes += 1
                pieces = output.split([len(span.outputs) for span in chunk])
                for span, piece in zip(chunk, pieces, strict=True):
                    states.setdefault((span.context, span.gate), []).append(piece)
                    depth = self.backbone.layer_count - span.first_layer
                    self.work.token_layers += len(span) * depth
                    if span.cache is not None:
                        span.cache.length = span.stop
        return torch.cat([piece for q in queries for piece in states[q.context, q.gate]])

    def first_layer(self, gate: Gate | None) -> int:
        below = (layer for layer in self.resume_layers if gate and layer <= gate.first_layer)
        return max(below, default=0)

    def _next_wave(self, queries: list[Query]) -> tuple[list[Span], list[Query]]:
        """Spans that can run together, and the queries that wait for a prefix or for memory."""
        spans: list[Span] = []
        waiting = []
        # Branches that exist go first, so that making room never drops one that is about to run.
        for query in sorted(queries, key=lambda q: q.context.cache_of(q.gate) is None):
            context, gate, positions = query.context, query.gate, query.positions
            first_layer = self.first_layer(gate)
            if gate is not None and gate.scope == "token":
                spans += [Span(context, gate, None, first_layer, p, p + 1, [p]) for p in positions]
                continue
            cache = context.cache_of(gate)
            if cache is None or cache.length == 0:
                cache = self._start_cache(query, spans)
                if cache is None:
                    waiting.append(query)
                    continue
            if gate is not None:
                self._branches[context, gate] = self._branches.pop((context, gate))
            cache.length = min(cache.length, positions[0])
            stop = positions[-1] + 1
            spans.append(Span(context, gate, cache, first_layer, cache.length, stop, positions))
        return spans, waiting

    def _start_cache(self, query: Query, wave: list[Span]) -> KVCache | None:
        """A cache that holds the longest prefix already computed; None if it is better to wait."""
        context, gate = query.context, query.gate
        in_use = {(span.context, span.gate) for span in wave}
        if gate is not None and gate.scope == "response":
            if gate not in context.branches:
                self._make_branch(context, gate, in_use)
            if (branch := context.cache_of(gate)) is not None:
                branch.branch_from(context.trunk, context.response_from)
            return branch
        tokens = context.tokens[: min(query.positions[0], context.shareable)]
        shared, donor = self._longest_prefix(tokens, gate)
        if any(
            min(span.stop, span.context.shareable, common_length(tokens, span.context.tokens))
            >= shared + WORTH_SHARING
            for span in wave
            if span.gate == gate
        ):
            return None
        if gate is not None and gate not in context.branches:
            self._make_branch(context, gate, in_use)
            shared, donor = self._longest_prefix(tokens, gate)  # Making room may drop the donor.
        if gate is None:
            self._place(context.trunk)
        cache = context.cache_of(gate)
        if cache is not None and donor is not None:
            cache.copy_prefix(donor, shared)
        return cache

    def _longest_prefix(self, tokens: list[int], gate: Gate | None) -> tuple[int, KVCache | None]:
        """How many of `tokens` a cache already holds under this gate, and that cache."""
        shared, donor = 0, None
        for other in self._contexts:
            candidate = other.cache_of(gate)
            if candidate is not None and candidate.length > shared:
                length = min(candidate.length, other.shareable, common_length(tokens, other.tokens))
                if length > shared:
                    shared, donor = length, candidate
        return shared, donor

    def _make_branch(
        self, context: Context, gate: Gate, in_use: set[tuple[Context, Gate | None]]
    ) -> None:
        """Makes the branch, unless those in use leave no room for it."""
        cache = self._new_branch(context, gate)
        size = self.backbone.cache_bytes(cache.capacity, cache.first_layer)
        if size > self.branch_budget:
            raise TcrError(
                f"The cache for head {gate} needs {size / 2**20:.3g} MiB, and branch_memory "
                f"allows {self.branch_budget / 2**20:.3g} MiB. Raise it, or lower max_new_tokens."
            )
        if size + sum(self._branches.get(key, 0) for key in in_use) > self.branch_budget:
            return
        idle = [key for key in self._branches if key not in in_use]
        idle.sort(key=lambda key: key[0] is not self._spare)
        while size + sum(self._branches.values()) > self.branch_budget:
            self._drop(*idle.pop(0))
            self.work.branches_dropped += 1
        context.branches[gate] = cache
        self._branches[context, gate] = size
        held = sum(self._branches.values())
        self.work.peak_branch_bytes = max(self.work.peak_branch_bytes, held)
        self._place(cache)

    def _new_branch(self, context: Context, gate: Gate) -> KVCache:
        return KVCache(context.trunk.capacity, self.first_layer(gate), is_trunk=False)

    def _place(self, cache: KVCache) -> None:
        if self._pool and cache not in self._pool.starts:
            self._pool.add(cache, self._expected(self._pool, cache))

    def _expected(self, pool: KVPool, placed: KVCache) -> Iterator[KVCache]:
        """The trunks still to come, and the branches that other rows have and a row lacks.

        Those branches may never be asked for, so they are no more than the caches that exist.
        """
        rows = [context for context in self._contexts if context is not self._spare]
        trunks = (context.trunk for context in rows)
        yield from (trunk for trunk in trunks if trunk not in pool.starts and trunk is not placed)
        gates = dict.fromkeys(gate for _, gate in self._branches if gate)
        lacking = (self._new_branch(c, g) for c in rows for g in gates if g not in c.branches)
        room = self.branch_budget - sum(self._branches.values())
        for branch in islice(lacking, len(pool.starts)):
            room -= self.backbone.cache_bytes(branch.capacity, branch.first_layer)
            if room >= 0:
                yield branch

    def _release(self, context: Context) -> None:
        self._contexts.remove(context)
        if self._pool:
            self._pool.remove(context.trunk)
        context.release()
        for gate in list(context.branches):
            self._drop(context, gate)

    def _drop(self, context: Context, gate: Any) -> None:
        if self._pool:
            self._pool.remove(context.branches[gate])
        del context.branches[gate], self._branches[context, gate]

    def _passes(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Cuts a wave into passes of at most `pass_tokens`, which bounds the activations."""
        if not self.backbone.rolls_back:
            yield from ([span] for span in spans)  # Each further piece would start over.
            return
        chunk: list[Span] = []
        room = self.pass_tokens
        for span in spans:
            start = span.start
            while start < span.stop:
                stop = min(span.stop, start + room)
                chunk.append(span if stop - start == len(span) else span.part(start, stop))
                room -= stop - start
                start = stop
                if room == 0:
                    yield chunk
                    chunk, room = [], self.pass_tokens
        if chunk:
            yield chunk
