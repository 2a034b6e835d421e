import pytest
import torch

from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.prompts import plain_prompt
from tests import tiny


@pytest.fixture(scope="module")
def model(tokenizer):
    return torn(tiny.tiny_model("llama", 2, tie_word_embeddings=False), tokenizer)


def torn(model, tokenizer):
    """It writes only a coin's two sides, and is so torn over the first that knockouts sway it."""
    sides = [tokenizer.encode(side, add_special_tokens=False)[0] for side in (" heads", " tails")]
    texts = [
        plain_prompt([], problem.question) + problem.solution.partition("starts")[0] + "starts"
        for problem in get_family("parity_nl").problems(2, 10, "train")
    ]
    with torch.no_grad():
        states = [model.base_model(torch.tensor([tokenizer.encode(t)]))[0][0, -1] for t in texts]
        usual, weight = torch.stack(states).mean(0), model.lm_head.weight
        direction = weight[0] - (weight[0] @ usual) / (usual @ usual) * usual
        weight.zero_()
        weight[sides] = torch.stack([direction, -direction])
    return model
