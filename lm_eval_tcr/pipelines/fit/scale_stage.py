"""The stage that trains the heads' scales, and judges them on the selectors' own sites."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.scans import texts_of
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.pipelines.fit.selector_stages import SelectorStages
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.runtime.gates import rescaling
from lm_eval_tcr.storage.bundles import SCALES
from lm_eval_tcr.training.examples import Example
from lm_eval_tcr.training.measures import effects_by_tau
from lm_eval_tcr.training.optimising import CURVE_POINTS, SAVE_SECONDS
from lm_eval_tcr.training.scales import BATCH_PROBLEMS, ScaleTraining


@dataclass(frozen=True)
class ScaleStage:
    """`problems` is for each family, whose hop counts share them."""

    prompted: PromptedModel
    work: StageRunner
    hops: dict[str, list[int]]
    problems: int
    seed: int

    @property
    def name(self) -> str:
        return f"scales/{digest(self.hops, self.problems)[:12]}"

    def train(self) -> dict[str, Any]:
        """Writes the scales, and returns what they were trained on, and the loss on the way."""
        problems = self._in_order()
        batches = [problems[i:][:BATCH_PROBLEMS] for i in range(0, len(problems), BATCH_PROBLEMS)]
        training, losses = ScaleTraining(self.prompted, len(batches)), []
        checkpoint, saved = f"{self.name}-checkpoint", time.monotonic()
        if self.work.tensor_file(checkpoint).exists():
            state = self.work.read_tensors(checkpoint)
            losses = state.pop("losses").tolist()
            training.restore(state)
        done = math.ceil(len(losses) / BATCH_PROBLEMS)
        with self.work.progress("Training the scales", len(batches), done) as bar:
            for number in range(done, len(batches)):
                losses += training.step(number, batches[number])
                bar.update()
                if time.monotonic() - saved >= SAVE_SECONDS:
                    state = training.state() | {"losses": torch.tensor(losses, dtype=torch.float64)}
                    self.work.write_tensors(checkpoint, state)
                    saved = time.monotonic()
        self.work.write_tensors(self.name, {SCALES: training.scales.detach()})
        size = math.ceil(len(losses) / CURVE_POINTS)
        curve = [fmean(losses[start:][:size]) for start in range(0, len(losses), size)]
        tasks = [f"{name}_{hops}" for name, own in self.hops.items() for hops in own]
        return {"tasks": tasks, "problems": len(problems), "curve": curve}

    def calibrate(self, labels: SelectorStages) -> dict[str, Any]:
        """Chooses `tau` as for a selector, on the families that the scales were trained on.

        `elsewhere` is their effect on all the validation problems of the fit's other families.
        """
        gate = rescaling(self.work.read_tensors(self.name)[SCALES])
        passes, units = Passes(self.prompted), labels.units_of("check")

        def votes(unit: str) -> list[int]:
            texts = texts_of(own.passage for own in labels.gold_examples(unit) if own)
            scores = self.prompted.scores(texts, passes.states(texts, [gate])[0]) if texts else ()
            return [token for own in scores for token in own.likeliest]

        jobs = ((f"{self.name}-votes/{unit}", partial(votes, unit)) for unit in units)
        self.work.compute_shared("Judging the scales", jobs, len(units))

        def examples(trained: bool) -> Iterator[Example]:
            for unit in units:
                rest = iter(self.work.read(f"{self.name}-votes/{unit}"))
                for own in labels.gold_examples(unit):
                    column = torch.tensor([*itertools.islice(rest, len(own))]).long()[:, None]
                    if (own.passage.family in self.hops) == trained:
                        yield replace(own, votes=column, scores=column.float())

        elsewhere = {"elsewhere": effects_by_tau(examples(False))}
        return labels.calibrated(partial(examples, True)) | elsewhere

    def _in_order(self) -> list[Problem]:
        """Families take turns. A task with too few problems repeats them."""
        columns = []
        for name, hop_counts in self.hops.items():
            each = math.ceil(self.problems / len(hop_counts))
            own: list[Problem] = []
            for hops in hop_counts:
                drawn = get_family(name).stream(hops, each, "train", self.seed)
                own += itertools.islice(itertools.cycle(drawn), each)
            random.Random(f"{self.seed}/{name}").shuffle(own)
            columns.append(own[: self.problems])
        return [problem for row in zip(*columns, strict=True) for problem in row]
