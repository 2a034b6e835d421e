import pytest
import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.training.scales import ScaleTraining
from tests import oracles

PROBLEMS = [own for name in ("moas", "objc") for own in get_family(name).problems(2, 3, "train")]


def test_losses_and_gradients_equal_one_plain_pass_for_each_problem(any_model, tokenizer):
    prompted = PromptedModel(any_model, tokenizer, PromptStyle(demonstrations=1))
    training = ScaleTraining(prompted, 1)
    scales = (0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))).requires_grad_()
    training.scales.data.copy_(scales.data)
    losses = training.add_gradients(PROBLEMS[::2]) + training.add_gradients(PROBLEMS[1::2])
    assert all(weight.grad is None for weight in any_model.parameters())
    for problem, loss in zip(PROBLEMS[::2] + PROBLEMS[1::2], losses, strict=True):
        request = prompted.request(problem)
        prompt, solution = list(request.tokens), prompted.solution_tokens(request, problem)
        with oracles.rescaled(any_model, scales, prompt):
            logits = any_model(input_ids=torch.tensor([prompt + solution])).logits[0]
        plain = F.cross_entropy(
            logits[len(prompt) - 1 : -1], torch.tensor(solution), reduction="sum"
        )
        plain.backward()
        assert loss == pytest.approx(plain.item(), rel=1e-4)
    assert (training.scales.grad - scales.grad).norm() < 1e-3 * scales.grad.norm()


def test_training_lowers_the_loss(llama, tokenizer):
    training = ScaleTraining(PromptedModel(llama, tokenizer, PromptStyle(demonstrations=0)), 12)
    losses = [sum(training.step(number, PROBLEMS[:2])) for number in range(12)]
    assert losses[-1] < 0.99 * losses[0]
