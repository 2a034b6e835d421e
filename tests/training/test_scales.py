import pytest
import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.training.scales import ScaleTrainer
from tests import oracles, tiny

PROBLEMS = [
    problem for name in ("moas", "objc") for problem in get_family(name).problems(2, 3, "train")
]


@pytest.mark.slow
def test_losses_and_gradients_equal_one_plain_pass_for_each_problem(any_model, tokenizer):
    assert_equal_to_plain_passes(any_model, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])
def test_so_do_those_of_the_general_engine(architecture, tokenizer):
    assert_equal_to_plain_passes(tiny.tiny_model(architecture), tokenizer)


def assert_equal_to_plain_passes(model, tokenizer):
    prompted = PromptedModel(model, tokenizer, PromptStyle(demonstrations=1))
    trainer = ScaleTrainer(prompted, [])
    scales = (0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))).requires_grad_()
    trainer.scales.data.copy_(scales.data)
    losses = trainer.backward(PROBLEMS[::2]) + trainer.backward(PROBLEMS[1::2])
    assert all(weight.grad is None for weight in model.parameters())
    for problem, loss in zip(PROBLEMS[::2] + PROBLEMS[1::2], losses, strict=True):
        request = prompted.request(problem)
        prompt, solution = list(request.tokens), prompted.solution_tokens(request, problem)
        with oracles.rescaled(model, scales, prompt):
            logits = model(input_ids=torch.tensor([prompt + solution])).logits[0]
        plain = F.cross_entropy(
            logits[len(prompt) - 1 : -1], torch.tensor(solution), reduction="sum"
        )
        plain.backward()
        assert loss == pytest.approx(plain.item(), rel=1e-4)
    assert (trainer.scales.grad - scales.grad).norm() < 1e-3 * scales.grad.norm()


def test_training_lowers_the_loss(llama, tokenizer):
    batches = [PROBLEMS[:2]] * 12
    trainer = ScaleTrainer(PromptedModel(llama, tokenizer, PromptStyle(demonstrations=0)), batches)
    losses = list(map(trainer.take_step, batches))
    assert losses[-1] < 0.99 * losses[0]
