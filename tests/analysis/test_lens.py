import random

import pytest
import torch

from lm_eval_tcr import TcrError
from lm_eval_tcr.analysis.collecting import gold_trajectories
from lm_eval_tcr.analysis.lens import Lens
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.repairs import fresh_solutions
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.hooks import knocked_out
from lm_eval_tcr.runtime.residuals import residuals_at
from lm_eval_tcr.storage.sites import Site
from tests import oracles, tiny

TOKENS = random.Random(0).sample(range(tiny.VOCABULARY), 20)
SITE = Site(0, 1, [7, 9], 30, 30, 0.0)


def attention_output(model, layer):
    """What the layer adds to the residual stream at the last position."""
    seen, block = [], Backbone(model).layers[layer]
    normed = hasattr(block, "pre_feedforward_layernorm")
    module = (
        block.post_attention_layernorm if normed else oracles.output_projection(block.self_attn)
    )
    with module.register_forward_hook(lambda _, __, output: seen.append(output[0, -1])):
        oracles.next_logits(model, TOKENS)
    return seen[0]


def test_the_heads_sum_to_the_attention_output(any_model):
    (parts,) = residuals_at(Backbone(any_model), TOKENS, [19])
    for layer, heads in enumerate(parts.heads):
        torch.testing.assert_close(
            heads.sum(0), attention_output(any_model, layer), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"])
def test_the_lens_of_the_general_engine(architecture):
    model, seen = tiny.tiny_model(architecture), []
    projection = oracles.output_projection(oracles.attention_of(model, 1))
    with projection.register_forward_hook(lambda _, __, output: seen.append(output[0, -1])):
        (parts,) = residuals_at(Backbone(model), TOKENS, [19])
        with oracles.columns_zeroed(model, (1, 2)):
            oracles.next_logits(model, TOKENS)
    whole, without = seen[0], seen[-1]
    torch.testing.assert_close(parts.heads[1, 2], whole - without, atol=1e-4, rtol=0)
    torch.testing.assert_close(parts.middles[1], parts.states[1] + whole, atol=1e-4, rtol=0)


def test_a_bias_is_no_heads_share():
    model = tiny.tiny_model("llama", attention_bias=True)
    (parts,) = residuals_at(Backbone(model), TOKENS, [19])
    with oracles.columns_zeroed(model, (1, 2)):
        without = attention_output(model, 1)
    torch.testing.assert_close(parts.heads[1, 2], attention_output(model, 1) - without)


def test_a_model_whose_heads_do_not_add_up_is_refused():
    with pytest.raises(TcrError, match="don't add up"):
        residuals_at(Backbone(tiny.tiny_model("olmo2")), TOKENS, [19])


def test_the_last_layers_lens_is_the_models_prediction(any_model, tokenizer):
    prompted, head = PromptedModel(any_model, tokenizer), Head(1, 3)
    with knocked_out(prompted.backbone, head):
        (parts,) = residuals_at(prompted.backbone, TOKENS, [19])
    with oracles.columns_zeroed(any_model, head):
        logits = oracles.next_logits(any_model, TOKENS)
    standing, order = Lens(prompted).by_layer(parts, SITE), logits.argsort(descending=True).tolist()
    assert standing.predicted_rank[-1] == order.index(30) + 1
    assert standing.right_rank[-1] == min(order.index(7), order.index(9)) + 1
    expected = float(logits.softmax(0)[[7, 9]].max())
    assert standing.right_probability[-1] == pytest.approx(expected, rel=1e-3)
    assert not parts.heads[1, 3].any()


@pytest.mark.parametrize("final_norm", [True, False])
@torch.no_grad()
def test_the_four_measures_equal_their_formulas(llama, tokenizer, final_norm):
    prompted = PromptedModel(llama, tokenizer)
    (parts,) = residuals_at(prompted.backbone, TOKENS, [19])
    measures = Lens(prompted, final_norm).head_measures(parts, SITE, random.Random(1))
    entering = llama(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0, -1]
    middle = entering + attention_output(llama, 1)
    with oracles.columns_zeroed(llama, (1, 2)):
        without = entering + attention_output(llama, 1)

    def lens(vector):
        return llama.lm_head(llama.model.norm(vector) if final_norm else vector).softmax(0)

    share, others = 1 - lens(without) / lens(middle), random.Random(1).sample(range(512), 10)
    expected = {
        "eq4": share[30],
        "random_tokens": share[others].mean(),
        "unnormalised": (lens(middle) - lens(without))[30],
        "lens_probability": lens(middle - without)[30],
        "lens_logit": llama.lm_head(middle - without)[30],
    }
    for name, value in expected.items():
        assert getattr(measures, name)[1][2] == pytest.approx(float(value), rel=5e-3), name


def test_the_lens_of_a_half_precision_model_is_not_rounded(llama, tokenizer):
    vectors = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    half = Lens(PromptedModel(llama.bfloat16(), tokenizer)).logits(vectors)
    torch.testing.assert_close(half, Lens(PromptedModel(llama.float(), tokenizer)).logits(vectors))


def test_fresh_solutions_equal_plain_passes(llama, tokenizer):
    prompted, head = PromptedModel(llama, tokenizer, PromptStyle(demonstrations=0)), Head(2, 1)
    problems = get_family("moas").problems(2, 2, "validation")
    forcing = TeacherForcing(prompted, [head])
    record = fresh_solutions(forcing, problems, head)[1]
    (trajectory,) = gold_trajectories(forcing, problems[1:])
    assert len(record.entropy) == len(trajectory.tokens)
    sites = [site for site in trajectory.sites if site.type]
    assert len(sites) > 1
    for site, row in zip(sites, record.sites, strict=True):
        text = trajectory.prompt + trajectory.tokens[: site.index]
        before = oracles.next_logits(llama, text)
        with oracles.columns_zeroed(llama, head):
            after = oracles.next_logits(llama, text)
        names = ("entropy", "entropy_after", "right_before", "right_after")
        expected = [oracles.entropy(logits) for logits in (before, after)]
        expected += [float(logits.softmax(0)[site.right].sum()) for logits in (before, after)]
        assert [getattr(row, name) for name in names] == pytest.approx(expected, rel=1e-3)
