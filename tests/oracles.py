"""The plain versions: the whole context read again for every token and every head."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import RepetitionPenaltyLogitsProcessor


def attention_of(model, layer):
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if inner.config.model_type == "gpt2":
        return inner.transformer.h[layer].attn
    if inner.config.model_type == "gpt_neox":
        return inner.gpt_neox.layers[layer].attention
    return getattr(inner.model.layers[layer], "self_attn", None)  # A hybrid's may have none.


def output_projection(attention):
    """Not taken from `Layout`, so that a wrong module there can't go unnoticed."""
    names = {"GPT2Attention": "c_proj", "GPTNeoXAttention": "dense", "Lfm2Attention": "out_proj"}
    return getattr(attention, names.get(type(attention).__name__, "o_proj"))


def head_width(attention):
    names = {"GPTNeoXAttention": "head_size", "DeepseekV3Attention": "v_head_dim"}
    return getattr(attention, names.get(type(attention).__name__, "head_dim"))


@contextmanager
def columns_zeroed(model, head):
    """Removes a head by editing weights, an adapter's included, with no hook or gate."""
    attention = attention_of(model, head[0])
    columns = slice(head[1] * head_width(attention), (head[1] + 1) * head_width(attention))
    is_transposed = model.config.model_type == "gpt2"
    weights = [
        weight.data.T if is_transposed and "lora" not in name else weight.data
        for name, weight in output_projection(attention).named_parameters()
        if "lora_B" not in name and weight.dim() == 2
    ]
    saved = [weight[:, columns].clone() for weight in weights]
    for weight in weights:
        weight[:, columns] = 0
    try:
        yield
    finally:
        for weight, values in zip(weights, saved, strict=True):
            weight[:, columns] = values


@contextmanager
def output_replaced(model, head, replace, positions=slice(None)):
    attention = attention_of(model, head[0])

    def hook(_, inputs):
        heads = inputs[0].unflatten(-1, (-1, head_width(attention))).clone()
        heads[0, positions, head[1]] = replace(heads[0, positions, head[1]])
        return (heads.flatten(-2),)

    with output_projection(attention).register_forward_pre_hook(hook):
        yield


@contextmanager
def rescaled(model, scales, prompt):
    """Each head times its factor, from the prompt's last token on."""
    with ExitStack() as stack:
        for layer, factors in enumerate(scales):
            if (attention := attention_of(model, layer)) is None:
                continue

            def hook(_, inputs, factors=factors, attention=attention):
                width = head_width(attention)
                before, after = inputs[0].tensor_split([len(prompt) - 1], dim=1)
                return (torch.cat([before, after * factors.repeat_interleave(width).to(after)], 1),)

            stack.enter_context(output_projection(attention).register_forward_pre_hook(hook))
        yield


@contextmanager
def focused(model, focus, labels):
    """The model's own attention, with each query's biases added to its mask."""
    steps, parts = torch.tensor(labels) // 8, torch.tensor(labels) % 8
    count, acting = len(labels), [n for n, part in enumerate(parts) if part in (4, 5, 6)]
    related = (parts != 7).nonzero()[:, 0]

    def bias(layer, _, arguments, keywords):
        seen = keywords.get("attention_mask")
        seen = torch.ones(count, count, dtype=torch.bool).tril() if seen is None else seen[0, 0]
        seen = seen.cpu() if seen.dtype == torch.bool else seen.cpu() == 0
        mask = torch.zeros(len(focus.scales[0]), count, count).masked_fill(~seen, -torch.inf)
        for query in acting:
            offsets = (steps[related] - steps[query]).clamp(-7, 2) + 7
            table = focus.biases[layer, :, parts[query] - 4]
            mask[:, query, related] += table[:, parts[related], offsets]
        return arguments, keywords | {"attention_mask": mask[None].to(model.device, model.dtype)}

    def scale(layer, _, inputs):
        factors = torch.ones(count, len(focus.scales[0]))
        factors[acting] = focus.scales[layer]
        heads = inputs[0].unflatten(-1, (factors.shape[1], -1))
        return ((heads * factors[..., None].to(heads)).flatten(-2),)

    with ExitStack() as stack:
        for layer in range(len(focus.scales)):
            attention = attention_of(model, layer)
            hook = attention.register_forward_pre_hook(partial(bias, layer), with_kwargs=True)
            stack.enter_context(hook)
            projection = output_projection(attention)
            stack.enter_context(projection.register_forward_pre_hook(partial(scale, layer)))
        yield


def focus(model, prompt, weights, labels_of, count, eos):
    """`labels_of` takes the response's tokens so far."""
    response = []
    while len(response) < count and response[-1:] != [eos]:
        with focused(model, weights, labels_of(response)):
            response.append(int(next_logits(model, [*prompt, *response]).argmax()))
    return response


@torch.no_grad()
def next_logits(model, tokens):
    """With `logits_to_keep=1`, Gemma-4's upper layers would show hooks the last token alone."""
    inputs, last = torch.tensor([tokens], device=model.device), torch.tensor([len(tokens) - 1])
    return model(input_ids=inputs, use_cache=False, logits_to_keep=last).logits[0, -1]


def best_token(logits, tokens, penalty):
    processor = RepetitionPenaltyLogitsProcessor(float(penalty))
    return int(processor(torch.tensor([tokens]), logits[None].clone()).argmax())


def entropy(logits):
    return float(torch.distributions.Categorical(logits=logits).entropy())


def tcr(model, prompt, heads, tau, count, eos, penalty=1.0, scope="context"):
    """Returns the tokens, and (position, votes, before, after) for each trigger."""
    tokens, triggers = list(prompt), []
    for position in range(count):
        logits = next_logits(model, tokens)
        token = proposed = best_token(logits, tokens, penalty)
        if entropy(logits) > tau:
            votes = []
            for head in heads:
                first = len(prompt) - 1 if scope == "response" else -1
                in_part = output_replaced(model, head, torch.zeros_like, slice(first, None))
                with columns_zeroed(model, head) if scope == "context" else in_part:
                    votes.append(best_token(next_logits(model, tokens), tokens, penalty))
            counts = Counter(votes)
            token = next(vote for vote in votes if counts[vote] == max(counts.values()))
            triggers.append((position, votes, proposed, token))
        tokens.append(token)
        if token == eos:
            break
    return tokens[len(prompt) :], triggers


def rescale(model, prompt, scales, tau, count, eos):
    """As `tcr`, with the rescaled model's one vote."""
    tokens, triggers = list(prompt), []
    while len(tokens) < len(prompt) + count and tokens[len(prompt) :][-1:] != [eos]:
        logits = next_logits(model, tokens)
        token = proposed = int(logits.argmax())
        if entropy(logits) > tau:
            with rescaled(model, scales, prompt):
                token = int(next_logits(model, tokens).argmax())
            triggers.append((len(tokens) - len(prompt), [token], proposed, token))
        tokens.append(token)
    return tokens[len(prompt) :], triggers


def triggers_of(response):
    return [(t.position, t.vote_ids, t.before_id, t.after_id) for t in response.triggers]
