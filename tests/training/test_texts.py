"""Gradients through the shared prefix, against whole passes of the model's `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.training.lofit import HeadVectors
from lm_eval_tcr.training.texts import TextTrainer, TrainingText, schedule, tokens_read
from lm_eval_tcr.training.trainer import ParameterGroup
from tests import tiny

START = list(range(5, 25))
BATCH = [
    TrainingText("a_2", torch.tensor([*START, 30, 31, 32]), [20, 22], [[7], [8]]),
    TrainingText("b_c_2", torch.tensor(range(40, 55)), [14], [[9]]),
    TrainingText("a_3", torch.tensor([*START, 33, 34]), [18, 19, 21], [[10], [11], [12]]),
]


def gradients_both_ways(model, backbone, parameters):
    logits = [model(input_ids=text.tokens[None]).logits[0, text.positions] for text in BATCH]
    plain = F.cross_entropy(torch.cat(logits).float(), torch.tensor([7, 8, 9, 10, 11, 12]))
    expected = parameters_to_vector(torch.autograd.grad(plain, parameters))
    trainer = TextTrainer(backbone, [ParameterGroup(parameters, 0.1)], [BATCH], seed=0)
    assert trainer.backward(BATCH) == pytest.approx([plain.item()], rel=0.02)
    return parameters_to_vector(weight.grad for weight in parameters), expected


def test_gradients_are_those_of_whole_passes(any_model):
    backbone = Backbone(any_model)
    parameters = [weight for weight in any_model.parameters() if weight.requires_grad]
    gradient, expected = gradients_both_ways(any_model, backbone, parameters)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("scales", [True, False])
def test_head_vectors_learn_in_bfloat16_and_from_a_late_layer(llama, scales):
    model = llama.to(torch.bfloat16).requires_grad_(False)
    backbone = Backbone(model)
    vectors = HeadVectors(backbone, [Head(3, 0), Head(2, 3), Head(2, 1)], scales, seed=0)
    with vectors.applied():
        gradient, expected = gradients_both_ways(model, backbone, [vectors.values])
    assert gradient.dtype == torch.float32
    assert (gradient - expected).norm() < 0.1 * expected.norm()


def test_a_scale_of_minus_one_is_a_knockout_and_ranks_first():
    model, tokens = tiny.tiny_model("qwen3"), torch.tensor([START])
    vectors = HeadVectors(Backbone(model), [Head(0, 1), Head(2, 3), Head(2, 0)], True, seed=0)
    with torch.no_grad():
        vectors.values.zero_()[1] = -1
        with vectors.applied():
            logits = model(tokens).logits
        model.model.layers[2].self_attn.o_proj.weight[:, 48:] = 0
        assert torch.allclose(logits, model(tokens).logits, atol=1e-4)
    assert vectors.largest(1) == [Head(2, 3)]


def test_a_family_reads_its_shared_prefix_once():
    assert tokens_read(BATCH) == 18 + (23 - 18) + (22 - 18) + 15


def test_each_epoch_has_every_text_once_in_batches_of_texts_or_sites():
    texts = [TrainingText(f"a_{n}", torch.zeros(9), [1, 2, 3], []) for n in range(10)]
    for in_sites, sizes in ((False, [4, 4, 2]), (True, [2] * 5)):
        batches = schedule(texts, 2, 4, in_sites, seed=0)
        assert list(map(len, batches)) == sizes * 2
        order = [text.task for batch in batches for text in batch]
        assert len({*order[:10]}) == len({*order[10:]}) == 10 and order[:10] != order[10:]
