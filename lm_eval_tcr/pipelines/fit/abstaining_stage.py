"""The stage that trains the selector of `combine=abstaining`, and adds it to a bundle."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from lm_eval_tcr.analysis.collecting import LOWEST_TAU, gold_trajectories
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.correction.bundles import BundleContents
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.selector_stages import calibrated
from lm_eval_tcr.pipelines.fit.site_stages import label_unit, part_of, with_possible_triggers
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Problem, parse_task
from lm_eval_tcr.runtime.gates import Head, heads_text
from lm_eval_tcr.storage.bundles import ABSTAINING, TrainedSelector
from lm_eval_tcr.storage.fits import AbstainingFile
from lm_eval_tcr.storage.sites import Trajectory
from lm_eval_tcr.training.examples import Example, examples_of
from lm_eval_tcr.training.selectors import SelectorTrainer, TrainableProbe
from lm_eval_tcr.training.trainer import batched

_UNIT_PROBLEMS = 8


@dataclass(frozen=True)
class AbstainingStage:
    """Each of `tasks` gives `problems` gold solutions to train on, and half as many to validate.

    Unlike the paper's selector, this one learns from every site that could trigger.
    """

    prompted: PromptedModel
    work: StageRunner
    tasks: list[str]
    problems: int
    heads: tuple[Head, ...]
    seed: int

    @property
    def name(self) -> str:
        versions = [family.version for family, _ in map(parse_task, self.tasks)]
        trained_on = self.tasks, self.problems, heads_text(self.heads), versions
        return f"{ABSTAINING}/{digest(*trained_on)[:12]}"

    def train(self) -> AbstainingFile:
        units = self._labelled()
        return self.work.compute_once(self.name, partial(self._train, units), AbstainingFile)

    def add_to(self, bundle: BundleContents) -> tuple[BundleContents, AbstainingFile]:
        """The bundle's default rule stays as it is."""
        report = self.train()
        tensors = bundle.tensors | {ABSTAINING: self.work.read_tensors(self.name)}
        added = BundleContents(bundle.description, tensors)
        prompt = bundle.description.prompt or self.prompted.style.to_json()
        return added.changed(abstaining=TrainedSelector(tau=report.tau), prompt=prompt), report

    def _labelled(self) -> list[str]:
        counts = {"train": self.problems, "validation": math.ceil(self.problems / 2)}
        jobs = []
        for task, (family, hops) in zip(self.tasks, map(parse_task, self.tasks), strict=True):
            for split, count in counts.items():
                drawn = family.stream(hops, count, split, self.seed)
                for index, group in enumerate(batched(drawn, _UNIT_PROBLEMS)):
                    unit = f"{self.name}-labels/{task}-{split}-{index}"
                    jobs.append((unit, partial(self._label, unit, group)))
        return self.work.compute_shared("Labelling every site", jobs, len(jobs))

    @cached_property
    def _forcing(self) -> TeacherForcing:
        return TeacherForcing(self.prompted, self.heads, len(self.heads))

    def _label(self, unit: str, problems: list[Problem]) -> list[Trajectory]:
        trajectories = list(map(with_possible_triggers, gold_trajectories(self._forcing, problems)))
        return label_unit(self._forcing, self.work, unit, trajectories, self.heads)

    def _train(self, units: list[str]) -> AbstainingFile:
        def learnable(part: str, rng: random.Random | None = None) -> Iterator[Example]:
            for example in self._examples(rng.sample(units, len(units)) if rng else units):
                if part_of(example.trajectory, []) == part:
                    sites = zip(example.trajectory.sites, example.labels.any(1), strict=True)
                    if kept := example.only(
                        [bool(ok) and s.entropy > LOWEST_TAU for s, ok in sites]
                    ):
                        yield kept

        if not (sites := sum(map(len, learnable("train")))):
            raise TcrError(
                "The model is unsure of no token that it or a knockout gets right, so an "
                "abstaining selector has nothing to learn. Try other tasks or more problems."
            )
        probe = TrainableProbe(self.prompted.backbone.state_size, 1 + len(self.heads))
        probe.standardise(learnable("train"))
        trainer = SelectorTrainer(probe, learnable, sites, "softmax", self.seed)
        trainer.run(self.work, f"{self.name}-checkpoint", "Training the abstaining selector")
        self.work.write_tensors(self.name, probe.weights())

        def chosen() -> Iterator[Example]:
            """In each, the selector's choice stands as the only head that votes."""
            for example in self._examples(units):
                choice = probe.site_scores(example).argmax(1, keepdim=True)
                yield replace(example, votes=example.votes.gather(1, choice), scores=choice.float())

        calibration = calibrated(chosen, [])
        return AbstainingFile(
            tasks=self.tasks, problems=self.problems, sites=sites, **dict(calibration)
        )

    def _examples(self, units: list[str]) -> Iterator[Example]:
        """The intact model's token stands as the first vote."""
        width = self.prompted.backbone.state_size
        for unit in units:
            trajectories = self.work.read(unit, list[Trajectory])
            for example in examples_of(trajectories, self.work.read_tensors(unit)):
                intact = torch.tensor([site.likeliest for site in example.trajectory.sites])
                votes = torch.column_stack([intact.long(), example.votes])
                hidden = example.hidden.view(len(example), width)
                yield Example(example.trajectory, hidden, votes, torch.zeros(votes.shape))
