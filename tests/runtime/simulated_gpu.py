"""Plain stand-ins for CUDA graphs and FlashAttention, so that the GPU's step runs on a CPU."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm_eval_tcr.decoding import scheduler
from lm_eval_tcr.runtime import flash, graphs
from lm_eval_tcr.runtime.architecture import Layout

READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class Launches(TorchDispatchMode):
    """Counts what the host would launch. A view is free, and a stand-in counts once."""

    count = depth = 0

    def __enter__(self):
        Launches.count = 0
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        Launches.count += not (operation.is_view or Launches.depth)
        return operation(*arguments, **keywords or {})


@contextmanager
def one_launch():
    Launches.count, Launches.depth = Launches.count + 1, 1
    try:
        yield
    finally:
        Launches.depth = 0


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it writes nothing when it is captured, and keeps only addresses."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        writes = operation._schema.is_mutable
        result = arguments[0] if writes else operation(*arguments, **keywords or {})
        if not operation.is_view:
            self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)

    @one_launch()
    def replay(self):
        for operation, arguments, keywords, result in self.operations:
            fresh = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                old.copy_(new)


class _NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation in READS:
            raise RuntimeError("called a synchronizing operation")
        return operation(*arguments, **keywords or {})


class Cuda:
    aside, never_waiting = nullcontext, _NoReads

    def begin(self):
        return Tape().__enter__()


@one_launch()
def plain_flash(query, stored, sequences, options):
    outputs, bounds = [], sequences.query_bounds.tolist()
    starts, counts = sequences.key_starts[options.layer].tolist(), sequences.key_counts.tolist()
    for begin, end, start, count in zip(bounds, bounds[1:], starts, counts, strict=False):
        assert end - begin <= sequences.most_queries and count <= sequences.most_keys
        history = stored[start : start + count]
        keys, values = history.repeat_interleave(query.shape[1] // stored.shape[2], 2).unbind(1)
        seen = torch.ones(end - begin, count, dtype=torch.bool).tril(count - (end - begin))
        if options.window and sequences.most_queries > 1:
            seen = seen.triu(count - (end - begin) - options.window + 1)
        scores = torch.einsum("qhd,khd->hqk", query[begin:end], keys) * options.scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


@contextmanager
def simulated(in_place=True):
    """Yields the `LayerGraphs` of each decoding in the block."""
    made = []

    def graphs_for(layout, call_layer):
        made.append(graphs.LayerGraphs(layout, call_layer, Cuda()))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layout, "on_accelerator", True)
        patch.setattr(scheduler, "graphs_for", graphs_for)
        patch.setattr(flash, "has_flash", lambda *_: in_place)
        patch.setattr(flash, "flash_attention", plain_flash)
        yield made


def step_of(kind):
    """The CPU's own step, or the GPU's with either of its kinds of attention."""
    if kind == "cpu":
        return nullcontext()
    return simulated({"flash": True, "masked": False}[kind])
