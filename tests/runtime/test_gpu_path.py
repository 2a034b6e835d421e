"""What makes a step quick on a GPU, counted on the CPU."""

import random
from contextlib import ExitStack
from itertools import count

import pytest
import torch

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.runtime import flash, graphs, pooled_attention
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import KVCache
from lm_eval_tcr.runtime.focus import Part, relations
from lm_eval_tcr.runtime.gates import Gate, rescaling
from lm_eval_tcr.runtime.hooks import gated
from lm_eval_tcr.runtime.pool import SCRATCH, KVPool
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny
from tests.runtime.simulated_gpu import Cuda, Launches, Tape, plain_flash, simulated

TCR = {"heads": "0:1+2:3+3:0", "selector": "ranked", "drafts": False}


def launches_in_the_last_step(corrected, rows, in_place=True):
    counts = []
    with simulated(in_place), Launches() as launches:
        corrected.generate(
            [chr(ord("a") + row) * (1 + row % 2) for row in range(rows)],
            max_new_tokens=7,
            eos_token_id=[],
            repetition_penalty=1.1,
            on_text=lambda index, *_: index or counts.append(launches.count),
        )
    return counts[-1] - counts[-2]


@pytest.mark.parametrize(
    "settings", [{"mode": "base"}, {"tau": 0}, {"tau": 0, "scope": "token"}], ids=str
)
@pytest.mark.parametrize("in_place", [True, False])
def test_launches_do_not_grow_with_the_rows(llama, tokenizer, settings, in_place):
    corrected = CorrectedModel(llama, tokenizer, **TCR | settings)
    few, many = (launches_in_the_last_step(corrected, rows, in_place) for rows in (2, 5))
    assert few == many > 0


def test_graphs_take_most_launches_from_the_host(llama, tokenizer, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, mode="base", drafts=False, fast_linear=False)
    captured = launches_in_the_last_step(corrected, 2)
    monkeypatch.setattr(graphs, "SIZES", ())
    assert captured < 0.5 * launches_in_the_last_step(corrected, 2)


@torch.no_grad()
def test_rescalings_launches_do_not_grow_with_the_heads():
    def launches_with(heads):
        runner = Runner(Backbone(tiny.tiny_model("qwen2", num_attention_heads=heads)), pooled=True)
        context, gate = runner.open([5, 6, 7], 3, 2), rescaling(torch.full((4, heads), 0.5))
        for asked in (None, gate):
            runner.read([Query(context, asked, [2])])
        with Launches() as launches:
            runner.read([Query(context, gate, [2])])
        return launches.count

    assert launches_with(4) == launches_with(8)


@pytest.mark.slow
def test_a_thousand_steps_capture_each_layer_once_for_each_size(tokenizer, monkeypatch):
    corrected = CorrectedModel(tiny.tiny_model("qwen2", layers=1), tokenizer, mode="base")
    begun, begin = [], Cuda.begin
    monkeypatch.setattr(Cuda, "begin", lambda cuda: begun.append(1) or begin(cuda))
    prompts = [f"{n} pears. " * (1 + n % 9) for n in range(400)]
    with simulated(in_place=False) as made:
        corrected.generate(
            prompts, batch_size=3, do_sample=True, eos_token_id=list(range(50)), max_new_tokens=60
        )
    assert corrected._decoder.work.passes > 1000
    sizes = [size for _, (size, *_) in made[0].captured]
    assert len(set(sizes)) == len(sizes) == len(begun) / 2 > 1


@pytest.mark.slow
@torch.no_grad()
def test_the_layers_of_a_step_compile_as_one_graph():
    """Dynamo can't register a hook, so the gates' hooks are in place beforehand."""
    backbone, calls = Backbone(tiny.tiny_model("qwen2", layers=2)), []
    runner = Runner(backbone, pooled=True)
    plain, focused = runner.open([5, 6, 7, 8], 4), runner.open([9, 8, 7], 3, 2)
    focused.focus, focused.labels = tiny.random_focus(2), [Part.ITEM, Part.STEP, Part.STEP]
    with simulated(in_place=False):
        runner.read([Query(plain, None, [2])])
        runner.graphs = lambda *given: calls.append(given) or backbone.call_layer(*given)
        asked = [(plain, None, [3]), (focused, None, [0, 1, 2]), (plain, Gate("0:1"), [0, 1, 2])]
        expected = runner.read([Query(*query) for query in asked])[:, -1]

    def step(hidden):
        for layer, inputs, attend in calls:
            hidden = backbone.call_layer(layer, inputs._replace(hidden=hidden, scales=None), attend)
        return backbone.norm(hidden)

    with ExitStack() as stack:
        stack.enter_context(backbone._packed_attention())
        for layer, inputs, _ in calls:
            stack.enter_context(gated(backbone, layer, inputs.scales))
        states = torch.compile(step, fullgraph=True, backend="eager")(calls[0][1].hidden)
    torch.testing.assert_close(states[0], expected)


