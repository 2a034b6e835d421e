"""The stages that read labels: counting them, training a selector, and calibrating `tau`.

A selector's figures and its `tau` pool all families.
"""

import random
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import torch

from lm_eval_tcr.correction.rule import DEFAULT_TAU
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.fit.site_stages import part_of
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.storage.fits import Calibration, LabelCounts, SelectorTraining
from lm_eval_tcr.storage.sites import Trajectory
from lm_eval_tcr.training.examples import Example, examples_of
from lm_eval_tcr.training.measures import best_tau, effects_by_tau, hit_rates
from lm_eval_tcr.training.selectors import SelectorTrainer, TrainableProbe, TrainableSelector

PARTS = ("train", "validation", "check", "held_out")


def calibrated(examples: Callable[[], Iterable[Example]], held_out: list[str]) -> Calibration:
    """`tau` is chosen on one half of the validation problems, and reported on the other."""
    effects = {
        part: effects_by_tau(e for e in examples() if part_of(e.trajectory, held_out) == part)
        for part in ("validation", "check")
    }
    tau = best_tau(effects["validation"]) if effects["validation"] else DEFAULT_TAU
    return Calibration(tau=tau, by_tau=effects)


@dataclass(frozen=True)
class SelectorStages:
    """`units` name the files of labels. `scored_by` is always the name of a trained selector."""

    settings: FitSettings
    work: StageRunner
    units: list[str]
    heads: list[str]
    key_types: dict[str, list[int]]

    def count(self) -> dict[str, LabelCounts]:
        return {part: self._count(part) for part in PARTS}

    def train(self, name: str, selector: TrainableSelector, sites: int) -> SelectorTraining:
        """Writes the weights under `name`. `sites` is the number of repairable training errors."""
        if isinstance(selector, TrainableProbe):
            selector.standardise(self._repairable("train"))
        loss, seed = self.settings.loss, self.settings.seed
        trainer = SelectorTrainer(selector, self._repairable, sites, loss, seed)
        trainer.run(self.work, f"{name}-checkpoint", "Training")
        self.work.write_tensors(name, selector.weights())
        self._write_scores(name, selector)
        hits = {
            "in_distribution": hit_rates(self._repairable("check", scored_by=name)),
            "out_of_distribution": hit_rates(self._repairable("held_out", scored_by=name)),
        }
        return SelectorTraining(hit_at_1=hits, curve=trainer.curve)

    def calibrate(self, name: str, families: Container[str] | None = None) -> Calibration:
        """For the vote of the heads that this selector chooses."""

        def examples() -> Iterator[Example]:
            for unit in self.units_of("check"):
                for example in self.gold_examples(unit, scored_by=name):
                    if families is None or example.trajectory.family in families:
                        yield example

        return calibrated(examples, self.settings.held_out)

    def gold_examples(self, unit: str, scored_by: str | None = None) -> list[Example]:
        """Those that choose `tau` or report on it."""
        return [
            example
            for example in self._read(unit, scored_by)
            if example.trajectory.source == "gold"
            and self._part(example) in ("validation", "check")
        ]

    def units_of(self, part: str) -> list[str]:
        """Those that may hold examples of this part."""
        other_split = "-validation-" if part == "train" else "-train-"
        return [unit for unit in self.units if other_split not in unit]

    def _count(self, part: str) -> LabelCounts:
        errors, repairable, repairs = 0, 0, torch.zeros(len(self.heads), dtype=torch.long)
        for example in self._errors(part):
            errors += len(example)
            repairable += len(example.repairable())
            repairs += example.labels.sum(0)
        by_head = dict(zip(self.heads, repairs.tolist(), strict=True))
        return LabelCounts(errors=errors, dropped=errors - repairable, repairs=by_head)

    @torch.no_grad()
    def _write_scores(self, name: str, selector: TrainableSelector) -> None:
        units, no_scores = self.units_of("check"), torch.zeros(0, len(self.heads))
        with self.work.progress("Scoring", len(units), 0) as bar:
            for unit in units:
                file = f"{name}-scores/{unit}"
                if not self.work.tensor_file(file).exists():
                    examples = filter(len, self._read(unit))
                    scores = [selector.site_scores(example).cpu() for example in examples]
                    self.work.write_tensors(file, {"scores": torch.cat([no_scores, *scores])})
                bar.update()

    def _part(self, example: Example) -> str:
        return part_of(example.trajectory, self.settings.held_out)

    def _read(self, unit: str, scored_by: str | None = None) -> list[Example]:
        trajectories = self.work.read(f"labels/{unit}", list[Trajectory])
        scores = self.work.read_tensors(f"{scored_by}-scores/{unit}") if scored_by else {}
        return examples_of(trajectories, self.work.read_tensors(f"labels/{unit}") | scores)

    def _errors(
        self, part: str, rng: random.Random | None = None, scored_by: str | None = None
    ) -> Iterator[Example]:
        """With `rng`, the units come in a random order."""
        units = self.units_of(part)
        for unit in rng.sample(units, len(units)) if rng else units:
            for example in self._read(unit, scored_by):
                trajectory = example.trajectory
                if self._part(example) == part and self.settings.learns_from(trajectory):
                    key_types = self.key_types.get(trajectory.family, [])
                    wanted = [self.settings.learns(site, key_types) for site in trajectory.sites]
                    yield example.only(wanted)

    def _repairable(
        self, part: str, rng: random.Random | None = None, scored_by: str | None = None
    ) -> Iterator[Example]:
        return filter(len, map(Example.repairable, self._errors(part, rng, scored_by)))
