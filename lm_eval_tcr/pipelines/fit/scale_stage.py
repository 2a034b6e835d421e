"""The stage that trains the heads' scales, and judges them on the same sites as the selectors."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing, texts_of
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.pipelines.fit.selector_stages import SelectorStages, calibrated
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.runtime.gates import rescaling
from lm_eval_tcr.storage.bundles import SCALES
from lm_eval_tcr.storage.fits import ScalesResult, SolutionTraining
from lm_eval_tcr.training.examples import Example
from lm_eval_tcr.training.measures import effects_by_tau
from lm_eval_tcr.training.scales import BATCH_PROBLEMS, ScaleTrainer
from lm_eval_tcr.training.trainer import batched, loss_curve


@dataclass(frozen=True)
class ScaleStage:
    """`problems` is the number for each family, which its hop counts share."""

    prompted: PromptedModel
    work: StageRunner
    hops: dict[str, list[int]]
    problems: int
    seed: int

    @property
    def name(self) -> str:
        return f"scales/{digest(self.hops, self.problems)[:12]}"

    def train(self) -> SolutionTraining:
        """Writes the scales under `name`."""
        problems = self._training_problems()
        trainer = ScaleTrainer(self.prompted, list(batched(problems, BATCH_PROBLEMS)))
        trainer.run(self.work, f"{self.name}-checkpoint", "Training the scales")
        self.work.write_tensors(self.name, {SCALES: trainer.scales.detach()})
        return SolutionTraining(
            tasks=[f"{family}_{hops}" for family in self.hops for hops in self.hops[family]],
            problems=len(problems),
            curve=loss_curve(trainer.losses),
        )

    def calibrate(self, training: SolutionTraining, labels: SelectorStages) -> ScalesResult:
        """Chooses `tau` as for a selector, on the families that the scales were trained on."""
        gate = rescaling(self.work.read_tensors(self.name)[SCALES])
        forcing, units = TeacherForcing(self.prompted), labels.units_of("check")

        def votes(unit: str) -> list[int]:
            examples = labels.gold_examples(unit)
            texts = texts_of(example.trajectory for example in examples if example)
            return forcing.likeliest(texts, forcing.states(texts, [gate])[0]) if texts else []

        jobs = {f"{self.name}-votes/{unit}": partial(votes, unit) for unit in units}
        all_votes = self.work.compute_all("Judging the scales", jobs, list[int])

        def examples(of_trained_families: bool) -> Iterator[Example]:
            """In each, the rescaled model stands as the only head that votes."""
            for unit, unit_votes in zip(units, map(iter, all_votes), strict=True):
                for example in labels.gold_examples(unit):
                    column = torch.tensor([*itertools.islice(unit_votes, len(example))])[:, None]
                    if (example.trajectory.family in self.hops) == of_trained_families:
                        yield replace(example, votes=column.long(), scores=column.float())

        chosen = calibrated(partial(examples, True), labels.settings.held_out)
        elsewhere = effects_by_tau(examples(False))
        return ScalesResult(**dict(training), **dict(chosen), elsewhere=elsewhere)

    def _training_problems(self) -> list[Problem]:
        """Families take turns. A task with too few problems repeats them."""
        columns = []
        for family, hop_counts in self.hops.items():
            count = math.ceil(self.problems / len(hop_counts))
            problems: list[Problem] = []
            for hops in hop_counts:
                drawn = get_family(family).stream(hops, count, "train", self.seed)
                problems += itertools.islice(itertools.cycle(drawn), count)
            random.Random(f"{self.seed}/{family}").shuffle(problems)
            columns.append(problems[: self.problems])
        return [problem for row in zip(*columns, strict=True) for problem in row]
