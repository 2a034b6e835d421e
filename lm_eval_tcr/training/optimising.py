"""One training loop for every selector, which can stop and go on at any step."""

import itertools
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from lm_eval_tcr.training.descent import Descent, Tensors
from lm_eval_tcr.training.examples import Example, batches, shuffled
from lm_eval_tcr.training.losses import LOSSES

BATCH_SITES = 16
SAVE_SECONDS = 30.0
CURVE_POINTS = 12


class Learner(Protocol):
    module: torch.nn.Module
    rate: float
    decay: float
    epochs: int
    # Whether to end with the weights that did best on validation problems, or the last.
    keeps_best: bool
    validation_texts: int

    def site_scores(self, example: Example) -> torch.Tensor: ...

    def weights(self) -> Tensors: ...

    def load(self, weights: Tensors) -> None: ...


@dataclass
class Progress:
    step: int = 0
    sites: int = 0
    losses: list[float] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)
    best: float = -1.0


class Training:
    """`data(part, rng)` streams a part's repairable errors."""

    def __init__(
        self,
        learner: Learner,
        data: Callable[[str, random.Random], Iterable[Example]],
        site_count: int,
        loss: str,
        seed: int,
    ) -> None:
        self.learner, self._data, self._loss, self._seed = learner, data, LOSSES[loss], seed
        self.total = site_count * learner.epochs
        self.progress = Progress()
        parameters = [p for p in learner.module.parameters() if p.requires_grad]
        group = {"params": parameters, "lr": learner.rate, "weight_decay": learner.decay}
        self._descent = Descent([group], seed, "another --selector or --loss")
        self._best: Tensors = {}

    def run(self, save: Callable[[], None], on_step: Callable[[int], object]) -> None:
        progress, saved = self.progress, time.monotonic()
        for batch in itertools.islice(self._batches(), progress.step, None):
            self._step(batch)
            on_step(progress.sites)
            if progress.sites * CURVE_POINTS >= self.total * (len(progress.curve) + 1):
                self._validate()
            if time.monotonic() - saved >= SAVE_SECONDS:
                save()
                saved = time.monotonic()
        self.learner.module.eval()
        if self._best:
            self.learner.load(self._best)

    def state(self) -> Tensors:
        groups = {"now": self.learner.weights(), "best": self._best}
        own = {f"{group}/{name}": t for group, own in groups.items() for name, t in own.items()}
        return own | self._descent.moments()

    def restore(self, progress: Progress, state: Tensors) -> None:
        def group(prefix: str) -> Tensors:
            return {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}

        self.progress, self._best = progress, group("best/")
        self.learner.load(group("now/"))
        self._descent.restore_moments(state)

    def _batches(self) -> Iterable[list[Example]]:
        for epoch in range(self.learner.epochs):
            rng = random.Random(f"{self._seed}/{epoch}")
            yield from batches(shuffled(self._data("train", rng), rng), BATCH_SITES)

    def _step(self, batch: list[Example]) -> None:
        progress = self.progress
        self.learner.module.train()
        backward = partial(self._backward, batch)
        loss = self._descent.step(progress.step, progress.sites / self.total, backward)
        progress.step += 1
        progress.sites += sum(map(len, batch))
        progress.losses.append(loss)

    def _backward(self, batch: list[Example]) -> float:
        sites, total = sum(map(len, batch)), 0.0
        for example in batch:
            scores = self.learner.site_scores(example)
            loss = self._loss(scores, example.labels.to(scores.device)).sum() / sites
            loss.backward()
            total += loss.item()
        return total

    @torch.no_grad()
    def _validate(self) -> None:
        progress, sites, sums = self.progress, 0, torch.zeros(3)
        self.learner.module.eval()
        sample = self._data("validation", random.Random(self._seed))
        for example in itertools.islice(sample, self.learner.validation_texts):
            scores, labels = self.learner.site_scores(example).cpu(), example.labels
            hits = (scores.softmax(1) * labels).sum(1), labels.gather(1, scores.argmax(1)[:, None])
            sums += torch.stack([self._loss(scores, labels).sum(), *(hit.sum() for hit in hits)])
            sites += len(example)
        point = {
            "step": progress.step,
            "epoch": progress.sites / self.total * self.learner.epochs,
            "training_loss": sum(progress.losses) / len(progress.losses),
        }
        progress.losses = []
        if sites:
            loss, sampled, argmax = (sums / sites).tolist()
            point |= {"validation_loss": loss, "hit_sampled": sampled, "hit_argmax": argmax}
            if self.learner.keeps_best and sampled + argmax > progress.best:
                progress.best, self._best = sampled + argmax, self.learner.weights()
        progress.curve.append(point)
