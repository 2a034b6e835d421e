"""In bfloat16 texts part at near-ties, so these compare logits, at transformers' error."""

from contextlib import nullcontext

import pytest
import torch

from benchmarks.random_model import write_random_scales
from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.focus import Part, label
from lm_eval_tcr.runtime.gates import Gate, rescaling
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny

PROMPT_LENGTHS = (1100, 601, 257, 40)
# Tokens fed to each row in successive passes, as when drafts are checked and branches catch up.
STEPS = (1, 1, 3, 1, 8, 33, 1, 16, 63, 1)


def texts():
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(2, tiny.VOCABULARY, (len(PROMPT_LENGTHS), 2000), generator=generator)
    drawn[:, :200] = drawn[0, :200]
    return [row[: n + sum(STEPS)].tolist() for row, n in zip(drawn, PROMPT_LENGTHS, strict=True)]


def labels(prompt_length):
    """The question is the prompt's last 30 tokens, and an item or a step has 10."""
    question = [label(Part.ITEM, 1 + n // 10) for n in range(29)]
    response = [label(Part.STEP, 1 + n // 10) for n in range(sum(STEPS) + 1)]
    return [label(Part.CONTEXT)] * (prompt_length - 30) + question + response


@torch.no_grad()
def cached_logits(model, gate, focus):
    backbone = Backbone(model)
    runner = Runner(backbone, resume_layers=[2], pooled=True)
    contexts = [
        runner.open(text, len(text), n) for text, n in zip(texts(), PROMPT_LENGTHS, strict=True)
    ]
    for context, n in zip(contexts, PROMPT_LENGTHS, strict=True):
        context.focus, context.labels = focus, labels(n)
    logits = [[] for _ in contexts]
    for turn in range(len(STEPS)):
        asked = []
        for row, (n, so_far) in enumerate(zip(PROMPT_LENGTHS, logits, strict=True)):
            start = n + len(so_far)
            asked.append(list(range(start, start + STEPS[(turn + row) % len(STEPS)])))
        for each in dict.fromkeys([None, gate]):
            states = runner.read([Query(c, each, p) for c, p in zip(contexts, asked, strict=True)])
        pieces = backbone.logits(states[:, -1]).split(list(map(len, asked)))
        for so_far, piece in zip(logits, pieces, strict=True):
            so_far.extend(piece)
    return torch.stack([row for so_far in logits for row in so_far])


@torch.no_grad()
def whole_logits(model, edit):
    logits = []
    for text, prompt_length in zip(texts(), PROMPT_LENGTHS, strict=True):
        with edit(model, text[:prompt_length]):
            inputs = torch.tensor([text], device=model.device)
            logits.append(model(input_ids=inputs, logits_to_keep=sum(STEPS)).logits[0].float())
    return torch.cat(logits)


@pytest.mark.parametrize("kind", ["intact", "knockout", "rescale", "focus"])
def test_logits_are_as_exact_as_the_models_own(model, half_model, kind, tmp_path, record_property):
    scales = write_random_scales(model, tmp_path)
    focus = tiny.random_focus(*scales.shape).to(model.device) if kind == "focus" else None
    gate, edit = {
        "intact": (None, lambda *_: nullcontext()),
        "knockout": (Gate("2:3"), lambda edited, _: oracles.columns_zeroed(edited, (2, 3))),
        "rescale": (
            rescaling(scales),
            lambda edited, prompt: oracles.rescaled(edited, scales, prompt),
        ),
        "focus": (
            None,
            lambda edited, prompt: oracles.focused(edited, focus.to("cpu"), labels(len(prompt))),
        ),
    }[kind]
    exact = whole_logits(model, edit)
    others = {
        "ours in float32": cached_logits(model, gate, focus),
        "ours in bfloat16": cached_logits(half_model, gate, focus),
        "plain in bfloat16": whole_logits(half_model, edit),
    }
    errors = {name: float((other - exact).norm() / exact.norm()) for name, other in others.items()}
    for name, other in others.items():
        same = int((other.argmax(1) == exact.argmax(1)).sum())
        largest = float((other - exact).abs().max())
        record_property(
            name, f"error {errors[name]:.2g}, {largest=:.2g}, {same}/{len(other)} tokens"
        )
    assert errors["ours in float32"] < 1e-4
    assert errors["ours in bfloat16"] < 1.25 * errors["plain in bfloat16"]


def test_bfloat16_repeats_itself_at_one_batch_size(half_model, tokenizer):
    prompts = [f"{'Alan got 3 pears. ' * n}Lila" for n in range(8)]

    def responses():
        corrected = CorrectedModel(
            half_model, tokenizer, heads="0:1+2:3+3:0", selector="ranked", tau=1.5, seed=0
        )
        return corrected.generate(prompts, max_new_tokens=32, do_sample=True)

    first = responses()
    assert any(trigger.changed for response in first for trigger in response.triggers)
    assert responses() == first
