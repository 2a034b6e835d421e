"""The scan's and the scales' passes on the device."""

import pytest
import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.training.scales import ScaleTrainer
from tests import oracles
from tests.analysis.test_scans import trajectory

PROBLEMS = get_family("llc").problems(2, 2, "train")


def test_the_scan_equals_one_pass_for_each_head_and_site(model, tokenizer):
    trajectories = [trajectory(100), trajectory(200)]
    scan = scans.Scan(PromptedModel(model, tokenizer), trajectories)
    texts = [p.prompt + p.tokens[: site.index] for p in trajectories for site in p.sites]
    for head in (Head(0, 1), Head(2, 0), Head(3, 3)):
        with oracles.columns_zeroed(model, head):
            expected = torch.stack([oracles.next_logits(model, text) for text in texts]).softmax(1)
        outcome = scan.outcome(head)
        assert outcome.vote == expected.argmax(1).tolist()
        assert outcome.right == pytest.approx(expected[:, [5, 6]].sum(1).tolist(), rel=2e-3, abs=0)


def plain_gradient(prompted):
    model = prompted.backbone.model
    scales = torch.ones(
        prompted.backbone.layer_count, prompted.backbone.head_count
    ).requires_grad_()
    for problem in PROBLEMS:
        request = prompted.request(problem)
        solution = prompted.tokens_after(request, problem.solution)
        tokens = torch.tensor([*request.tokens, *solution], device=model.device)
        with oracles.rescaled(model, scales, request.tokens):
            logits = model(input_ids=tokens[None, :-1], logits_to_keep=len(solution)).logits[0]
        loss = F.cross_entropy(logits.float(), tokens[-len(solution) :], reduction="sum")
        loss.backward(inputs=[scales])
    return scales.grad


def test_the_scales_get_the_plain_gradient_and_learn(model, half_model, tokenizer, record_property):
    models = [
        PromptedModel(m, tokenizer, PromptStyle(demonstrations=1)) for m in (model, half_model)
    ]
    exact, rounded = map(plain_gradient, models)
    bars = [1e-3, 2 * float((rounded - exact).norm() / exact.norm())]
    for prompted, bar in zip(models, bars, strict=True):
        trainer = ScaleTrainer(prompted, [PROBLEMS] * 6)
        trainer.backward(PROBLEMS)
        error = float((trainer.scales.grad - exact).norm() / exact.norm())
        losses = [trainer.take_step(PROBLEMS) for _ in range(6)]
        record_property(str(prompted.backbone.model.dtype), (error, bar, losses[0], losses[-1]))
        assert error < bar
        assert losses[-1] < losses[0]
