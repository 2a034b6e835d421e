"""Texts that a model is tuned on, and their gradients. A batch reads its demonstrations once."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import Context, Span, common_length


@dataclass(frozen=True)
class TrainingText:
    """At each of `positions`, any of the classes in `right` is wanted: tokens, or heads."""

    task: str
    tokens: torch.Tensor  # A list would take ten times the memory, and there may be 100,000.
    positions: Sequence[int]
    right: list[list[int]]

    def labels(self, scores: torch.Tensor) -> torch.Tensor:
        """[positions, classes], as `scores` is."""
        rows = [row for row, classes in enumerate(self.right) for _ in classes]
        labels = torch.zeros_like(scores, dtype=torch.bool)
        labels[rows, [one for classes in self.right for one in classes]] = True
        return labels


# From a lesson and the final states at its positions, to a loss for each position.
Loss = Callable[[TrainingText, torch.Tensor], torch.Tensor]


def schedule(
    lessons: Sequence[TrainingText], epochs: int, size: int, in_sites: bool, seed: int
) -> list[list[TrainingText]]:
    """Each step's batch: `size` texts, or whole texts until they have `size` sites."""
    batches: list[list[TrainingText]] = []
    for epoch in range(epochs):
        room = 0
        for lesson in random.Random(f"{seed}/{epoch}").sample(lessons, len(lessons)):
            if room <= 0:
                batches.append([])
                room = size
            batches[-1].append(lesson)
            room -= len(lesson.positions) if in_sites else 1
    return batches


def tokens_read(batch: Sequence[TrainingText]) -> int:
    return sum(
        shared + sum(len(lesson.tokens) - shared for lesson in group)
        for shared, group in _by_shared_start(batch)
    )


def add_gradients(backbone: Backbone, batch: Sequence[TrainingText], loss: Loss) -> float:
    """Of the mean loss over all the batch's positions, which is returned.

    Texts go forward and back one at a time. What they send back to the keys and values of their
    shared start is added up, and goes through that start once, so the gradient is exact.
    """
    count, total = sum(len(lesson.positions) for lesson in batch), 0.0
    for shared, group in _by_shared_start(batch):
        start = Context(group[0].tokens[:shared].tolist(), shared)
        if shared:
            backbone.run([Span(start, None, start.trunk, 0, 0, shared, [])], frozenset())
        computed = start.trunk.keys_values
        cut = {layer: t.detach().requires_grad_(t.requires_grad) for layer, t in computed.items()}
        for lesson in group:
            text = Context(lesson.tokens.tolist(), len(lesson.tokens))
            text.trunk.keys_values = dict(cut)
            cache = None if shared else text.trunk
            span = Span(text, None, cache, 0, shared, len(text.tokens), list(lesson.positions))
            own = loss(lesson, backbone.run([span], frozenset())[:, -1]).sum() / count
            own.backward()
            total += own.item()
        if sent := {layer: t.grad for layer, t in cut.items() if t.grad is not None}:
            torch.autograd.backward([computed[layer] for layer in sent], list(sent.values()))
    return total


def _by_shared_start(batch: Sequence[TrainingText]) -> Iterator[tuple[int, list[TrainingText]]]:
    """Each family's lessons, and how many tokens they share before any that is predicted from."""
    families = defaultdict(list)
    for lesson in batch:
        families[lesson.task.rpartition("_")[0]].append(lesson)
    for first, *others in families.values():
        tokens = first.tokens[: first.positions[0]].tolist()
        lengths = [common_length(tokens, own.tokens[: own.positions[0]].tolist()) for own in others]
        yield min(lengths, default=0), [first, *others]
