"""The stages that read the model: collecting sites, scanning heads, and labelling."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from lm_eval_tcr.analysis import collecting, scans
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.scan_stage import ScanStage, scan_sample
from lm_eval_tcr.pipelines.stage_runner import StageRunner, Unit
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runtime.gates import Head, parse_heads
from lm_eval_tcr.storage.fits import FamilySites, FitPlan, OutOfTokens, TypeCounts
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.storage.sites import Trajectory
from lm_eval_tcr.training.examples import label
from lm_eval_tcr.training.trainer import batched


def part_of(trajectory: Trajectory, held_out: list[str]) -> str:
    """By problem, never by site. `validation` chooses, and `check` and `held_out` report."""
    if trajectory.family in held_out:
        return "held_out"
    if split_of(trajectory.question) == "train":
        return "train"
    return "validation" if keyed_integer(trajectory.question) % 2 else "check"


def with_possible_triggers(trajectory: Trajectory) -> Trajectory:
    """Its errors, and the right tokens at which a rule could trigger."""
    sites = [s for s in trajectory.sites if s.wrong or s.entropy > collecting.LOWEST_TAU]
    return trajectory.with_sites(sites)


def label_unit(
    forcing: TeacherForcing,
    work: StageRunner,
    unit: str,
    trajectories: list[Trajectory],
    heads: Sequence[Head],
) -> list[Trajectory]:
    """Writes the unit's tensors, and returns what belongs in its JSON file."""
    read = [trajectory for trajectory in trajectories if trajectory.sites]
    nothing = {"hidden": torch.zeros(0, 0), "votes": torch.zeros(0, len(heads)).long()}
    work.write_tensors(unit, label(forcing, read, heads) if read else nothing)
    return trajectories


