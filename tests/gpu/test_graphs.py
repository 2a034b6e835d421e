"""The captured step against the eager one, and FlashAttention against the masked kind."""

import pytest
import torch

from lm_eval_tcr import CorrectedModel, Gate
from lm_eval_tcr.decoding import scheduler
from lm_eval_tcr.runtime import flash, graphs
from tests import tiny
from tests.decoding.test_equivalence import HEADS, PROMPTS


@pytest.fixture(autouse=True)
def made(device, monkeypatch):
    """The `LayerGraphs` of each decoding."""
    if torch.device(device).type != "cuda":
        pytest.skip("only CUDA has graphs")
    made = []
    monkeypatch.setattr(
        scheduler, "graphs_for", lambda *given: made.append(graphs.graphs_for(*given)) or made[-1]
    )
    return made


class Recording:
    """Consults the gates at every token, and follows a text that rounding can't change."""

    def __init__(self):
        self.logits = []

    def fires(self, step):
        return True

    def gates(self, step):
        shift = [0.5] * self.head_dim
        return [Gate("0:1"), Gate("2:3", 0.5, shift, "response"), Gate("3:0", scope="token")]

    def choose(self, step, votes):
        self.logits += [step.logits, *(vote.logits for vote in votes)]
        return 10 + step.position


def logits_of(model, tokenizer):
    part = Recording()
    corrected = CorrectedModel(model, tokenizer, heads=HEADS, detector=part, corrector=part)
    part.head_dim = corrected._decoder.backbone.head_dim
    corrected.generate(PROMPTS * 2, max_new_tokens=12, batch_size=7)
    return torch.stack(part.logits)


def test_replays_give_the_eager_logits(model, half_model, tokenizer, made, monkeypatch, caplog):
    captured, rounded = logits_of(model, tokenizer), logits_of(half_model, tokenizer)
    assert all(len(each.captured) >= 2 * model.config.num_hidden_layers for each in made)
    assert "without CUDA graphs" not in caplog.text
    monkeypatch.setattr(graphs, "SIZES", ())
    monkeypatch.setattr(flash, "has_flash", lambda *_: False)
    exact, masked = logits_of(model, tokenizer), logits_of(half_model, tokenizer)
    assert (captured - exact).norm() < 1e-4 * exact.norm()
    assert (rounded - exact).norm() < 1.25 * (masked - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(28, 4, 128), (32, 32, 96), (9, 3, 64), (4, 2, 8)])
def test_flash_attention_reads_the_pool_in_place(device, dtype, shape):
    if torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("the GPU is too old for FlashAttention")
    for case in flash.CASES:
        assert flash._agrees(torch.device(device), dtype, *shape, *case), case


def test_a_layer_that_waits_for_the_gpu_runs_eagerly(device, tokenizer, caplog):
    model = tiny.tiny_model("llama").to(device)
    corrected = CorrectedModel(model, tokenizer, mode="base", drafts=False)
    expected = corrected.generate(PROMPTS, max_new_tokens=12)
    mlp = model.model.layers[2].mlp
    forward = mlp.forward
    mlp.forward = lambda hidden: forward(hidden) if hidden.isfinite().any() else hidden
    assert corrected.generate(PROMPTS, max_new_tokens=12) == expected
    assert caplog.text.count("without CUDA graphs") == 1
    assert torch.rand(2, device=device).isfinite().all()


@pytest.mark.parametrize("settings", [{"mode": "base"}, {"tau": 99}, {"tau": 0}], ids=str)
def test_a_step_waits_for_the_gpu_once_and_once_more_for_votes(device, tokenizer, settings):
    model = tiny.tiny_model("qwen2").to(device, torch.bfloat16)
    corrected = CorrectedModel(
        model, tokenizer, heads=HEADS, selector="ranked", drafts=False, **settings
    )
    asked = {"max_new_tokens": 12, "do_sample": True, "top_k": 20, "repetition_penalty": 1.1}
    counts = []
    with pytest.warns(UserWarning, match="synchroniz") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            corrected.generate(
                PROMPTS, on_text=lambda index, *_: index or counts.append(len(waits)), **asked
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert counts[-1] - counts[-2] == (2 if settings.get("tau") == 0 else 1)