def test_a_gate_with_an_offset_is_replayed(llama, tokenizer):
    class Shifting:
        def gates(self, step):
            return [Gate("1:2", 0.5, [3.0] * 8), Gate("1:0+2:1")]

        def choose(self, step, votes):
            return votes[step.position % 2].token

    corrected = CorrectedModel(llama, tokenizer, corrector=Shifting, tau=0)
    (expected,) = corrected.generate("Alan got", max_new_tokens=10)
    with simulated() as made:
        (response,) = corrected.generate("Alan got", max_new_tokens=10)
    assert oracles.triggers_of(response) == oracles.triggers_of(expected)
    assert (1, (16, False, False)) in made[0].captured


@pytest.mark.parametrize("fault", ["synchronizing", "other numbers"])
def test_a_layer_that_cannot_be_captured_runs_eagerly_and_says_so(
    llama, tokenizer, caplog, monkeypatch, fault
):
    corrected = CorrectedModel(llama, tokenizer, mode="base", drafts=False)
    (expected,) = corrected.generate("Alan got", max_new_tokens=8)
    if fault == "synchronizing":
        mlp = llama.model.layers[2].mlp
        forward = mlp.forward
        mlp.forward = lambda hidden: forward(hidden) if hidden.isfinite().any() else hidden
    else:
        monkeypatch.setattr(Tape, "replay", lambda _: None)
    with simulated():
        assert corrected.generate("Alan got", max_new_tokens=8) == [expected]
    assert caplog.text.count("without CUDA graphs") == 1
    assert fault in caplog.text


@pytest.mark.parametrize("shift", [0, 1])
def test_the_check_of_flash_attention_sees_keys_that_are_one_slot_off(monkeypatch, shift):
    def shifted(query, stored, *rest):
        return plain_flash(query, stored[shift:], *rest)

    monkeypatch.setattr(flash, "flash_attention", shifted)
    for case in flash.CASES:
        assert flash._agrees(torch.device("cpu"), torch.bfloat16, 4, 2, 16, *case) == (shift == 0)


def test_a_replay_that_loses_its_keys_is_noticed(llama, tokenizer, caplog, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, mode="base", drafts=False)
    expected, replay = corrected.generate("Alan got", max_new_tokens=8), Tape.replay
    with simulated() as made:
        monkeypatch.setattr(
            Tape, "replay", lambda t: replay(t) or made[0]._buffers["fresh"].zero_()
        )
        assert corrected.generate("Alan got", max_new_tokens=8) == expected
    assert "its replay gives other numbers" in caplog.text


def test_the_pool_passes_the_check_at_load(any_model, tokenizer):
    with simulated():
        backbone = CorrectedModel(any_model, tokenizer, mode="base")._decoder.backbone
    assert (backbone.engine, backbone.pool_fault) == ("fast", None)


@pytest.mark.parametrize(
    ("part", "broken", "warning"),
    [
        ("relations", lambda *given: torch.zeros_like(relations(*given)), "gives other logits"),
        ("masked_attention", None, "can't be used"),
    ],
)
def test_a_pool_that_fails_the_check_is_left_out(
    llama, tokenizer, caplog, monkeypatch, part, broken, warning
):
    expected = CorrectedModel(llama, tokenizer, tau=0, **TCR).generate("Al", max_new_tokens=6)
    monkeypatch.setattr(pooled_attention, part, broken)
    with simulated():
        corrected = CorrectedModel(llama, tokenizer, tau=0, **TCR)
        monkeypatch.setattr(KVPool, "add", None)
        (response,) = corrected.generate("Al", max_new_tokens=6)
    assert oracles.triggers_of(response) == oracles.triggers_of(expected[0])
    assert f"the pool {warning}" in caplog.text


def test_masked_attention_copies_a_bounded_number_of_keys(llama, tokenizer, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, tau=0, scope="token", **TCR)
    prompts, copied, attend = ["a" * 25, "b", "c"], [], pooled_attention.masked_attention

    def counted(queries, keys, *rest):
        copied.append(len(keys) * keys.shape[2])
        return attend(queries, keys, *rest)

    expected = corrected.generate(prompts, max_new_tokens=4)
    monkeypatch.setattr(pooled_attention, "MOST_GATHERED", 64)
    monkeypatch.setattr(pooled_attention, "masked_attention", counted)
    with simulated(in_place=False):
        responses = corrected.generate(prompts, max_new_tokens=4)
    assert list(map(oracles.triggers_of, responses)) == list(map(oracles.triggers_of, expected))
    assert max(copied) == 64


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(lambda query, *_: query, "other numbers"), (None, "not callable")],
)
def test_flash_attention_that_fails_is_left_out(monkeypatch, caplog, kernel, reason):
    agrees = flash._agrees
    monkeypatch.setattr(flash, "_agrees", lambda _, *rest: agrees(torch.device("cpu"), *rest))
    monkeypatch.setattr(flash, "flash_attention", kernel)
    assert not flash.has_flash.__wrapped__(torch.device("cuda"), torch.bfloat16, 4, 2, 16)
    assert reason in caplog.text


