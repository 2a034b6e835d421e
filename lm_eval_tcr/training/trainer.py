"""The one training loop: steps, the schedule, gradient clipping, checkpoints and the losses.

To train something new, subclass `Trainer`: give it the parameters, and write `backward`. What
learns from gold solutions under an intervention on the heads subclasses `SolutionTrainer` instead,
as `ScaleTrainer` does.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from tqdm import tqdm

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.checkpoints import RENAMED_TENSORS

MAX_GRADIENT_NORM = 1.0
SAVE_SECONDS = 30.0
# A loss curve that a report shows has this many points.
CURVE_POINTS = 12

T = TypeVar("T")
Batch = TypeVar("Batch")
Tensors = dict[str, torch.Tensor]


class ParameterGroup(NamedTuple):
    """Those of `parameters` that are frozen are left alone."""

    parameters: Iterable[torch.Tensor]
    rate: float
    decay: float = 0.0


class CheckpointFolder(Protocol):
    """What the loop uses of a pipeline's work folder."""

    def tensor_file(self, name: str) -> Path: ...

    def read_tensors(self, name: str) -> Tensors: ...

    def write_tensors(self, name: str, tensors: Tensors) -> None: ...

    def progress(self, title: str, total: int | None, done: int) -> tqdm: ...


class Trainer(ABC, Generic[Batch]):
    """Trains parameters in place, with AdamW. A run that is stopped ends as if it never was.

    For that, `batches` must be the same in every run. `total` is the sum of their sizes.
    """

    # What the user can change if training breaks down. It completes "Try dtype=float32, or ...".
    remedy: str
    betas = (0.9, 0.999)

    def __init__(
        self,
        groups: Sequence[ParameterGroup],
        batches: Iterable[Batch],
        total: int,
        dropout_seed: int | None = None,
    ) -> None:
        trainable = [
            {"params": [p for p in parameters if p.requires_grad], "weight_decay": decay}
            for parameters, _, decay in groups
        ]
        optimizer = torch.optim.AdamW(trainable, betas=self.betas)
        self.parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.total, self.done, self.step = total, 0, 0
        self.losses: list[float] = []
        self._optimizer, self._batches, self._dropout_seed = optimizer, iter(batches), dropout_seed
        self._peak_rates = [group.rate for group in groups]

    @abstractmethod
    def backward(self, batch: Batch) -> list[float]:
        """Adds the batch's gradients. Returns its loss, whole or in parts, for `losses`."""

    def size(self, batch: Batch) -> int:
        """By default the schedule and the progress bar count steps."""
        return 1

    def rate_factor(self) -> float:
        """The share of the peak learning rate for the next step. By default, a cosine schedule."""
        return (1 + math.cos(math.pi * (self.done / self.total))) / 2

    def after_step(self) -> None:
        """The place to constrain the parameters, or to validate."""

    def state(self) -> Tensors:
        """The checkpoint, but for the optimizer's state. See storage/checkpoints.py."""
        state = {
            f"weights/{index}": weight.detach() for index, weight in enumerate(self.parameters)
        }
        return state | {"losses": torch.tensor(self.losses, dtype=torch.float64)}

    @torch.no_grad()
    def restore(self, state: Tensors) -> None:
        for index, weight in enumerate(self.parameters):
            weight.copy_(state[f"weights/{index}"])
        self.losses = state["losses"].tolist()

    def run(self, work: CheckpointFolder, checkpoint: str, title: str) -> None:
        """Takes the steps that remain after the checkpoint of this name, and keeps it current."""
        if work.tensor_file(checkpoint).exists():
            stored = work.read_tensors(checkpoint)
            self._resume({RENAMED_TENSORS.get(name, name): stored[name] for name in stored})
        saved_at = time.monotonic()
        with work.progress(title, self.total, self.done) as bar:
            for batch in self._batches:
                bar.set_postfix(loss=self.take_step(batch), refresh=False)
                bar.update(self.size(batch))
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    work.write_tensors(checkpoint, self._checkpoint())
                    saved_at = time.monotonic()
        work.write_tensors(checkpoint, self._checkpoint())

    def take_step(self, batch: Batch) -> float:
        """Returns the batch's loss before the step."""
        self._optimizer.zero_grad()
        with self._seeded_dropout(), torch.enable_grad():
            losses = self.backward(batch)
        # One batch with many errors must not undo what the others taught.
        if not torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM).isfinite():
            raise TcrError(
                f"Training broke down at step {self.step + 1}: a gradient is not a finite number. "
                f"Try dtype=float32, or {self.remedy}."
            )
        for group, rate in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = rate * self.rate_factor()
        self._optimizer.step()
        self.step += 1
        self.done += self.size(batch)
        self.losses += losses
        self.after_step()
        return sum(losses)

    @contextmanager
    def _seeded_dropout(self) -> Iterator[None]:
        """Each step has a seed, so that a resumed run draws the same masks."""
        device, seed = self.parameters[0].device, self._dropout_seed
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type):
            if seed is not None:
                torch.manual_seed(seed * 1_000_003 + self.step)
            yield

    def _checkpoint(self) -> Tensors:
        """All is in one file, so that a kill can't part the step from its weights."""
        return self.state() | {
            f"{index}/{name}": tensor
            for index, moments in self._optimizer.state_dict()["state"].items()
            for name, tensor in moments.items()
        }

    def _resume(self, checkpoint: Tensors) -> None:
        self.restore(checkpoint)
        moments: dict[int, Tensors] = {}
        for key, tensor in checkpoint.items():
            index, _, name = key.partition("/")
            if index.isdigit():
                moments.setdefault(int(index), {})[name] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self.step = max((int(state["step"]) for state in moments.values()), default=0)
        self.done = sum(map(self.size, islice(self._batches, self.step)))


def loss_curve(losses: Sequence[float]) -> list[float]:
    """The means of up to `CURVE_POINTS` stretches."""
    return list(map(fmean, batched(losses, math.ceil(len(losses) / CURVE_POINTS))))


def batched(
    items: Iterable[T], size: int, size_of: Callable[[T], int] = lambda _: 1
) -> Iterator[list[T]]:
    """Each batch takes whole items until it has reached `size`. The last may have less."""
    batch, filled = [], 0
    for item in items:
        batch.append(item)
        filled += size_of(item)
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
