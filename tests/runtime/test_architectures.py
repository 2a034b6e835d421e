"""Each architecture of docs/supported-models.md, on a tiny random model, against the oracles."""

import re
from pathlib import Path

import pytest
import torch

from lm_eval_tcr import CorrectedModel, Gate, TcrError, apply_gates
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import ForcedText, TeacherForcing
from lm_eval_tcr.runtime.hooks import scaled
from lm_eval_tcr.runtime.residuals import residuals_at
from tests import oracles, tiny

# By the name in the docs: the `model_type`, its engine, and whether the logit lens reads it.
TESTED = {
    "Llama": ("llama", "fast", True),
    "Mistral": ("mistral", "fast", True),
    "Mixtral": ("mixtral", "fast", True),
    "Qwen2, Qwen2.5": ("qwen2", "fast", True),
    "Qwen3": ("qwen3", "fast", True),
    "Qwen3-MoE": ("qwen3_moe", "fast", True),
    "Gemma-2": ("gemma2", "fast", True),
    "Gemma-3": ("gemma3_text", "fast", True),
    "Phi-3": ("phi3", "fast", True),
    "Phi-4-mini": ("phi3", "fast", True),
    "OLMo-2": ("olmo2", "fast", False),
    "OLMo-3": ("olmo3", "fast", False),
    "SmolLM3": ("smollm3", "fast", True),
    "GPT-2": ("gpt2", "general", True),
    "GPT-NeoX, Pythia": ("gpt_neox", "general", True),
    "Granite": ("granite", "general", False),
    "Cohere": ("cohere", "general", False),
    "Gemma-4": ("gemma4_text", "general", False),
    "gpt-oss": ("gpt_oss", "general", True),
    "Llama-4": ("llama4_text", "general", True),
    "DeepSeek-V3": ("deepseek_v3", "general", True),
    "Qwen3.5": ("qwen3_5_text", "general", False),
    "Qwen3-Next": ("qwen3_next", "general", False),
    "LFM2": ("lfm2", "general", False),
}
_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3}
PHI_4_MINI = {
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "original_max_position_embeddings": 1024,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.75},
}
# Longer than the window. The hybrids have attention in the odd layers.
PROMPT, HEADS = list(range(20, 38)), [(1, 2), (3, 0)]


def model_of(name):
    return tiny.tiny_model(TESTED[name][0], **(PHI_4_MINI if name == "Phi-4-mini" else {}))


def assert_votes_as_the_oracle(model, tokenizer, prompts, count, tau=0, scope="context"):
    settings = {"heads": HEADS, "selector": "ranked", "tau": tau, "scope": scope}
    corrected = CorrectedModel(model, tokenizer, **settings)
    responses = corrected.generate(prompts, max_new_tokens=count, eos_token_id=tiny.EOS)
    for prompt, response in zip(prompts, responses, strict=True):
        expected = oracles.tcr(model, prompt, HEADS, tau, count, tiny.EOS, scope=scope)
        assert (response.tokens, oracles.triggers_of(response)) == expected
    return corrected, responses


@pytest.mark.slow
@pytest.mark.parametrize("name", TESTED)
def test_an_architecture(name, tokenizer, caplog):
    model, (_, engine, has_lens) = model_of(name), TESTED[name]
    corrected, (response,) = assert_votes_as_the_oracle(model, tokenizer, [PROMPT], 4)
    assert corrected.engine == engine
    assert ("Engine: general" in caplog.text) == (engine == "general")
    assert "cache can't be used" not in caplog.text

    # A scan, of two texts that share a beginning.
    prompted = PromptedModel(model, tokenizer)
    backbone, forcing = prompted.backbone, TeacherForcing(prompted, prompted.heads)
    texts = [[*PROMPT, *response.tokens], [*PROMPT[:14], 7, 8, 9]]
    for tokens in texts:
        (states,) = forcing.states([ForcedText(tokens, [15, 16])], [Gate([HEADS[0]])])
        with torch.no_grad(), oracles.columns_zeroed(model, HEADS[0]):
            expected = model(input_ids=torch.tensor([tokens])).logits[0, [15, 16]]
            torch.testing.assert_close(backbone.logits(states), expected, atol=2e-4, rtol=0)
        assert not expected[-1].allclose(oracles.next_logits(model, tokens[:17]), atol=1e-2)

    # The screen's gradient, and the user's gates.
    scales, factor = torch.ones(4, 4, requires_grad=True), torch.ones((), requires_grad=True)
    with scaled(backbone, scales):
        backbone.uncached_logits(PROMPT, [15])[0, 9].backward()
    with oracles.output_replaced(model, HEADS[0], lambda output: output.clone() * factor):
        model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0, 15, 9].backward()
    torch.testing.assert_close(scales.grad[HEADS[0]], factor.grad, atol=1e-4, rtol=1e-3)
    with apply_gates(model, Gate(HEADS, scope="response"), prompt_length=len(PROMPT)):
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        output = model.generate(torch.tensor([PROMPT]), max_new_tokens=2, **options)
    with (
        oracles.output_replaced(model, HEADS[0], torch.zeros_like, slice(-2, None)),
        oracles.output_replaced(model, HEADS[1], torch.zeros_like, slice(-2, None)),
    ):
        expected = model(input_ids=output.sequences[:, :-1], use_cache=False).logits[0, -2:]
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=2e-4, rtol=0)

    if has_lens:
        assert residuals_at(backbone, PROMPT, [15])[0].heads.shape == (4, 4, 32)
    else:
        with pytest.raises(TcrError, match="lens would mislead"):
            residuals_at(backbone, PROMPT, [15])


def test_the_table_in_the_docs_is_what_is_tested():
    page = (Path(__file__).parents[2] / "docs" / "supported-models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+) \| `(\w+)` \| (\w+) \| (yes|no) \|$", page, re.MULTILINE)
    assert {name: (kind, engine, lens == "yes") for name, kind, engine, lens in rows} == TESTED
