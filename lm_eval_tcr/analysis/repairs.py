"""What one knockout does on fresh problems, and how well entropy marks their errors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lm_eval_tcr.analysis.collecting import gold_trajectories
from lm_eval_tcr.analysis.teacher_forcing import ForcedText, TeacherForcing
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.storage.inspections import FreshSite, FreshSolution
from lm_eval_tcr.storage.sites import Site


class _Prediction(NamedTuple):
    entropy: float
    token: int
    right: float  # the probability of the right tokens, at a site


def fresh_solutions(
    forcing: TeacherForcing, problems: Sequence[Problem], head: Head | None
) -> list[FreshSolution]:
    trajectories = gold_trajectories(forcing, problems)
    # The very texts that were just read, so that their KV caches serve.
    texts = [ForcedText.predicting(gold.prompt, gold.tokens) for gold in trajectories]
    sizes = [len(text.positions) for text in texts]
    intact, gated = forcing.states(texts, [None, head and Gate(head)])
    solutions = []
    for trajectory, text, intact_states, gated_states in zip(
        trajectories, texts, intact.split(sizes), gated.split(sizes), strict=True
    ):
        sites = {site.index: site for site in trajectory.sites if site.type}
        before = list(_predictions(forcing, text, intact_states, sites))
        after = list(_predictions(forcing, text, gated_states, sites))
        fresh_sites = [
            FreshSite(
                type=site.type or 0,
                wrong=site.wrong,
                entropy=before[index].entropy,
                entropy_after=after[index].entropy,
                right_before=before[index].right,
                right_after=after[index].right,
                right_vote=after[index].token in site.right,
            )
            for index, site in sites.items()
        ]
        entropy = [prediction.entropy for prediction in before]
        solutions.append(FreshSolution(entropy=entropy, sites=fresh_sites))
    return solutions


def _predictions(
    forcing: TeacherForcing, text: ForcedText, states: torch.Tensor, sites: dict[int, Site]
) -> Iterator[_Prediction]:
    rows = (
        row
        for scores in forcing.scores([text], states)
        for row in zip(scores.entropy, scores.likeliest, scores.logits, strict=True)
    )
    for index, (entropy, token, logits) in enumerate(rows):
        right = float(logits.softmax(0)[sites[index].right].sum()) if index in sites else 0.0
        yield _Prediction(entropy, token, right)
