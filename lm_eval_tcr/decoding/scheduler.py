"""Continuous batching: keeps the batch full and within memory until all is written."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lm_eval_tcr.decoding.iteration import Iteration, RunningRow
from lm_eval_tcr.decoding.policy import Policy
from lm_eval_tcr.decoding.prompt_lookup import LookupIndex
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.speculative import Drafter
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.graphs import graphs_for
from lm_eval_tcr.runtime.kernels import LinearKernels
from lm_eval_tcr.runtime.memory import is_out_of_memory
from lm_eval_tcr.runtime.runner import Runner, Work
from lm_eval_tcr.storage.traces import Response

logger = logging.getLogger(__name__)

# The rest is left for activations, logits and other programs.
CACHE_SHARE_OF_FREE_MEMORY = 0.7
# Bounds the logits of an iteration.
MOST_DRAFTED = 512
# What a pass and each row in it cost, in tokens fed. A GPU's are an estimate.
CPU_COSTS, GPU_COSTS = (40.0, 1.3), (200.0, 2.0)

OnProgress = Callable[[int, Row, int], None]


@dataclass(frozen=True)
class Resources:
    """All that decides the cost, and nothing that decides the text."""

    batch_size: int = 1
    gated_heads: tuple[Head, ...] = ()
    branch_bytes: int | None = None
    drafts: bool = True
    fast_linear: bool = True


class Scheduler:
    def __init__(
        self,
        backbone: Backbone,
        vocabulary: Vocabulary,
        policy: Policy,
        resources: Resources,
        work: Work,
    ) -> None:
        kernels = LinearKernels(backbone.model) if resources.fast_linear else None
        self._backbone, self._heads = backbone, resources.gated_heads
        free = backbone.free_bytes() - (kernels.packed_bytes if kernels else 0)
        self._memory = int(CACHE_SHARE_OF_FREE_MEMORY * free)
        layers = {head.layer for head in self._heads}
        pooled = not backbone.pool_fault
        self._runner = Runner(backbone, layers, kernels=kernels, work=work, pooled=pooled)
        self._start_graphs()
        self._branch_bytes = resources.branch_bytes
        self._focus = policy.focus and policy.focus.to(backbone.device)
        # The general engine reads one text at a time, so more rows would only take memory.
        self._batch_size = 1 if backbone.general else resources.batch_size
        costs = CPU_COSTS if backbone.device.type == "cpu" else GPU_COSTS
        drafts = resources.drafts and backbone.rolls_back
        self._drafter = Drafter(vocabulary, *costs) if drafts else None
        meanwhile = self._drafter.learn if self._drafter else lambda: None
        self._iteration = Iteration(self._runner, policy, meanwhile)
        self._running: dict[RunningRow, tuple[int, LookupIndex | None]] = {}
        self._queue: deque[tuple[int, Request | Row]] = deque()

    def run(
        self,
        requests: Sequence[Request],
        new_row: Callable[[Request], Row],
        on_progress: OnProgress,
    ) -> Iterator[tuple[int, Response]]:
        """Yields each request's index and response as soon as it is finished.

        `on_progress` gets the index, the row, and the first of its tokens that is new.
        """
        # In this order, prompts that share a prefix are in the batch together.
        self._queue.extend(sorted(enumerate(requests), key=lambda item: item[1].tokens))
        try:
            while self._queue or self._running:
                self._admit(new_row, on_progress)
                self._advance(on_progress)
                for running in [running for running in self._running if running.row.finished]:
                    index, _ = self._running.pop(running)
                    self._runner.close(running.context)
                    yield index, running.row.response()
        finally:
            self._runner.clear()

    def _start_graphs(self) -> None:
        if not self._backbone.general:
            self._runner.graphs = graphs_for(self._backbone, self._backbone.call_layer)

    def _admit(self, new_row: Callable[[Request], Row], on_progress: OnProgress) -> None:
        while self._queue and len(self._running) < self._batch_size:
            index, waiting = self._queue[0]
            request = waiting.request if isinstance(waiting, Row) else waiting
            capacity = len(request.tokens) + request.max_new_tokens
            if not self._reserve(capacity):
                return
            self._queue.popleft()
            if isinstance(waiting, Request):
                waiting = new_row(waiting)
                on_progress(index, waiting, 0)
            context = self._runner.open(waiting.all_tokens, capacity, len(request.tokens))
            context.focus = self._focus if waiting.is_focused else None
            running = RunningRow(waiting, context)
            self._running[running] = index, self._lookup(waiting)

    def _lookup(self, row: Row) -> LookupIndex | None:
        if self._drafter is None:
            return None
        request = row.request
        start = request.prompt.rfind(request.question) if request.question else 0
        question = len(row.vocabulary.encode(request.prompt[max(start, 0) :]))
        lookup = self._drafter.lookup(request.tokens, question)
        for token in row.tokens:
            lookup.index(lookup.suffix, token)
            lookup.add(token)
        return lookup

    def _reserve(self, capacity: int) -> bool:
        """Whether one more row fits with all its branches; a lone row always does.

        Rebuilding dropped branches in every iteration would cost more than a smaller batch.
        """
        capacities = [capacity, *(running.context.trunk.capacity for running in self._running)]
        size, tokens = self._backbone.cache_bytes, sum(capacities)
        # One more for the last finished row, which stays to lend its prefix.
        trunks = size(tokens + max(capacities), residuals=len(self._runner.resume_layers))
        branches = sum(size(tokens, head.layer) for head in self._heads)
        budget = self._branch_bytes or max(self._memory - trunks, size(max(capacities)))
        if self._running and (branches > budget or trunks + branches > self._memory):
            return False
        self._runner.branch_budget = budget
        return True

    def _advance(self, on_progress: OnProgress) -> None:
        starts = {
            running: len(running.row.tokens)
            for running in self._running
            if not running.row.finished
        }
        if not starts:
            return
        for running in starts:
            lookup = self._running[running][1]
            if self._drafter and lookup:
                room = running.row.request.max_new_tokens - starts[running] - 1
                running.draft = self._drafter.draft(lookup, min(room, MOST_DRAFTED // len(starts)))
        if not self._iterate(list(starts)):
            self._shrink()
            return
        for running, start in starts.items():
            index, lookup = self._running[running]
            on_progress(index, running.row, start)
            if self._drafter and lookup:
                self._drafter.add(lookup, running.row.tokens[start:])
        if self._drafter:
            fed = sum(len(running.draft) + 1 for running in starts)
            kept = sum(len(running.row.tokens) - start for running, start in starts.items())
            self._drafter.account(len(starts), fed, kept)
            if not self._backbone.on_accelerator:
                self._drafter.learn()  # Waiting would gain nothing here.

    def _iterate(self, rows: list[RunningRow]) -> bool:
        """False if memory ran out. The failed iteration's tensors are free once this returns."""
        try:
            self._iteration.run(rows)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _shrink(self) -> None:
        """Halves the batch. All rows keep their text, and are read again."""
        if len(self._running) == 1:
            if self._runner.pass_tokens <= 16:
                raise TcrError(
                    "Out of memory with a batch of one. Lower max_new_tokens or branch_memory, "
                    "or load the model in a smaller dtype or with parallelize=True."
                )
            self._runner.pass_tokens //= 4
        self._batch_size = max(1, len(self._running) // 2)
        logger.warning("Out of memory: going on with a batch of %d.", self._batch_size)
        while self._running:
            running, (index, _) = self._running.popitem()
            self._queue.appendleft((index, running.row))
        self._runner.clear()
        self._start_graphs()
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
