"""Each intervention, on the model's `forward` and on our pass, against an edit by hand."""

import pytest
import torch

from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.hooks import knocked_out, recorded, scaled
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles

TOKENS = list(range(10, 22))


@torch.no_grad()
def our_logits(backbone, gate=None):
    runner = Runner(backbone)
    context, last = runner.open(TOKENS, len(TOKENS)), len(TOKENS) - 1
    return backbone.logits(runner.read([Query(context, gate, [last])])[0, -1])


def test_an_intervention_acts_on_both_kinds_of_pass_and_ends_with_its_block(any_model):
    backbone, head, scales = Backbone(any_model), Head(1, 2), torch.ones(4, 4)
    scales[head] = 0
    intact = oracles.next_logits(any_model, TOKENS)
    with oracles.columns_zeroed(any_model, head):
        expected = oracles.next_logits(any_model, TOKENS)
    assert not expected.allclose(intact, atol=1e-3)
    for intervention in (knocked_out(backbone, head), scaled(backbone, scales)):
        with intervention:
            for logits in (oracles.next_logits(any_model, TOKENS), our_logits(backbone)):
                torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert oracles.next_logits(any_model, TOKENS).equal(intact)


def test_a_gate_adds_to_the_intervention_around_it(llama):
    backbone = Backbone(llama)
    with oracles.columns_zeroed(llama, (1, 2)), oracles.columns_zeroed(llama, (1, 0)):
        expected = oracles.next_logits(llama, TOKENS)
    with knocked_out(backbone, Head(1, 2)):
        torch.testing.assert_close(our_logits(backbone, Gate("1:0")), expected, atol=1e-4, rtol=0)


def test_an_error_in_the_block_leaves_no_hook(llama):
    with pytest.raises(KeyboardInterrupt), recorded(Backbone(llama), range(4), [0]):
        raise KeyboardInterrupt
    assert not any(module._forward_pre_hooks for module in llama.modules())
