from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.runtime import memory
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import common_length
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import Gate, Head, parse_heads
from lm_eval_tcr.runtime.kernels import TRIALS, LinearKernels
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny


@pytest.mark.parametrize(
    "heads", ["0:7+3:11", " 0:7 ; 3:11", ["0:7", (3, 11)], [[0, 7], Head(3, 11)]]
)
def test_heads_are_read_in_order(heads):
    assert parse_heads(heads) == (Head(0, 7), Head(3, 11))


@pytest.mark.parametrize("heads", ["", 0.1, 614, "0:7+", "-1:2", "0:7+0:7", "a:b", [], "0:1:2"])
def test_bad_heads_are_refused(heads):
    with pytest.raises(TcrError, match="heads"):
        parse_heads(heads)


@settings(derandomize=True, database=None)
@given(*[st.lists(st.integers(0, 1), max_size=12)] * 3)
def test_common_length(shared, first, second):
    first, second = shared + first, shared + second
    pairs = [a == b for a, b in zip(first, second, strict=False)]
    assert common_length(first, second) == [*pairs, False].index(False)


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
@torch.no_grad()
def test_logits_after_small_passes_and_a_roll_back_past_the_window(any_model, pooled):
    backbone = Backbone(any_model)
    runner = Runner(backbone, resume_layers=[1], pooled=pooled)
    runner.pass_tokens = 7
    first = list(range(10, 60))
    second = first[:15] + list(range(100, 120))
    context = runner.open(first, 50)
    for tokens in (first, second):
        context.rewrite(tokens)
        for gate in (None, Gate("2:1")):
            positions = [17, 18, len(tokens) - 1]
            logits = backbone.logits(runner.read([Query(context, gate, positions)])[:, -1])
            with oracles.columns_zeroed(any_model, (2, 1) if gate else (2, 99)):
                expected = any_model(input_ids=torch.tensor([tokens])).logits[0, positions]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_every_linear_kernel_equals_the_plain_one(bias, dtype):
    torch.manual_seed(0)
    linear = torch.nn.Linear(24, 40, bias=bias, dtype=dtype)
    kernels = LinearKernels(linear)
    for rows in (0, 1, 5, 70):
        inputs = torch.randn(1, rows, 24, dtype=dtype)
        expected = linear(inputs)
        with kernels.installed():
            for _ in range(12):
                torch.testing.assert_close(linear(inputs), expected)


@pytest.mark.parametrize(
    ("seconds", "calls"), [([3, 1, 2], [3, 94, 3]), ([1.1, 1.05, 1], [TRIALS, TRIALS, 70])]
)
def test_the_quickest_kernel_is_kept_and_hopeless_ones_leave_early(monkeypatch, seconds, calls):
    linear, used = torch.nn.Linear(2, 2), []
    kernels = LinearKernels(linear)
    kernels.kernels = [lambda *_, n=n: used.append(n) for n in range(3)]
    clock = SimpleNamespace(perf_counter=lambda: sum(seconds[n] for n in used))
    monkeypatch.setattr("lm_eval_tcr.runtime.kernels.time", clock)
    with kernels.installed():
        for _ in range(100):
            linear(torch.ones(1, 2))
    assert [used.count(n) for n in range(3)] == calls


def test_a_gate_that_moves_nothing_is_refused(llama, tokenizer):
    for layer in llama.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    with pytest.raises(TcrError, match="leaves its logits unchanged"):
        CorrectedModel(llama, tokenizer, heads="0:0")


def test_a_length_at_which_rotary_frequencies_switch_is_refused(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny.tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    with pytest.raises(TcrError, match="context of 64"):
        CorrectedModel(model, tokenizer, mode="base").generate("Go", max_new_tokens=70)


def test_a_model_split_by_accelerate_gives_the_same_text(tokenizer, tmp_path):
    """Offloading goes through the hooks that `parallelize=True` installs between devices."""
    from accelerate import dispatch_model

    def text(model):
        corrected = CorrectedModel(model, tokenizer, heads="0:1+2:3+3:0", selector="ranked")
        return corrected.generate(["Alan got", "Lila got 3"], max_new_tokens=12)

    places = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    split = dispatch_model(tiny.tiny_model("qwen2"), places, offload_dir=tmp_path)
    assert [r.tokens for r in text(split)] == [r.tokens for r in text(tiny.tiny_model("qwen2"))]


def test_the_digest_sees_one_weight_and_an_adapters_switch(llama):
    before = weights_digest(llama)
    assert weights_digest(tiny.tiny_model("llama")) == before
    llama.model.layers[2].mlp.up_proj.weight.data[7, 3] += 1e-6
    assert weights_digest(llama) != before
    adapted = tiny.with_adapter(llama)
    switched_on = weights_digest(adapted)
    with adapted.disable_adapter():
        assert weights_digest(adapted) != switched_on


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n", encoding="ascii")
    (tmp_path / "memory.max").write_text("max\n", encoding="ascii")
    assert memory._container_headroom(tmp_path) == []
    (tmp_path / "memory.max").write_text("1000\n", encoding="ascii")
    assert memory._container_headroom(tmp_path) == [700]
