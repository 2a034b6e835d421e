"""What an export measures on the model, with gates and not with the adapters that it writes."""

from collections.abc import Iterable
from typing import Any

import torch

from lm_eval_tcr.decoding.prompting import PromptStyle, encode_prompt
from lm_eval_tcr.problems import Family
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Head, rescaling
from lm_eval_tcr.runtime.hooks import gate_applied, knocked_out, scaled
from lm_eval_tcr.storage.exports import Reference, ScalesGap

TRIAL_TEXT = (
    "Mia has 3 pears, Leo has 8 plums, and Ada has 5 figs. Mia flips the coin, and Leo doesn't. "
    "Mia and Leo have 3 + 8 = 11 fruits. With Ada, they have 11 + 5 ="
)
_REFERENCE_TOKENS, _SOLUTIONS = 10, 3


def references(layout: Layout, tokenizer: Any, heads: Iterable[Head]) -> dict[Head, Reference]:
    """Each at the place in a short text where the knockout matters most, and so outweighs noise."""
    text = encode_prompt(tokenizer, TRIAL_TEXT)
    intact, tokens = _logprobs(layout, text).topk(_REFERENCE_TOKENS)
    found = {}
    for head in heads:
        with knocked_out(layout, head):
            adapted = _logprobs(layout, text).gather(1, tokens)
        at = int((adapted - intact).std(1).argmax())
        found[head] = Reference(
            prompt=text[: at + 1],
            tokens=tokens[at].tolist(),
            intact=intact[at].tolist(),
            adapted=adapted[at].tolist(),
        )
    return found


def scales_gap(
    layout: Layout, tokenizer: Any, style: PromptStyle, scales: torch.Tensor, families: list[Family]
) -> ScalesGap:
    """On the demonstrations that follow those in the prompt."""
    chosen = []
    for family in families:
        for problem in family.demonstrations(style.demonstrations + _SOLUTIONS)[-_SOLUTIONS:]:
            prompt = list(style.request(tokenizer, problem).tokens)
            solution = tokenizer.encode(problem.solution, add_special_tokens=False)
            chosen.append(_choices(layout, scales, prompt + solution[:-1], len(prompt) - 1))
    intact, in_response, everywhere = torch.cat(chosen, 1)
    return ScalesGap(
        solutions=len(chosen),
        tokens=len(intact),
        changed=int((in_response != intact).sum()),
        different=int((in_response != everywhere).sum()),
    )


def _choices(layout: Layout, scales: torch.Tensor, text: list[int], first: int) -> torch.Tensor:
    """The likeliest tokens: with no scales, with scales from `first` on, and with them all over."""
    rows = [_logprobs(layout, text).argmax(1)]
    in_response = gate_applied(layout, rescaling(scales), lambda: len(text) - first)
    for edit in in_response, scaled(layout, scales):
        with edit:
            rows.append(_logprobs(layout, text).argmax(1))
    return torch.stack(rows)[:, first:]


@torch.no_grad()
def _logprobs(layout: Layout, tokens: list[int]) -> torch.Tensor:
    logits = layout.model(input_ids=layout.tensor([tokens]), use_cache=False).logits
    return logits[0].float().log_softmax(1).cpu()
