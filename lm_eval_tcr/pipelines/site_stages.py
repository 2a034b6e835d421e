"""The stages that read the model: collecting sites, scanning heads, and labelling."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from lm_eval_tcr.analysis import collecting, scans
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.roles import head_roles
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.decoding.randomness import keyed_integer
from lm_eval_tcr.pipelines.fit.budget import Plan
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.scan_stage import ScanStage, scan_sample
from lm_eval_tcr.pipelines.work_folder import Unit, WorkFolder
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.training.examples import label

T = TypeVar("T")


def part_of(passage: Passage, held_out: list[str]) -> str:
    """By problem, never by site. `validation` chooses, and `check` and `held_out` report."""
    if passage.family in held_out:
        return "held_out"
    if split_of(passage.question) == "train":
        return "train"
    return "validation" if keyed_integer(passage.question) % 2 else "check"


def _in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group


@dataclass(frozen=True)
class SiteStages:
    prompted: PromptedModel
    settings: FitSettings
    plan: Plan
    work: WorkFolder

    def collect(self) -> list[str]:
        """The names of the units."""
        passes, plan = Passes(self.prompted), self.plan
        draws = [
            (name, trial["hops"], split, math.ceil(count / len(trials)))
            for name, trials in plan.trials.items()
            for trial in trials
            for split, count in (("train", plan.problems), ("validation", plan.validation))
            if count and not (split == "train" and name in self.settings.held_out)
        ]

        def units() -> Iterator[Unit]:
            for index, rows in enumerate(_in_groups(self.settings.run_responses(), plan.unit)):
                yield f"sites/run-{index}", partial(self._of_run, passes, rows)
            for name, hops, split, count in draws:
                problems = get_family(name).stream(hops, count, split, self.settings.seed)
                for index, group in enumerate(_in_groups(problems, plan.unit)):
                    unit = f"{name}_{hops}-{split}-{index}"
                    yield f"sites/{unit}", partial(self._of, passes, group, unit)

        total = sum(math.ceil(draw[-1] / plan.unit) for draw in draws)
        names = self.work.share("Collecting", units(), None if self.settings.run else total)
        return [name.removeprefix("sites/") for name in names]

    def count(self, units: list[str]) -> dict[str, Any]:
        """For each family, from its training problems: sites by type, and the key types."""
        counts: dict[str, dict[str, Counter[Any]]] = defaultdict(lambda: defaultdict(Counter))
        for passage in self._learnable(units):
            own, first = counts[passage.family], passage.first_error
            own["texts"][passage.source] += 1
            own["first_errors"].update([first.type] if first else [])
            own["error_sites"].update(s.type for s in passage.sites if s.needs_repair)
            own["correct_sites"].update(s.type for s in passage.sites if s.type and not s.wrong)
        cut_off = self._out_of_tokens(units)
        summary = {}
        for name in dict.fromkeys([*counts, *cut_off]):
            own = counts[name]
            first_errors, types = own["first_errors"], get_family(name).error_types
            floor = KEY_TYPE_PERCENT * first_errors.total()
            key = [kind for kind, count in first_errors.items() if 100 * count >= floor]
            summary[name] = {
                "texts": dict(own["texts"]),
                "key_types": sorted(key or [kind for kind, _ in first_errors.most_common(1)]),
                "types": {
                    str(kind.number): {"name": kind.name}
                    | {
                        k: own[k][kind.number]
                        for k in ("first_errors", "error_sites", "correct_sites")
                    }
                    for kind in types
                },
            } | ({"out_of_tokens": cut_off[name]} if name in cut_off else {})
        return summary

    def locate(self, name: str, key_types: list[int], units: list[str]) -> dict[str, Any]:
        """The heads' roles in each key type of one family."""
        own = [unit for unit in units if unit.startswith(("run-", f"{name}_"))]
        learnable = (passage for passage in self._learnable(own) if passage.family == name)
        passages = scan_sample(learnable, key_types, self.plan.scan_sites)
        if not passages:
            return {}
        stage, heads = ScanStage(self.prompted, self.work, name, passages), self.prompted.heads
        if self.settings.scan == "screened":
            heads = scans.screen(stage.gains(), self.plan.screened_share, self.plan.first_layers)
        (intact, outcomes), sites = stage.outcomes(heads), scans.sites_of(passages)
        return {
            f"{name}/{kind}": head_roles(kind, sites, intact, outcomes, len(self.prompted.heads))
            for kind in sorted({site.type or 0 for site in sites if site.wrong})
        }

    def label(self, units: list[str], heads: list[str], key_types: dict[str, list[int]]) -> None:
        candidates = parse_heads(heads)
        passes = Passes(self.prompted, candidates, len(candidates))

        def labelled(unit: str) -> list[dict[str, Any]]:
            passages = [
                kept
                for passage in self._passages(unit)
                if (kept := self._to_label(passage, key_types.get(passage.family, [])))
            ]
            read = [passage for passage in passages if passage.sites]
            nothing = {"hidden": torch.zeros(0, 0), "votes": torch.zeros(0, len(heads)).long()}
            tensors = label(passes, read, candidates) if read else nothing
            self.work.write_tensors(f"labels/{unit}", tensors)
            return [passage.to_json() for passage in passages]

        work = ((f"labels/{unit}", partial(labelled, unit)) for unit in units)
        self.work.share("Labelling", work, len(units))

    def _of(self, passes: Passes, problems: list[Problem], unit: str) -> list[dict[str, Any]]:
        source, passages = self.settings.source, []
        # `tau` is calibrated on gold solutions, whatever the source of the errors.
        if source != "sampled" or split_of(problems[0].question) == "validation":
            passages += collecting.gold_passages(passes, problems)
        if self.settings.samples:
            responses = collecting.sample_responses(self.prompted, problems)
            kept = [index for index, own in enumerate(responses) if own is not None]
            passages += collecting.response_passages(
                passes, [problems[index] for index in kept], [responses[i] or [] for i in kept]
            )
            tally = {"count": len(problems) - len(kept), "of": len(problems)}
            self.work.write(f"out-of-tokens/{unit}", {problems[0].family.name: tally})
        order = {problem.question: index for index, problem in enumerate(problems)}
        return [passage.to_json() for passage in sorted(passages, key=lambda p: order[p.question])]

    def _out_of_tokens(self, units: list[str]) -> dict[str, dict[str, int]]:
        """For each family that has any: its sampled responses that were cut off, and all."""
        tallies: dict[str, Counter[str]] = defaultdict(Counter)
        for file in filter(self.work.has, (f"out-of-tokens/{unit}" for unit in units)):
            for name, tally in self.work.read(file).items():
                tallies[name].update(tally)
        return {name: dict(tally) for name, tally in tallies.items() if tally["count"]}

    def _of_run(self, passes: Passes, rows: list[tuple[Problem, str]]) -> list[dict[str, Any]]:
        problems, texts = zip(*rows, strict=True)
        return [p.to_json() for p in collecting.response_passages(passes, problems, texts)]

    def _passages(self, unit: str) -> list[Passage]:
        return [Passage.from_json(data) for data in self.work.read(f"sites/{unit}")]

    def _learnable(self, units: list[str]) -> Iterator[Passage]:
        """Training passages, and for a held-out family, which has none, its own."""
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
        if self.settings.preset:
            sites = [site for site in sites if site.type in key_types]
        return passage.with_sites(sites) if sites else None
