"""The general engine, on a cache that can be rolled back, on one that can't, and on none."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_tcr import CorrectedModel, Gate, TcrError, apply_gates
from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny
from tests.runtime.test_architectures import HEADS, PROMPT, assert_votes_as_the_oracle

KINDS = ["gpt_oss", "lfm2"]  # A sliding window, and a recurrent state.


def general(model, tokenizer):
    backbone = Backbone(model)
    backbone.obstacle = "this is a test"
    return Decoder(backbone, tokenizer).backbone


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["context", "response", "token"])
@pytest.mark.parametrize("kind", KINDS)
def test_branches_that_lag_and_catch_up(kind, scope, tokenizer):
    prompts = [PROMPT * 3, [*PROMPT * 2, 5, 6]]
    model = tiny.tiny_model(kind)
    _, responses = assert_votes_as_the_oracle(model, tokenizer, prompts, 8, 3.5, scope)
    assert 1 < sum(len(response.triggers) for response in responses) < 12


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_roll_back_past_the_window(kind, tokenizer):
    model = tiny.tiny_model(kind)
    runner = Runner(general(model, tokenizer))
    runner.pass_tokens, first = 7, list(range(10, 60))
    context = runner.open(first, 60)
    for tokens in (first, [*first, 3, 4], [*first[:-1], 8], first[:15] + list(range(100, 120))):
        context.rewrite(tokens)
        for gate in (None, Gate("1:2")):
            state = runner.read([Query(context, gate, [len(tokens) - 1])])[:, -1]
            with oracles.columns_zeroed(model, (1, 2) if gate else (1, 99)):
                expected = oracles.next_logits(model, tokens)
            torch.testing.assert_close(
                runner.backbone.logits(state)[0], expected, atol=2e-4, rtol=0
            )


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_is_read_once(kind, tokenizer):
    model, read = tiny.tiny_model(kind), []
    corrected = CorrectedModel(model, tokenizer, mode="base", drafts=False)
    model.get_input_embeddings().register_forward_hook(lambda *hook: read.append(len(hook[2][0])))
    corrected.generate(PROMPT, max_new_tokens=5)
    assert read == [len(PROMPT), 1, 1, 1, 1]


@torch.no_grad()
def test_the_inner_states_of_dola_are_the_fast_engines(llama, tokenizer):
    states = []
    for backbone in (Backbone(llama), general(llama, tokenizer)):
        runner = Runner(backbone)
        states.append(runner.read([Query(runner.open(PROMPT, 20), None, [3, 17])], (0, 2)))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


def test_an_adapter(tokenizer):
    assert_votes_as_the_oracle(
        tiny.with_adapter(tiny.tiny_model("granite")), tokenizer, [PROMPT], 3
    )


def test_a_model_split_by_accelerate(tokenizer, tmp_path):
    from accelerate import dispatch_model

    places = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "ln_f", "h.0", "h.2")}
    places |= {"transformer.h.1": "disk", "transformer.h.3": "disk", "lm_head": "cpu"}
    split = dispatch_model(tiny.tiny_model("gpt2"), places, offload_dir=tmp_path)
    corrected = CorrectedModel(split, tokenizer, heads=HEADS, selector="ranked", tau=0)
    (response,) = corrected.generate(PROMPT, max_new_tokens=3)
    expected = oracles.tcr(tiny.tiny_model("gpt2"), PROMPT, HEADS, 0, 3, tiny.EOS)
    assert (response.tokens, oracles.triggers_of(response)) == expected


def test_a_forward_pass_that_the_fast_engine_misses_is_followed(llama, tokenizer, caplog):
    def rescale(_module, _inputs, output):
        output.logits.mul_(1.1)

    llama.register_forward_hook(rescale)
    corrected, (response,) = assert_votes_as_the_oracle(llama, tokenizer, [PROMPT], 2)
    assert (corrected.engine, "other logits" in caplog.text) == ("general", True)
    entropy = oracles.entropy(oracles.next_logits(llama, PROMPT))
    assert response.triggers[0].entropy == pytest.approx(entropy, abs=1e-4)


def test_a_cache_that_fails_the_check_is_not_used(tokenizer, caplog):
    def lose_positions(_module, arguments, keywords):
        if keywords.get("position_ids") is not None:
            keywords["position_ids"] = keywords["position_ids"] - keywords["position_ids"].min()
        return arguments, keywords

    model = tiny.tiny_model("gpt2")
    model.register_forward_pre_hook(lose_positions, with_kwargs=True)
    assert_votes_as_the_oracle(model, tokenizer, [PROMPT], 3, scope="response")
    assert "cache can't be used" in caplog.text


def test_a_model_that_looks_ahead_is_refused(tokenizer):
    with pytest.raises(TcrError, match=r"can't be gated.*other logits"):
        CorrectedModel(tiny.tiny_model("bert"), tokenizer, mode="base")


def test_heads_of_two_sizes_take_their_own_offsets():
    model, offset = tiny.tiny_model("gemma4_text"), torch.linspace(-1, 1, 24)
    with apply_gates(model, Gate("1:3+0:1", offset=offset)):
        logits = oracles.next_logits(model, PROMPT)
    with (
        oracles.output_replaced(model, (1, 3), lambda _: offset[:16]),
        oracles.output_replaced(model, (0, 1), lambda _: offset[16:]),
    ):
        torch.testing.assert_close(logits, oracles.next_logits(model, PROMPT))


def test_a_hybrid_has_heads_only_where_it_has_attention(tokenizer):
    model = tiny.tiny_model("lfm2")
    heads = PromptedModel(model, tokenizer).heads
    assert heads == [(layer, head) for layer in (1, 3) for head in range(4)]
    gains = {1: -1 - torch.arange(16.0).view(4, 4)}
    gains[1][::2] = 0
    assert scans.screen(gains, 5 / 8, 1, heads=heads) == heads[:5]
    with pytest.raises(TcrError, match=r"layer 2 has no attention \(layers 1, 3 do\)"):
        CorrectedModel(model, tokenizer, heads="1:0+2:0")
    with pytest.raises(TcrError, match="no head 0:1"):
        Layout(model).check_gate(Gate("0:1"))


def test_learned_scales_on_a_hybrid(tokenizer, tmp_path):
    model, scales = tiny.tiny_model("lfm2"), 2 * tiny.random_focus().scales
    scales[::2] = 1
    bundle = tiny.bundle_with_scales(tmp_path, scales, 0.0, heads="1:2")
    (response,) = CorrectedModel(model, tokenizer, bundle=bundle).generate(PROMPT, max_new_tokens=4)
    expected = oracles.rescale(model, PROMPT, scales, 0, 4, tiny.EOS)
    assert (response.tokens, oracles.triggers_of(response)) == expected


def test_focus_is_refused(tokenizer, tmp_path):
    bundle = tiny.bundle_with_focus(tmp_path, tiny.random_focus())
    with pytest.raises(TcrError, match=r"Focus needs the fast engine.*s_aux.*combine=majority"):
        CorrectedModel(tiny.tiny_model("gpt_oss"), tokenizer, bundle=bundle)


@pytest.mark.slow
def test_the_real_gpt2():
    name, heads = "openai-community/gpt2", [(9, 9), (9, 6)]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer.encode("When Mary and John went to the store, John gave a drink to")
    corrected = CorrectedModel(model, tokenizer, heads=heads, selector="ranked", tau=2.0)
    (response,) = corrected.generate(prompt, max_new_tokens=4)
    expected = oracles.tcr(model, prompt, heads, 2.0, 4, tokenizer.eos_token_id)
    assert (response.tokens, oracles.triggers_of(response)) == expected
    assert response.text.startswith(" Mary")
    assert response.triggers


def test_heads_that_are_projected_in_groups():
    """DeepSeek-V4's. The oracle zeroes the head's columns in its group's block of the weight."""
    sizes = {"head_dim": 8, "o_groups": 2, "num_key_value_heads": 1, "qk_rope_head_dim": 4}
    sizes |= dict.fromkeys(["o_lora_rank", "q_lora_rank", "moe_intermediate_size"], 8)
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 1}
    model = tiny.tiny_model("deepseek_v4", 1, layer_types=["sliding_attention"], **sizes)
    with apply_gates(model, Gate("0:2")):
        logits = oracles.next_logits(model, PROMPT)
    assert not logits.allclose(oracles.next_logits(model, PROMPT), atol=1e-2)
    model.model.layers[0].self_attn.o_a_proj.weight.data[8:, :8] = 0
    torch.testing.assert_close(logits, oracles.next_logits(model, PROMPT))
