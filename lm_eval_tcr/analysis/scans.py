"""The causal effect of knocking out each head (the paper's Eq. 3), exactly or after a screen."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel, Text
from lm_eval_tcr.analysis.sites import Passage, Site
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.runtime.memory import is_out_of_memory

SCREENED_SHARE = 0.2
# A gradient knows nothing of large effects, which gather in the first layers.
FIRST_LAYERS = 2
_SHARE_FOR_CORRECT_SITES = 0.1


@dataclass(frozen=True)
class Outcome:
    """At each site: the probabilities of the written and of a right token, and the vote."""

    written: list[float]
    right: list[float]
    vote: list[int]


def texts_of(passages: Iterable[Passage]) -> list[Text]:
    return [Text(own.context, own.positions, len(own.prompt)) for own in passages]


def sites_of(passages: Iterable[Passage]) -> list[Site]:
    return [site for passage in passages for site in passage.sites]


class Scan:
    """Each knockout resumes at its own layer, and serves all the sites of a passage at once."""

    def __init__(self, prompted: PromptedModel, passages: Sequence[Passage]) -> None:
        self._passes = Passes(prompted, prompted.heads)
        self._texts, self._sites = texts_of(passages), sites_of(passages)

    def outcome(self, head: Head | None) -> Outcome:
        """With `head` knocked out, or of the intact model."""
        (states,) = self._passes.states(self._texts, [head and Gate(head)])
        outcome = Outcome([], [], [])
        for scores in self._passes.prompted.scores(self._texts, states):
            sites = self._sites[len(outcome.vote) :][: len(scores.logits)]
            probabilities = scores.logits.softmax(1)
            outcome.written.extend(_mass(probabilities, [[s.written] for s in sites]).tolist())
            outcome.right.extend(_mass(probabilities, [s.right for s in sites]).tolist())
            outcome.vote.extend(scores.likeliest)
        return outcome


def estimated_gains(prompted: PromptedModel, passage: Passage) -> dict[int, torch.Tensor]:
    """To first order, what each knockout adds to the right tokens' probability: [layers, heads].

    There is one estimate for the wrong sites of each type, and under 0 one for all correct sites.
    """
    backbone = prompted.backbone
    groups = [site.type or 0 if site.wrong else 0 for site in passage.sites]
    scales = torch.ones(backbone.layer_count, backbone.head_count, requires_grad=True)
    advice = "The screen's gradients don't fit in memory. Use fewer hops, or --scan exact."
    with prompted.decoder.evaluating(), only_gates_learn(backbone.model, advice):
        logits = backbone.logits_with_scales(passage.context, passage.positions, scales)
        right = _mass(logits.softmax(1), [site.right for site in passage.sites])
        return {
            group: -torch.autograd.grad(
                right[[own == group for own in groups]].sum(), scales, retain_graph=True
            )[0]
            for group in sorted(set(groups))
        }


@contextmanager
def only_gates_learn(model: torch.nn.Module, if_out_of_memory: str) -> Iterator[None]:
    """With the weights frozen, no linear layer keeps its input for the backward pass."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TcrError(if_out_of_memory) from None
    finally:
        for weight in learning:
            weight.requires_grad_(True)


def screen(
    gains: dict[int, torch.Tensor],
    share: float = SCREENED_SHARE,
    first_layers: int = FIRST_LAYERS,
    for_correct: float = _SHARE_FOR_CORRECT_SITES,
) -> list[Head]:
    """The heads worth an exact look, given the sums of `estimated_gains`. Types take turns.

    Correct sites add `for_correct` times as many heads as the errors do.
    """
    layers, width = next(iter(gains.values())).shape
    count = max(1, round(share * layers * width))
    chosen: set[int] = set()
    if 0 in gains:
        chosen.update(_rising(gains[0])[: max(1, round(for_correct * count))])
        count += len(chosen)
    for ranked in zip(*(_rising(-gain) for kind, gain in gains.items() if kind), strict=True):
        if len(chosen) < count:
            chosen.update(ranked)
    chosen.update(range(min(first_layers, layers) * width))
    return [Head(*divmod(index, width)) for index in sorted(chosen)]


def _rising(values: torch.Tensor) -> list[int]:
    return values.flatten().argsort(stable=True).tolist()


def _mass(probabilities: torch.Tensor, tokens: list[list[int]]) -> torch.Tensor:
    return torch.stack([row[own].sum() for row, own in zip(probabilities, tokens, strict=True)])
