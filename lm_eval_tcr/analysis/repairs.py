"""What one knockout does on fresh problems, and how well entropy marks their errors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lm_eval_tcr.analysis.collecting import gold_passages
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel, Text
from lm_eval_tcr.analysis.sites import Site
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.gates import Gate, Head


class _Prediction(NamedTuple):
    entropy: float
    token: int
    right: float  # the probability of the right tokens, at a site


def fresh_records(
    passes: Passes, problems: Sequence[Problem], head: Head | None
) -> list[dict[str, Any]]:
    """For each gold solution: every token's entropy, and each typed site before and after."""
    passages = gold_passages(passes, problems)
    # The very texts that were just read, so that their caches serve.
    texts = [
        Text(tokens, list(range(len(passage.prompt) - 1, len(tokens))))
        for passage in passages
        for tokens in [(passage.prompt + passage.tokens)[:-1]]
    ]
    sizes = [len(text.positions) for text in texts]
    states = [own.split(sizes) for own in passes.states(texts, [None, head and Gate(head)])]
    records = []
    for passage, text, *both in zip(passages, texts, *states, strict=True):
        sites = {site.index: site for site in passage.sites if site.type}
        before, after = (list(_predictions(passes.prompted, text, own, sites)) for own in both)
        rows = [
            {
                "type": site.type,
                "wrong": site.wrong,
                "entropy": before[index].entropy,
                "entropy_after": after[index].entropy,
                "right_before": before[index].right,
                "right_after": after[index].right,
                "right_vote": after[index].token in site.right,
            }
            for index, site in sites.items()
        ]
        records.append({"entropy": [own.entropy for own in before], "sites": rows})
    return records


def _predictions(
    prompted: PromptedModel, text: Text, states: torch.Tensor, sites: dict[int, Site]
) -> Iterator[_Prediction]:
    index = 0
    for scores in prompted.scores([text], states):
        for entropy, token, row in zip(
            scores.entropy, scores.likeliest, scores.logits, strict=True
        ):
            right = float(row.softmax(0)[sites[index].right].sum()) if index in sites else 0.0
            yield _Prediction(entropy, token, right)
            index += 1