def test_another_accelerator_says_that_it_has_no_graphs(llama, monkeypatch, caplog):
    monkeypatch.setattr(Backbone, "on_accelerator", True)
    assert graphs.graphs_for(Backbone(llama), None) is None
    assert "more slowly: the device is cpu" in caplog.text


def test_a_users_hook_keeps_the_layers_from_being_captured(llama):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "hooks" in graphs.obstacle(Backbone(llama))
    assert graphs.obstacle(Backbone(llama)) is None
    llama.model.layers[2].mlp.register_forward_hook(lambda *_: None)
    assert "hooks" in graphs.obstacle(Backbone(llama))


def test_a_hook_that_is_added_while_decoding_acts(llama, tokenizer):
    corrected = CorrectedModel(llama, tokenizer, mode="base", drafts=False)

    def decode(hooked_from):
        steps = count()
        with ExitStack() as hooks:

            def on_text(*_):
                if next(steps) == hooked_from:
                    mlp = llama.model.layers[2].mlp
                    hooks.enter_context(mlp.register_forward_hook(lambda *given: -9 * given[2]))

            return corrected.generate("Alan", max_new_tokens=14, eos_token_id=[], on_text=on_text)

    expected = decode(6)
    with simulated() as made:
        assert decode(6) == expected != decode(None)
    assert (2, (16, True, True)) in made[0].captured


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_short_and_long_spans_share_a_pass_and_read_nothing_unwritten(
    any_model, monkeypatch, in_place
):
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda like, size: like.new_full(size, torch.nan)
    )
    runner, short = Runner(Backbone(any_model), pooled=True), pooled_attention.SHORT_SPAN
    texts = [list(range(n, 2 * n + 1)) for n in (3, short + 1, short, short + 9, 1)]
    contexts = [runner.open(text, 2 * short) for text in texts]
    for left_out in (1, 0):
        queries = [Query(c, None, [len(c.tokens) - left_out - 1]) for c in contexts]
        with simulated(in_place):
            logits = runner.backbone.logits(runner.read(queries)[:, -1])
        expected = [oracles.next_logits(any_model, t[: len(t) - left_out]) for t in texts]
        torch.testing.assert_close(logits, torch.stack(expected), atol=1e-4, rtol=0)
    assert runner.work.passes == 2


def test_caches_keep_their_contents_while_others_come_and_go(monkeypatch):
    pool, draw, marks, repacks = KVPool(2, [1]), random.Random(0), {}, []
    repack = KVPool._repack
    monkeypatch.setattr(KVPool, "_repack", lambda *given: repacks.append(mark) or repack(*given))
    stores = [pool.tensor(number, torch.zeros(1, 1)) for number in range(3)]
    for mark in range(600):
        if len(marks) == 48:
            pool.remove(gone := draw.choice(list(marks)))
            del marks[gone]
        is_trunk = mark % 2 == 0
        cache = KVCache(draw.randint(97, 103), first_layer=int(not is_trunk), is_trunk=is_trunk)
        pool.add(cache)
        cache.length = cache.capacity
        marks[cache] = mark
        views = [*cache.keys_values.values(), *cache.residuals.values()]
        assert [len(view.fill_(mark)) for view in views] == [cache.capacity] * (1 + 2 * is_trunk)
        stores = [pool.tensor(number, store) for number, store in enumerate(stores)]
        for store in stores:
            store[SCRATCH] = -1
        for held, its_mark in marks.items() if mark % 20 == 0 else ():
            assert (
                torch.cat([*held.keys_values.values(), *held.residuals.values()]) == its_mark
            ).all()
    assert len(stores[1]) < 1.1 * 48 * 103
    assert sum(mark > 48 for mark in repacks) < 100


def test_cudnns_attention_is_off_during_a_pass_only(llama):
    seen = []
    llama.model.layers[0].register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    runner = Runner(Backbone(llama))
    runner.read([Query(runner.open([5, 6], 2), None, [1])])
    runner.backbone.uncached_logits([5, 6], [1])
    oracles.next_logits(llama, [5, 6])
    assert seen == [False, False, True]