@dataclass(frozen=True)
class SiteStages:
    """A unit is a group of problems. Its trajectories are stored under `sites/` and `labels/`."""

    prompted: PromptedModel
    settings: FitSettings
    plan: FitPlan
    work: StageRunner

    def collect(self) -> list[str]:
        """Returns the names of the units."""
        forcing, plan, settings = TeacherForcing(self.prompted), self.plan, self.settings
        draws = [
            (name, trial.hops, split, math.ceil(count / len(trials)))
            for name, trials in plan.trials.items()
            for trial in trials
            for split, count in (("train", plan.problems), ("validation", plan.validation))
            if count and not (split == "train" and name in settings.held_out)
        ]

        def units() -> Iterator[Unit]:
            for index, rows in enumerate(batched(settings.run_responses(), plan.unit)):
                problems, texts = zip(*rows, strict=True)
                read = partial(collecting.response_trajectories, forcing, problems, texts)
                yield f"sites/run-{index}", read
            for name, hops, split, count in draws:
                drawn = get_family(name).stream(hops, count, split, settings.seed)
                for index, group in enumerate(batched(drawn, plan.unit)):
                    unit = f"{name}_{hops}-{split}-{index}"
                    yield f"sites/{unit}", partial(self._collect_unit, forcing, group, unit)

        total = sum(math.ceil(count / plan.unit) for *_, count in draws)
        names = self.work.compute_shared("Collecting", units(), None if settings.run else total)
        return [name.removeprefix("sites/") for name in names]

    def count(self, units: list[str]) -> dict[str, FamilySites]:
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        for trajectory in self._learnable(units):
            tallies[trajectory.family].add(trajectory)
        cut_off = self._out_of_tokens(units)
        return {
            name: tallies[name].summary(name, cut_off.get(name))
            for name in dict.fromkeys([*tallies, *cut_off])
        }

    def locate(self, name: str, key_types: list[int], units: list[str]) -> dict[str, HeadRoles]:
        """The heads' roles in each key type of one family, as `family/number`."""
        units = [unit for unit in units if unit.startswith(("run-", f"{name}_"))]
        learnable = (
            trajectory for trajectory in self._learnable(units) if trajectory.family == name
        )
        trajectories = scan_sample(learnable, key_types, self.plan.scan_sites)
        if not trajectories:
            return {}
        stage, heads = ScanStage(self.prompted, self.work, name, trajectories), self.prompted.heads
        if self.settings.scan == "screened":
            sizes = self.plan.screened_share, self.plan.first_layers
            heads = scans.screen(stage.gains(), *sizes, heads=heads)
        types = sorted({site.type or 0 for site in scans.sites_of(trajectories) if site.wrong})
        return {f"{name}/{kind}": roles for kind, roles in stage.roles(heads, types).items()}

    def label(self, units: list[str], heads: list[str], key_types: dict[str, list[int]]) -> None:
        candidates = parse_heads(heads)
        forcing = TeacherForcing(self.prompted, candidates, len(candidates))

        def labelled(unit: str) -> list[Trajectory]:
            trajectories = [
                kept
                for trajectory in self._trajectories(unit)
                if (kept := self._to_label(trajectory, key_types.get(trajectory.family, [])))
            ]
            return label_unit(forcing, self.work, f"labels/{unit}", trajectories, candidates)

        jobs = ((f"labels/{unit}", partial(labelled, unit)) for unit in units)
        self.work.compute_shared("Labelling", jobs, len(units))

    def _collect_unit(
        self, forcing: TeacherForcing, problems: list[Problem], unit: str
    ) -> list[Trajectory]:
        trajectories = []
        # `tau` is calibrated on gold solutions, whatever the source of the errors.
        if self.settings.source != "sampled" or split_of(problems[0].question) == "validation":
            trajectories += collecting.gold_trajectories(forcing, problems)
        if self.settings.samples:
            responses = collecting.sample_responses(self.prompted, problems)
            ended = {n: tokens for n, tokens in enumerate(responses) if tokens is not None}
            trajectories += collecting.response_trajectories(
                forcing, [problems[n] for n in ended], list(ended.values())
            )
            cut_off = OutOfTokens(count=len(problems) - len(ended), of=len(problems))
            self.work.write(f"out-of-tokens/{unit}", {problems[0].family.name: cut_off})
        order = {problem.question: index for index, problem in enumerate(problems)}
        return sorted(trajectories, key=lambda trajectory: order[trajectory.question])

    def _out_of_tokens(self, units: list[str]) -> dict[str, OutOfTokens]:
        """For each family that has a sampled response that was cut off."""
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for file in filter(self.work.has, (f"out-of-tokens/{unit}" for unit in units)):
            for name, cut_off in self.work.read(file, dict[str, OutOfTokens]).items():
                sums[name].update(count=cut_off.count, of=cut_off.of)
        return {name: OutOfTokens(**counts) for name, counts in sums.items() if counts["count"]}

    def _trajectories(self, unit: str) -> list[Trajectory]:
        return self.work.read(f"sites/{unit}", list[Trajectory])

    def _learnable(self, units: list[str]) -> Iterator[Trajectory]:
        """The training trajectories. A held-out family has none, so all that it has count."""
        for trajectory in (trajectory for unit in units for trajectory in self._trajectories(unit)):
            part = part_of(trajectory, self.settings.held_out)
            if part in ("train", "held_out") and self.settings.learns_from(trajectory):
                yield trajectory

    def _to_label(self, trajectory: Trajectory, key_types: list[int]) -> Trajectory | None:
        """Errors; and in the gold solutions that calibrate `tau`, all that could trigger."""
        part = part_of(trajectory, self.settings.held_out)
        if trajectory.source == "gold" and part != "train":
            return with_possible_triggers(trajectory)
        sites = [site for site in trajectory.sites if self.settings.learns(site, key_types)]
        return trajectory.with_sites(sites) if sites else None


class _Tally:
    """Counts a family's texts by source, and its sites by type."""

    def __init__(self) -> None:
        self.texts: Counter[str] = Counter()
        self.first_errors: Counter[int] = Counter()
        self.error_sites: Counter[int | None] = Counter()
        self.correct_sites: Counter[int | None] = Counter()

    def add(self, trajectory: Trajectory) -> None:
        self.texts[trajectory.source] += 1
        if first := trajectory.first_error:
            self.first_errors[first.type or 0] += 1
        self.error_sites.update(site.type for site in trajectory.sites if site.needs_repair)
        self.correct_sites.update(site.type for site in trajectory.sites if not site.wrong)

    def summary(self, family: str, cut_off: OutOfTokens | None) -> FamilySites:
        floor = KEY_TYPE_PERCENT * self.first_errors.total()
        key_types = [kind for kind, count in self.first_errors.items() if 100 * count >= floor]
        commonest = [kind for kind, _ in self.first_errors.most_common(1)]
        types = {
            str(kind.number): TypeCounts(
                name=kind.name,
                first_errors=self.first_errors[kind.number],
                error_sites=self.error_sites[kind.number],
                correct_sites=self.correct_sites[kind.number],
            )
            for kind in get_family(family).error_types
        }
        sites = FamilySites(texts=self.texts, key_types=sorted(key_types or commonest), types=types)
        return sites.model_copy(update={"out_of_tokens": cut_off}) if cut_off else sites
