"""The stages that read labels: counting them, training a selector, and calibrating `tau`."""

import json
import random
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.correction.rule import DEFAULT_TAU
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.fit.site_stages import part_of
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.training import measures
from lm_eval_tcr.training.examples import Example, examples_of
from lm_eval_tcr.training.optimising import Learner, Progress, Training
from lm_eval_tcr.training.probe import TrainableProbe

PARTS = ("train", "validation", "check", "held_out")


@dataclass(frozen=True)
class SelectorStages:
    settings: FitSettings
    work: StageRunner
    units: list[str]
    heads: list[str]
    key_types: dict[str, list[int]]

    def count(self) -> dict[str, Any]:
        """For each part: its errors, those that no head repairs, and each head's repairs."""
        summary = {}
        for part in PARTS:
            counts: Counter[str] = Counter()
            for errors in self._errors(part):
                counts.update(errors=len(errors), dropped=len(errors) - len(errors.repairable()))
                counts.update(dict(zip(self.heads, errors.labels.sum(0).tolist(), strict=True)))
            summary[part] = {name: counts[name] for name in ("errors", "dropped")} | {
                "repairs": {head: counts[head] for head in self.heads}
            }
        return summary

    def train(self, name: str, learner: Learner, sites: int) -> dict[str, Any]:
        """Writes the weights under `name`, and returns Hit@1 and the curves."""
        if isinstance(learner, TrainableProbe):
            learner.standardise(self._repairable("train"))
        training = Training(
            learner, self._repairable, sites, self.settings.asked.loss, self.settings.asked.seed
        )
        checkpoint = f"{name}-checkpoint"
        if self.work.tensor_file(checkpoint).exists():
            state = self.work.read_tensors(checkpoint)
            progress = json.loads(bytes(state.pop("progress").tolist()))
            training.restore(Progress(**progress), state)

        def save() -> None:
            # In the one file, so that a kill can't part the step from its weights.
            progress = list(json.dumps(asdict(training.progress)).encode())
            packed = {"progress": torch.tensor(progress, dtype=torch.uint8)}
            self.work.write_tensors(checkpoint, training.state() | packed)

        with self.work.progress("Training", training.total, training.progress.sites) as bar:
            training.run(save, lambda done: bar.update(done - bar.n))
        save()
        self.work.write_tensors(name, learner.weights())
        self._score(name, learner)
        hits = {
            title: measures.hit_rates(self._repairable(part, scored_by=name))
            for title, part in (("in_distribution", "check"), ("out_of_distribution", "held_out"))
        }
        return {"hit_at_1": hits, "curve": training.progress.curve}

    def calibrate(self, name: str, families: Container[str] | None = None) -> dict[str, Any]:
        units = self.units_of("check")

        def examples() -> Iterator[Example]:
            for own in (own for unit in units for own in self.gold_examples(unit, name)):
                if families is None or own.passage.family in families:
                    yield own

        return self.calibrated(examples)

    def calibrated(self, examples: Callable[[], Iterable[Example]]) -> dict[str, Any]:
        """`tau` is chosen on one half of the validation problems, and reported on the other."""
        effects = {
            part: measures.effects_by_tau(own for own in examples() if self._part(own) == part)
            for part in ("validation", "check")
        }
        tau = measures.best_tau(effects["validation"]) if effects["validation"] else DEFAULT_TAU
        return {"tau": tau, "by_tau": effects}

    def gold_examples(self, unit: str, scored_by: str | None = None) -> list[Example]:
        """Those that choose `tau` or report on it."""
        return [
            own
            for own in self._read(unit, scored_by)
            if own.passage.source == "gold" and self._part(own) in ("validation", "check")
        ]

    def units_of(self, part: str) -> list[str]:
        other = "-validation-" if part == "train" else "-train-"
        return [unit for unit in self.units if other not in unit]

    @torch.no_grad()
    def _score(self, name: str, learner: Learner) -> None:
        units, blank = self.units_of("check"), torch.zeros(0, len(self.heads))
        with self.work.progress("Scoring", len(units), 0) as bar:
            for unit in units:
                if not self.work.tensor_file(f"{name}-scores/{unit}").exists():
                    scores = [learner.site_scores(own).cpu() for own in self._read(unit) if own]
                    self.work.write_tensors(
                        f"{name}-scores/{unit}", {"scores": torch.cat([blank, *scores])}
                    )
                bar.update()

    def _part(self, example: Example) -> str:
        return part_of(example.passage, self.settings.held_out)

    def _read(self, unit: str, scored_by: str | None = None) -> list[Example]:
        passages = [Passage.from_json(data) for data in self.work.read(f"labels/{unit}")]
        scores = self.work.read_tensors(f"{scored_by}-scores/{unit}") if scored_by else {}
        return examples_of(passages, self.work.read_tensors(f"labels/{unit}") | scores)

    def _examples(
        self, part: str, rng: random.Random | None = None, scored_by: str | None = None
    ) -> Iterator[Example]:
        units = self.units_of(part)
        for unit in rng.sample(units, len(units)) if rng else units:
            for example in self._read(unit, scored_by):
                if self._part(example) == part:
                    yield example

    def _errors(
        self, part: str, rng: random.Random | None = None, scored_by: str | None = None
    ) -> Iterator[Example]:
        for example in self._examples(part, rng, scored_by):
            passage = example.passage
            if self.settings.asked.preset:
                key_types = self.key_types.get(passage.family, [])
                example = example.only([site.type in key_types for site in passage.sites])
            if self.settings.source != "sampled" or passage.source == "sampled":
                yield example.errors()

    def _repairable(
        self, part: str, rng: random.Random | None = None, scored_by: str | None = None
    ) -> Iterator[Example]:
        return filter(len, map(Example.repairable, self._errors(part, rng, scored_by)))
