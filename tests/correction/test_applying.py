"""`apply_gates` under transformers' own `generate`, against edits by hand."""

import pytest
import torch

from lm_eval_tcr import Gate, TcrError, apply_gates
from tests import oracles, tiny

PROMPTS = [list(range(10, 22)), list(range(40, 47))]
SCALES = 2 * torch.rand(4, 4, generator=torch.Generator().manual_seed(0))


def generated(model, **options):
    tokens = torch.tensor([[tiny.EOS] * (12 - len(prompt)) + prompt for prompt in PROMPTS])
    mask = (tokens != tiny.EOS).long()
    output = model.generate(input_ids=tokens, attention_mask=mask, max_new_tokens=6, **options)
    return output[:, 12:].tolist()


def test_knockouts_act_together(llama):
    with oracles.columns_zeroed(llama, (0, 1)), oracles.columns_zeroed(llama, (2, 3)):
        expected = generated(llama)
    with apply_gates(llama, Gate("0:1"), Gate("2:3")):
        assert generated(llama) == expected
    assert generated(llama) != expected


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("adapted", [False, True])
def test_a_bundles_scales_act_from_the_prompts_last_token(llama, tmp_path, adapted, options):
    model = tiny.with_adapter(llama) if adapted else llama
    expected = [oracles.rescale(model, prompt, SCALES, -1, 6, tiny.EOS)[0] for prompt in PROMPTS]
    bundle = tiny.bundle_with_scales(tmp_path, SCALES, 0.5)
    with apply_gates(model, bundle=bundle, transfer=adapted, prompt_length=12):
        assert generated(model, **options) == generated(model, **options) == expected
    with apply_gates(model, bundle=bundle, transfer=adapted, prompt_length=1):
        assert generated(model, **options) != expected


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 5}])
def test_a_padded_batch_gets_what_each_prompt_gets_alone(options):
    """Gemma-4, since its upper layers see only the last of the prompt's tokens."""
    model, gate = tiny.tiny_model("gemma4_text"), Gate("1:2+2:0+2:1+3:0", scope="response")
    with apply_gates(model, gate, prompt_length=12):
        together = generated(model, **options)
    plain = {"use_cache": False, "output_hidden_states": True, "return_dict_in_generate": True}
    for prompt, tokens in zip(PROMPTS, together, strict=True):
        with apply_gates(model, gate, prompt_length=len(prompt)):
            beams = options.get("num_beams", 1)
            alone = model.generate(
                torch.tensor([prompt]), max_new_tokens=6, num_beams=beams, **plain
            )
        assert alone.sequences[0, len(prompt) :].tolist() == tokens


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_prompt_length_beyond_the_prompt_is_refused(llama, use_cache):
    gated = apply_gates(llama, Gate("0:1", scope="response"), prompt_length=40)
    with pytest.raises(TcrError, match="more than this prompt"), gated:
        generated(llama, use_cache=use_cache)


def test_padding_on_the_right_is_refused(llama):
    tokens = torch.tensor([[5, 6, 7], [5, 6, tiny.EOS]])
    gated = apply_gates(llama, Gate("0:1", scope="response"), prompt_length=3)
    with pytest.raises(TcrError, match="Pad on the left"), gated:
        llama.generate(tokens, attention_mask=(tokens != tiny.EOS).long(), max_new_tokens=1)


def test_a_cache_of_many_texts_is_refused(llama):
    gated = apply_gates(llama, Gate("0:1", scope="response"), prompt_length=3)
    with pytest.raises(TcrError, match="where a response begins"), gated:
        llama(input_ids=torch.tensor(PROMPTS[:1]), cache=object())


@pytest.mark.slow
@torch.no_grad()
def test_gates_act_in_a_model_that_was_compiled_before():
    model, tokens = tiny.tiny_model("llama", layers=1), torch.tensor(PROMPTS[:1])
    with oracles.columns_zeroed(model, (0, 1)):
        expected = model(tokens).logits
    model.compile(backend="eager")
    intact = model(tokens, use_cache=False).logits
    with apply_gates(model, Gate("0:1")):
        torch.testing.assert_close(model(tokens, use_cache=False).logits, expected)
    assert model(tokens, use_cache=False).logits.equal(intact)


def test_a_users_hook_sees_the_gated_heads_and_gradients_pass(llama):
    seen, offset = [], torch.arange(8.0)
    projection = llama.model.layers[1].self_attn.o_proj
    hook = projection.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    with hook, apply_gates(llama, Gate("1:2", offset=offset)):
        llama(input_ids=torch.tensor(PROMPTS[:1])).logits.sum().backward()
    assert seen[0][0, :, 16:24].equal(offset.expand(12, 8))
    gradient = llama.model.layers[1].self_attn.q_proj.weight.grad
    assert gradient[:16].any()
    assert not gradient[16:24].any()


def test_an_exception_leaves_the_model_as_it_was(llama):
    before = generated(llama)
    with pytest.raises(IndexError), apply_gates(llama, Gate("0:1+3:0")):
        llama(input_ids=torch.tensor([[tiny.VOCABULARY]]))
    assert not any(module._forward_pre_hooks for module in llama.modules())
    assert generated(llama) == before


@pytest.mark.parametrize(
    ("gates", "options", "message"),
    [
        ([], {}, "takes gates"),
        (["0:1"], {}, "takes gates"),
        ([Gate("0:1"), Gate("4:0")], {}, "out of range"),
        ([Gate("0:1", offset=[1.0])], {}, "offset"),
        ([Gate("0:1", scope="token")], {}, "cache"),
        ([Gate("0:1", scope="response")], {}, "prompt_length="),
        ([Gate("0:1")], {"prompt_length": 3}, "no effect"),
        ([], {"bundle": "smollm2-360m", "prompt_length": 3}, "32 layers"),
    ],
)
def test_mistakes_are_refused(llama, gates, options, message):
    with pytest.raises(TcrError, match=message), apply_gates(llama, *gates, **options):
        pass


def test_a_bundle_without_scales_is_refused(llama, tmp_path):
    bundle = tiny.bundle_with_focus(tmp_path, tiny.random_focus())
    with pytest.raises(TcrError, match="no learned scales"), apply_gates(llama, bundle=bundle):
        pass
