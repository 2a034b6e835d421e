"""The stages that read the model: collecting sites, scanning heads, and labelling."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from lm_eval_tcr.analysis import collecting, scans
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.pipelines.fit.settings import FitSettings, run_responses
from lm_eval_tcr.pipelines.scan_stage import ScanStage, scan_sample
from lm_eval_tcr.pipelines.stage_runner import StageRunner, Unit
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.storage.fits import FamilySites, FitPlan, OutOfTokens, TypeCounts
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.training.examples import label

T = TypeVar("T")


def part_of(passage: Passage, held_out: list[str]) -> str:
    """By problem, never by site. `validation` chooses, and `check` and `held_out` report."""
    if passage.family in held_out:
        return "held_out"
    if split_of(passage.question) == "train":
        return "train"
    return "validation" if keyed_integer(passage.question) % 2 else "check"


@dataclass(frozen=True)
class SiteStages:
    """A unit is a group of problems. Its passages are stored under `sites/` and `labels/`."""

    prompted: PromptedModel
    settings: FitSettings
    plan: FitPlan
    work: StageRunner

    def collect(self) -> list[str]:
        """Returns the names of the units."""
        passes, plan, asked = Passes(self.prompted), self.plan, self.settings.asked
        draws = [
            (name, trial.hops, split, math.ceil(count / len(trials)))
            for name, trials in plan.trials.items()
            for trial in trials
            for split, count in (("train", plan.problems), ("validation", plan.validation))
            if count and not (split == "train" and name in self.settings.held_out)
        ]

        def units() -> Iterator[Unit]:
            for index, rows in enumerate(_batched(run_responses(asked), plan.unit)):
                problems, texts = zip(*rows, strict=True)
                read = partial(collecting.response_passages, passes, problems, texts)
                yield f"sites/run-{index}", read
            for name, hops, split, count in draws:
                drawn = get_family(name).stream(hops, count, split, asked.seed)
                for index, group in enumerate(_batched(drawn, plan.unit)):
                    unit = f"{name}_{hops}-{split}-{index}"
                    yield f"sites/{unit}", partial(self._collect_unit, passes, group, unit)

        total = sum(math.ceil(count / plan.unit) for *_, count in draws)
        names = self.work.compute_shared("Collecting", units(), None if asked.run else total)
        return [name.removeprefix("sites/") for name in names]

    def count(self, units: list[str]) -> dict[str, FamilySites]:
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        for passage in self._learnable(units):
            tallies[passage.family].add(passage)
        cut_off = self._out_of_tokens(units)
        return {
            name: tallies[name].summary(name, cut_off.get(name))
            for name in dict.fromkeys([*tallies, *cut_off])
        }

    def locate(self, name: str, key_types: list[int], units: list[str]) -> dict[str, HeadRoles]:
        """The heads' roles in each key type of one family, as `family/number`."""
        units = [unit for unit in units if unit.startswith(("run-", f"{name}_"))]
        learnable = (passage for passage in self._learnable(units) if passage.family == name)
        passages = scan_sample(learnable, key_types, self.plan.scan_sites)
        if not passages:
            return {}
        stage, heads = ScanStage(self.prompted, self.work, name, passages), self.prompted.heads
        if self.settings.scan == "screened":
            heads = scans.screen(stage.gains(), self.plan.screened_share, self.plan.first_layers)
        types = sorted({site.type or 0 for site in scans.sites_of(passages) if site.wrong})
        return {f"{name}/{kind}": roles for kind, roles in stage.roles(heads, types).items()}

    def label(self, units: list[str], heads: list[str], key_types: dict[str, list[int]]) -> None:
        candidates = parse_heads(heads)
        passes = Passes(self.prompted, candidates, len(candidates))

        def label_unit(unit: str) -> list[Passage]:
            passages = [
                kept
                for passage in self._passages(unit)
                if (kept := self._to_label(passage, key_types.get(passage.family, [])))
            ]
            read = [passage for passage in passages if passage.sites]
            nothing = {"hidden": torch.zeros(0, 0), "votes": torch.zeros(0, len(heads)).long()}
            tensors = label(passes, read, candidates) if read else nothing
            self.work.write_tensors(f"labels/{unit}", tensors)
            return passages

        jobs = ((f"labels/{unit}", partial(label_unit, unit)) for unit in units)
        self.work.compute_shared("Labelling", jobs, len(units))

    def _collect_unit(self, passes: Passes, problems: list[Problem], unit: str) -> list[Passage]:
        passages = []
        # `tau` is calibrated on gold solutions, whatever the source of the errors.
        if self.settings.source != "sampled" or split_of(problems[0].question) == "validation":
            passages += collecting.gold_passages(passes, problems)
        if self.settings.samples:
            responses = collecting.sample_responses(self.prompted, problems)
            ended = {n: tokens for n, tokens in enumerate(responses) if tokens is not None}
            passages += collecting.response_passages(
                passes, [problems[n] for n in ended], list(ended.values())
            )
            cut_off = OutOfTokens(count=len(problems) - len(ended), of=len(problems))
            self.work.write(f"out-of-tokens/{unit}", {problems[0].family.name: cut_off})
        order = {problem.question: index for index, problem in enumerate(problems)}
        return sorted(passages, key=lambda passage: order[passage.question])

    def _out_of_tokens(self, units: list[str]) -> dict[str, OutOfTokens]:
        """For each family that has a sampled response that was cut off."""
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for file in filter(self.work.has, (f"out-of-tokens/{unit}" for unit in units)):
            for name, cut_off in self.work.read(file, dict[str, OutOfTokens]).items():
                sums[name].update(count=cut_off.count, of=cut_off.of)
        return {name: OutOfTokens(**counts) for name, counts in sums.items() if counts["count"]}

    def _passages(self, unit: str) -> list[Passage]:
        return self.work.read(f"sites/{unit}", list[Passage])

    def _learnable(self, units: list[str]) -> Iterator[Passage]:
        """The training passages. A held-out family has none, so all of its passages count."""
        for passage in (passage for unit in units for passage in self._passages(unit)):
            part = part_of(passage, self.settings.held_out)
            wanted = self.settings.source != "sampled" or passage.source == "sampled"
            if part in ("train", "held_out") and wanted:
                yield passage

    def _to_label(self, passage: Passage, key_types: list[int]) -> Passage | None:
        """Errors; and in the gold solutions that calibrate `tau`, all that could trigger."""
        part = part_of(passage, self.settings.held_out)
        if passage.source == "gold" and part != "train":
            sites = [s for s in passage.sites if s.wrong or s.entropy > collecting.LOWEST_TAU]
            return passage.with_sites(sites)
        sites = [site for site in passage.sites if site.needs_repair]
        if self.settings.asked.preset:
            sites = [site for site in sites if site.type in key_types]
        return passage.with_sites(sites) if sites else None


class _Tally:
    """Counts a family's texts by source, and its sites by type."""

    def __init__(self) -> None:
        self.texts: Counter[str] = Counter()
        self.first_errors: Counter[int] = Counter()
        self.error_sites: Counter[int | None] = Counter()
        self.correct_sites: Counter[int | None] = Counter()

    def add(self, passage: Passage) -> None:
        self.texts[passage.source] += 1
        if first := passage.first_error:
            self.first_errors[first.type or 0] += 1
        self.error_sites.update(site.type for site in passage.sites if site.needs_repair)
        self.correct_sites.update(site.type for site in passage.sites if not site.wrong)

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


def _batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """`itertools.batched`, which came with Python 3.12."""
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group
