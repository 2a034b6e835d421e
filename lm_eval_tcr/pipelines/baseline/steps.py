"""Takes a baseline's training steps, and saves them so that a killed run goes on."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.training import optimising
from lm_eval_tcr.training.descent import Descent
from lm_eval_tcr.training.texts import TrainingText


@dataclass(frozen=True)
class Steps:
    work: StageRunner
    batches: list[list[TrainingText]]
    seed: int

    def run(
        self,
        name: str,
        groups: list[dict[str, Any]],
        backward: Callable[[list[TrainingText]], float],
    ) -> list[float]:
        """Trains the parameters of `groups` in place, and returns the loss before each step."""
        descent, total = Descent(groups, self.seed, "a lower --rate"), len(self.batches)
        losses, saved = self._restore(name, descent), time.monotonic()
        with self.work.progress(f"Training the {name}", total, len(losses)) as bar:
            for number in range(len(losses), total):
                of_batch = partial(backward, self.batches[number])
                losses.append(descent.step(number, number / total, of_batch))
                bar.set_postfix(loss=losses[-1], refresh=False)
                bar.update()
                if len(losses) == total or time.monotonic() - saved >= optimising.SAVE_SECONDS:
                    self._save(name, descent, losses)
                    saved = time.monotonic()
        return losses

    def _save(self, name: str, descent: Descent, losses: list[float]) -> None:
        # In the one file, so that a kill can't part the step from its weights.
        state = {f"weights/{index}": own.detach() for index, own in enumerate(descent.parameters)}
        state["losses"] = torch.tensor(losses, dtype=torch.float64)
        self.work.write_tensors(name, state | descent.moments())

    @torch.no_grad()
    def _restore(self, name: str, descent: Descent) -> list[float]:
        if not self.work.tensor_file(name).exists():
            return []
        state = self.work.read_tensors(name)
        for index, own in enumerate(descent.parameters):
            own.copy_(state[f"weights/{index}"])
        descent.restore_moments(state)
        return state["losses"].tolist()
