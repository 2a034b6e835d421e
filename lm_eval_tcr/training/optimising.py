"""One training loop for every selector, which can stop and go on at any step."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from lm_eval_tcr.training.examples import Example, batches, shuffled
from lm_eval_tcr.training.losses import LOSSES

BATCH_SITES = 16
MAX_GRADIENT_NORM = 1.0
SAVE_SECONDS = 30.0
CURVE_POINTS = 12
Tensors = dict[str, torch.Tensor]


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
    """AdamW with a cosine schedule. `data(part, rng)` streams a part's repairable errors."""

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
        self._parameters = [p for p in learner.module.parameters() if p.requires_grad]
        self._optimiser = torch.optim.AdamW(self._parameters, weight_decay=learner.decay)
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
        groups |= self._optimiser.state_dict()["state"]
        return {f"{group}/{name}": t for group, own in groups.items() for name, t in own.items()}

    def restore(self, progress: Progress, state: Tensors) -> None:
        groups: dict[str, Tensors] = {}
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self.progress, self._best = progress, groups.pop("best", {})
        self.learner.load(groups.pop("now"))
        moments = {int(index): own for index, own in groups.items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})

    def _batches(self) -> Iterable[list[Example]]:
        for epoch in range(self.learner.epochs):
            rng = random.Random(f"{self._seed}/{epoch}")
            yield from batches(shuffled(self._data("train", rng), rng), BATCH_SITES)

    def _step(self, batch: list[Example]) -> None:
        progress, sites, total = self.progress, sum(map(len, batch)), 0.0
        cosine = (1 + math.cos(math.pi * progress.sites / self.total)) / 2
        self._optimiser.param_groups[0]["lr"] = self.learner.rate * cosine
        self._optimiser.zero_grad()
        self.learner.module.train()
        device = self._parameters[0].device
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            torch.manual_seed(self._seed * 1_000_003 + progress.step)  # For dropout.
            for example in batch:
                with torch.enable_grad():
                    scores = self.learner.site_scores(example)
                    loss = self._loss(scores, example.labels.to(device)).sum() / sites
                    loss.backward()
                total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self._optimiser.step()
        progress.step += 1
        progress.sites += sites
        progress.losses.append(total)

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
