"""Plain versions of the rules that tests/oracles.py lacks. Each reads the whole context anew."""

import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lm_eval_tcr.decoding.randomness import digest, gumbel_noise, keyed_integer
from tests import oracles, tiny


def decode(prompt, count, choose):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(choose(tokens))
        if tokens[-1] == tiny.EOS:
            break
    return tokens[len(prompt) :]


def generate(model, prompt, count, **settings):
    inputs = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, **settings
    )
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def dola_token(model, tokens, layers):
    output = model(input_ids=torch.tensor([tokens], device=model.device), output_hidden_states=True)
    mature = output.logits[0, -1].log_softmax(0)
    unembed = model.get_output_embeddings()
    early = [unembed(output.hidden_states[layer][0, -1]).log_softmax(0) for layer in layers]

    def distance(premature):
        middle = (mature.exp() + premature.exp()) / 2
        return sum(torch.kl_div(side, middle, reduction=2) for side in (mature, premature))

    scores = mature - max(early, key=distance)
    scores[mature.exp() < 0.1 * mature.exp().max()] = -torch.inf
    return oracles.best_token(scores.cpu(), tokens, 1.2)


def sampled_token(model, tokens, seed, prompt_text, settings):
    """transformers' filters, and noise that is made on the CPU."""
    scores = oracles.next_logits(model, tokens)[None]
    for step in (
        RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"]),
        TemperatureLogitsWarper(settings["temperature"]),
        TopKLogitsWarper(settings["top_k"]),
        TopPLogitsWarper(settings["top_p"]),
    ):
        scores = step(torch.tensor([tokens]), scores)
    key = keyed_integer("draw", seed, digest(prompt_text, 0), len(tokens) - 1)
    return int((scores + gumbel_noise([key], torch.arange(scores.shape[1])[None])).argmax())
