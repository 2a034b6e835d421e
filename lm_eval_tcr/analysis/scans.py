"""The causal effect of knocking out each head (the paper's Eq. 3), exactly or after a screen."""

from collections.abc import Iterable, Sequence

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing, texts_of
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.hooks import scaled
from lm_eval_tcr.runtime.memory import frozen_weights
from lm_eval_tcr.storage.sites import Outcome, Site, Trajectory

SCREENED_SHARE = 0.2
# A gradient knows nothing of large effects, which gather in the first layers.
FIRST_LAYERS = 2
_SHARE_FOR_CORRECT_SITES = 0.1


def sites_of(trajectories: Iterable[Trajectory]) -> list[Site]:
    return [site for trajectory in trajectories for site in trajectory.sites]


class Scan:
    """Each knockout resumes at its layer, and serves all the sites of a trajectory at once."""

    def __init__(self, prompted: PromptedModel, trajectories: Sequence[Trajectory]) -> None:
        self._forcing = TeacherForcing(prompted, prompted.heads)
        self._texts, self._sites = texts_of(trajectories), sites_of(trajectories)

    def outcome(self, head: Head | None) -> Outcome:
        """With `head` knocked out, or of the intact model."""
        (states,) = self._forcing.states(self._texts, [head and Gate(head)])
        outcome = Outcome([], [], [])
        for scores in self._forcing.scores(self._texts, states):
            sites = self._sites[len(outcome.vote) :][: len(scores.logits)]
            probabilities = scores.logits.softmax(1)
            outcome.written.extend(_mass(probabilities, [[s.written] for s in sites]).tolist())
            outcome.right.extend(_mass(probabilities, [s.right for s in sites]).tolist())
            outcome.vote.extend(scores.likeliest)
        return outcome


def estimated_gains(prompted: PromptedModel, trajectory: Trajectory) -> dict[int, torch.Tensor]:
    """To first order, what each knockout adds to the right tokens' probability: [layers, heads].

    There is one estimate for the wrong sites of each type, and under 0 one for all correct sites.
    """
    backbone = prompted.backbone
    groups = [site.type or 0 if site.wrong else 0 for site in trajectory.sites]
    scales = torch.ones(backbone.layer_count, backbone.head_count, requires_grad=True)
    advice = "The screen's gradients don't fit in memory. Use fewer hops, or --scan exact."
    with prompted.decoder.evaluating(), frozen_weights(backbone.model, advice):
        with scaled(backbone, scales):
            logits = backbone.uncached_logits(trajectory.context, trajectory.positions)
        right = _mass(logits.softmax(1), [site.right for site in trajectory.sites])
        return {
            group: -torch.autograd.grad(
                right[torch.tensor(groups) == group].sum(), scales, retain_graph=True
            )[0]
            for group in sorted(set(groups))
        }


def screen(
    gains: dict[int, torch.Tensor],
    share: float = SCREENED_SHARE,
    first_layers: int = FIRST_LAYERS,
    for_correct: float = _SHARE_FOR_CORRECT_SITES,
    heads: Sequence[Head] | None = None,
) -> list[Head]:
    """The heads worth an exact look, given the sums of `estimated_gains`. Types take turns.

    Correct sites add `for_correct` times as many heads as the errors do. `heads` are those that
    exist, where some layers have fewer than others.
    """
    layers, width = next(iter(gains.values())).shape
    heads = heads or [Head(layer, head) for layer in range(layers) for head in range(width)]
    gains = {kind: gain[tuple(torch.tensor(heads).T)] for kind, gain in gains.items()}
    count = max(1, round(share * len(heads)))
    chosen: set[int] = set()
    if 0 in gains:
        chosen.update(_rising(gains[0])[: max(1, round(for_correct * count))])
        count += len(chosen)
    for ranked in zip(*(_rising(-gain) for kind, gain in gains.items() if kind), strict=True):
        if len(chosen) < count:
            chosen.update(ranked)
    first = sorted({head.layer for head in heads})[:first_layers]
    return [head for index, head in enumerate(heads) if index in chosen or head.layer in first]


def _rising(values: torch.Tensor) -> list[int]:
    return values.flatten().argsort(stable=True).tolist()


def _mass(probabilities: torch.Tensor, tokens: list[list[int]]) -> torch.Tensor:
    pairs = zip(probabilities, tokens, strict=True)
    return torch.stack([row[wanted].sum() for row, wanted in pairs])
