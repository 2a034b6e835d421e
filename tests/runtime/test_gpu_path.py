"""What makes a pass quick on a GPU, counted on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lm_eval_tcr.runtime import attention
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import KVCache
from lm_eval_tcr.runtime.gates import Gate, rescaling
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny


class Kernels(TorchDispatchMode):
    """Counts the operations that are not views, each of which a GPU has to launch."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += not operation.is_view
        return operation(*arguments, **keywords or {})


def padded_runner(model):
    backbone = Backbone(model)
    backbone.padded_attention = True
    return Runner(backbone)


@torch.no_grad()
def kernels_in_a_step(model, rows, gate):
    runner = padded_runner(model)
    contexts = [runner.open([10 + row] * (8 + row), 30, 4) for row in range(rows)]
    for asked in (None, gate):
        runner.read([Query(context, asked, [len(context.tokens) - 1]) for context in contexts])
    with Kernels() as kernels:
        runner.read([Query(context, gate, [len(context.tokens) - 1]) for context in contexts])
    return kernels.count


@pytest.mark.parametrize("gate", [None, Gate("0:1")])
def test_kernels_do_not_grow_with_the_rows(llama, gate):
    assert kernels_in_a_step(llama, 8, gate) == kernels_in_a_step(llama, 2, gate) > 0


def test_rescalings_kernels_do_not_grow_with_the_heads():
    few, many = (
        kernels_in_a_step(tiny.tiny_model("qwen2", num_attention_heads=n), 2, gate)
        for n in (4, 8)
        for gate in [rescaling(torch.full((4, n), 0.5))]
    )
    assert few == many


@torch.no_grad()
def test_short_and_long_spans_share_a_pass_and_read_nothing_unwritten(any_model, monkeypatch):
    reserve = KVCache.reserve

    def poisoned(cache, store, layer, like):
        return (
            store[layer] if layer in store else reserve(cache, store, layer, like).fill_(torch.nan)
        )

    monkeypatch.setattr(KVCache, "reserve", poisoned)
    runner, short = padded_runner(any_model), attention.SHORT_SPAN
    texts = [list(range(n, 2 * n + 1)) for n in (3, short + 1, short, short + 9, 1)]
    contexts = [runner.open(text, 2 * short) for text in texts]
    for left_out in (1, 0):
        queries = [Query(c, None, [len(c.tokens) - left_out - 1]) for c in contexts]
        logits = runner.backbone.logits(runner.read(queries)[:, -1])
        expected = [oracles.next_logits(any_model, t[: len(t) - left_out]) for t in texts]
        torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)
    assert runner.work.passes == 2


def test_cudnns_attention_is_off_during_a_pass_only(llama):
    seen = []
    llama.model.layers[0].register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    runner = padded_runner(llama)
    runner.read([Query(runner.open([5, 6], 2), None, [1])])
    runner.backbone.uncached_logits([5, 6], [1])
    oracles.next_logits(llama, [5, 6])
    assert seen == [False, False, True]
