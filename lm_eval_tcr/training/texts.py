"""Trains a baseline on whole texts. A batch reads the demonstrations that its texts share once."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.caches import Context, Span, common_length
from lm_eval_tcr.training import losses
from lm_eval_tcr.training.trainer import ParameterGroup, Trainer, batched


@dataclass(frozen=True)
class TrainingText:
    """At each of `positions`, any of the classes in `right` is wanted: tokens, or heads."""

    task: str
    tokens: torch.Tensor  # A list would take ten times the memory, and there may be 100,000.
    positions: Sequence[int]
    right: list[list[int]]

    @property
    def prefix(self) -> list[int]:
        """The tokens before the first of `positions`."""
        return self.tokens[: self.positions[0]].tolist()

    def labels(self, scores: torch.Tensor) -> torch.Tensor:
        """[positions, classes], as `scores` is."""
        rows = [row for row, classes in enumerate(self.right) for _ in classes]
        labels = torch.zeros_like(scores, dtype=torch.bool)
        labels[rows, [column for classes in self.right for column in classes]] = True
        return labels


# From a text and the final states at its positions, to a loss for each position.
Loss = Callable[[TrainingText, torch.Tensor], torch.Tensor]


class TextTrainer(Trainer[Sequence[TrainingText]]):
    """Minimises the mean loss over a batch's positions. `losses` has that mean for each step.

    The default `loss` is that of the right tokens. `penalty` is minimised too, but not recorded.
    """

    remedy = "a lower --rate"

    def __init__(
        self,
        backbone: Backbone,
        groups: Sequence[ParameterGroup],
        batches: Sequence[Sequence[TrainingText]],
        seed: int,
        loss: Loss | None = None,
        penalty: Callable[[], torch.Tensor] | None = None,
    ) -> None:
        super().__init__(groups, batches, len(batches), seed)
        self._backbone, self._loss, self._penalty = backbone, loss or self._token_loss, penalty

    def backward(self, batch: Sequence[TrainingText]) -> list[float]:
        """Texts go forward and back one at a time.

        The gradients of the KV cache of their shared prefix are added up, and go back through that
        prefix once, so the result is exact.
        """
        if self._penalty:
            self._penalty().backward()
        position_count, mean_loss = sum(len(text.positions) for text in batch), 0.0
        for shared, texts in _by_shared_prefix(batch):
            prefix_cache = self._prefill(texts[0].tokens[:shared].tolist())
            detached = {
                layer: tensor.detach().requires_grad_(tensor.requires_grad)
                for layer, tensor in prefix_cache.items()
            }
            for text in texts:
                loss = self._loss(text, self._states(text, shared, detached)).sum() / position_count
                loss.backward()
                mean_loss += loss.item()
            gradients = {layer: kv.grad for layer, kv in detached.items() if kv.grad is not None}
            if gradients:
                outputs = [prefix_cache[layer] for layer in gradients]
                torch.autograd.backward(outputs, list(gradients.values()))
        return [mean_loss]

    def _prefill(self, tokens: list[int]) -> dict[int, torch.Tensor]:
        """The keys and values of each layer."""
        context = Context(tokens, len(tokens))
        if tokens:
            span = Span(context, None, context.trunk, 0, 0, len(tokens), [])
            self._backbone.run([span], frozenset())
        return context.trunk.keys_values

    def _states(
        self, text: TrainingText, shared: int, prefix_cache: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        context = Context(text.tokens.tolist(), len(text.tokens))
        context.trunk.keys_values = dict(prefix_cache)
        cache = None if shared else context.trunk
        span = Span(context, None, cache, 0, shared, len(text.tokens), list(text.positions))
        return self._backbone.run([span], frozenset())[:, -1]

    def _token_loss(self, text: TrainingText, states: torch.Tensor) -> torch.Tensor:
        """Minus the log of the mass on all right tokens. With one, this is the cross-entropy."""
        logits = self._backbone.logits(states)
        return losses.softmax(logits, text.labels(logits))


def schedule(
    texts: Sequence[TrainingText], epochs: int, size: int, in_sites: bool, seed: int
) -> list[list[TrainingText]]:
    """Each step's batch: `size` texts, or whole texts until they have `size` sites."""
    batches: list[list[TrainingText]] = []
    for epoch in range(epochs):
        shuffled = random.Random(f"{seed}/{epoch}").sample(texts, len(texts))
        batches += batched(shuffled, size, lambda text: len(text.positions) if in_sites else 1)
    return batches


def tokens_read(batch: Sequence[TrainingText]) -> int:
    return sum(
        shared + sum(len(text.tokens) - shared for text in texts)
        for shared, texts in _by_shared_prefix(batch)
    )


def _by_shared_prefix(batch: Sequence[TrainingText]) -> Iterator[tuple[int, list[TrainingText]]]:
    """For each family: the length of the prefix that its texts share, and those texts."""
    families = defaultdict(list)
    for text in batch:
        families[family_name(text.task)].append(text)
    for texts in families.values():
        first, *others = (text.prefix for text in texts)
        yield min((common_length(first, other) for other in others), default=0), texts
