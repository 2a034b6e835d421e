"""Trains a selector, of either kind, to score the heads that repair an error above the others."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Protocol

import torch

from lm_eval_tcr.correction.lora_selector import LoraSelector
from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.storage.checkpoints import SelectorProgress
from lm_eval_tcr.storage.fits import CurvePoint
from lm_eval_tcr.training.examples import Example, shuffled
from lm_eval_tcr.training.losses import LOSSES
from lm_eval_tcr.training.measures import hits_at_1
from lm_eval_tcr.training.trainer import (
    CURVE_POINTS,
    CheckpointFolder,
    ParameterGroup,
    Tensors,
    Trainer,
    batched,
)

BATCH_SITES = 16


class TrainableSelector(Protocol):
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


class TrainableProbe(Probe):
    decay, epochs, keeps_best, validation_texts = 0.1, 24, True, 2000

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.rate = 0.05 / width**0.5

    def standardise(self, examples: Iterable[Example]) -> None:
        """A few dimensions of a hidden state dwarf the rest."""
        count, sums = 0, torch.zeros(2, len(self.module.get_buffer("mean")), dtype=torch.float64)
        for example in examples:
            hidden = example.hidden.double()
            count, sums = count + len(hidden), sums + torch.stack([hidden, hidden**2]).sum(1)
        mean, square = sums / count
        spread = (square - mean**2).clamp(min=0).sqrt()
        self.module.get_buffer("mean").copy_(mean)
        self.module.get_buffer("spread").copy_(spread.clamp(min=0.1 * float(spread.mean()) or 1))

    def site_scores(self, example: Example) -> torch.Tensor:
        return self.of_states(example.hidden)


class TrainableLoraSelector(LoraSelector):
    rate, decay, epochs, keeps_best, validation_texts = 1e-4, 0.0, 3, False, 32

    def site_scores(self, example: Example) -> torch.Tensor:
        trajectory = example.trajectory
        pieces = trajectory.pieces[: trajectory.sites[-1].index]
        tokens, ends = self.tokens(trajectory.question, pieces)
        return self.read_afresh(tokens, [ends[site.index] - 1 for site in trajectory.sites])


class SelectorTrainer(Trainer[list[Example]]):
    """`data(part, rng)` streams a part's repairable errors. Those of `train` are `site_count`."""

    remedy = "another --selector or --loss"

    def __init__(
        self,
        selector: TrainableSelector,
        data: Callable[[str, random.Random], Iterable[Example]],
        site_count: int,
        loss: str,
        seed: int,
    ) -> None:
        self.selector, self._data, self._loss, self._seed = selector, data, LOSSES[loss], seed
        self.curve: list[CurvePoint] = []
        self._best_hits = -1.0
        self._best_weights: Tensors = {}
        group = ParameterGroup(selector.module.parameters(), selector.rate, selector.decay)
        super().__init__([group], self._all_batches(), site_count * selector.epochs, seed)

    def run(self, work: CheckpointFolder, checkpoint: str, title: str) -> None:
        super().run(work, checkpoint, title)
        self.selector.module.eval()
        if self._best_weights:
            self.selector.load(self._best_weights)

    def size(self, batch: list[Example]) -> int:
        return sum(map(len, batch))

    def backward(self, batch: list[Example]) -> list[float]:
        self.selector.module.train()
        mean_loss = 0.0
        for example in batch:
            scores = self.selector.site_scores(example)
            loss = self._loss(scores, example.labels.to(scores.device)).sum() / self.size(batch)
            loss.backward()
            mean_loss += loss.item()
        return [mean_loss]

    def after_step(self) -> None:
        if self.done * CURVE_POINTS < self.total * (len(self.curve) + 1):
            return
        validation = self._validate()
        point = CurvePoint(
            step=self.step,
            epoch=self.done / self.total * self.selector.epochs,
            training_loss=sum(self.losses) / len(self.losses),
            **validation,
        )
        self.curve.append(point)
        self.losses = []
        if validation and self.selector.keeps_best:
            hits = validation["hit_sampled"] + validation["hit_argmax"]
            if hits > self._best_hits:
                self._best_hits, self._best_weights = hits, self.selector.weights()

    def state(self) -> Tensors:
        progress = SelectorProgress(
            step=self.step,
            sites=self.done,
            losses=self.losses,
            curve=self.curve,
            best=self._best_hits,
        )
        text = progress.model_dump_json(exclude_unset=True)
        return (
            {f"now/{name}": weight for name, weight in self.selector.weights().items()}
            | {f"best/{name}": weight for name, weight in self._best_weights.items()}
            | {"progress": torch.tensor(list(text.encode()), dtype=torch.uint8)}
        )

    def restore(self, state: Tensors) -> None:
        progress = SelectorProgress.model_validate_json(bytes(state["progress"].tolist()))
        self.losses, self.curve, self._best_hits = progress.losses, progress.curve, progress.best
        self._best_weights = _under("best/", state)
        self.selector.load(_under("now/", state))

    def _all_batches(self) -> Iterator[list[Example]]:
        """A trajectory stays whole, since one pass serves all its sites."""
        for epoch in range(self.selector.epochs):
            rng = random.Random(f"{self._seed}/{epoch}")
            yield from batched(shuffled(self._data("train", rng), rng), BATCH_SITES, len)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Means over a fixed sample of the validation errors. Empty if there are none."""
        self.selector.module.eval()
        sites, sums = 0, torch.zeros(3)
        sample = self._data("validation", random.Random(self._seed))
        for example in islice(sample, self.selector.validation_texts):
            scores, labels = self.selector.site_scores(example).cpu(), example.labels
            columns = self._loss(scores, labels), *hits_at_1(scores, labels)
            sums += torch.stack([column.sum() for column in columns])
            sites += len(example)
        names = ("validation_loss", "hit_sampled", "hit_argmax")
        return dict(zip(names, (sums / sites).tolist(), strict=True)) if sites else {}


def _under(prefix: str, state: Tensors) -> Tensors:
    names = [name for name in state if name.startswith(prefix)]
    return {name.removeprefix(prefix): state[name] for name in names}
