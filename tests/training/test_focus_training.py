from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import label_text
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.training import focus
from tests import oracles, tiny

PROBLEMS = get_family("llc").problems(3, 2, "train")


@pytest.mark.parametrize(
    ("any_model", "chat"), [("llama", False), ("qwen3", True)], indirect=["any_model"]
)
def test_losses_and_gradients_equal_one_plain_pass(any_model, tokenizer, monkeypatch, chat):
    monkeypatch.setattr(focus, "HANDICAP", 0)
    monkeypatch.setattr(focus, "CROWDING", 0)
    monkeypatch.setattr(focus.random.Random, "randint", lambda *_: 50)
    prompted = PromptedModel(any_model, tokenizer, PromptStyle(chat, demonstrations=0))
    trainer = focus.FocusTrainer(prompted, [])
    trainer.biases.data.normal_(generator=torch.Generator().manual_seed(0))
    losses = trainer.backward(PROBLEMS)
    gradients = [weight.grad for weight in trainer.parameters]
    trainer.biases.grad = trainer.scales.grad = None
    for problem, loss in zip(PROBLEMS, losses, strict=True):
        request = prompted.request(problem)
        response = prompted.solution_tokens(request, problem)
        response += [tiny.EOS] if chat else prompted.tokens_after(request, "\n\nProblem:")[:1]
        tokens, first = torch.tensor([[*request.tokens, *response]]), len(request.tokens) - 1
        positions = torch.arange(tokens.shape[1])[None]
        positions[:, first:] += 50
        labels = label_text(request, prompted.vocabulary, response)
        with oracles.focused(any_model, trainer.focus(), labels):
            output = any_model(tokens, torch.ones_like(tokens), position_ids=positions)
        plain = F.cross_entropy(output.logits[0, first:-1], torch.tensor(response), reduction="sum")
        plain.backward()
        assert loss == pytest.approx(plain.item(), rel=1e-4)
    for weight, gradient in zip(trainer.parameters, gradients, strict=True):
        assert (weight.grad - gradient).norm() < 1e-3 * gradient.norm()


def test_training_lowers_the_loss(llama, tokenizer):
    batches = [PROBLEMS[:1]] * 12
    trainer = focus.FocusTrainer(PromptedModel(llama, tokenizer, PromptStyle(True, "", 0)), batches)
    losses = list(map(trainer.take_step, batches))
    assert losses[-1] < 0.97 * losses[0]


def test_the_curriculum_grows_to_each_hop_count_and_never_past_it():
    problems = focus.curriculum(["parity_nl_30", "objc_6"], 40, 0)
    assert Counter(problem.family.name for problem in problems) == {"parity_nl": 40, "objc": 40}
    assert {split_of(problem.question) for problem in problems} == {"train"}
    assert max(problem.hops for problem in problems[:8]) < 8
    assert 25 < max(problem.hops for problem in problems[::2]) <= 30
    assert max(problem.hops for problem in problems[1::2]) == 6
