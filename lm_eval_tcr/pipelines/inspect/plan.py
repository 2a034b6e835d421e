"""Chooses an inspection's sites, and sizes its scans to the budget. Costs are in tokens read."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from lm_eval_tcr.analysis.collecting import gold_passages
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.scans import sites_of
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import hop_search
from lm_eval_tcr.pipelines.fit.budget import GRADIENTS, KNOCKOUT, SITES_FROM_ONE_PASSAGE
from lm_eval_tcr.pipelines.inspect.settings import InspectSettings
from lm_eval_tcr.pipelines.scan_stage import sample_name, scan_sample
from lm_eval_tcr.pipelines.work_folder import WorkFolder

# Sites in each of S_err and S_corr, the screened share for each, and the first layers.
SIZES = (
    *((10, 0.2, 2), (10, 0.1, 2), (10, 0.1, 1), (10, 0.05, 1)),
    *((6, 0.05, 1), (6, 0.03, 0), (3, 0.03, 0)),
)
UNIT = 8
FEWEST_FRESH, MOST_PROBLEMS = 16, 400
_SHARE_FOR_COLLECTING, _SHARE_FOR_SCANS = 0.2, 0.8
_PASSES_OVER_FRESH_TEXT = 2.2


@dataclass(frozen=True)
class InspectPlan:
    hops: list[int]
    type: int
    first_errors: dict[str, int]  # by type, among the training solutions that were read
    sample: list[dict[str, Any]]
    screened_share: float
    first_layers: int
    fresh_problems: list[int]  # at each of `hops`
    minutes: float

    @property
    def passages(self) -> list[Passage]:
        return [Passage.from_json(data) for data in self.sample]


def make_plan(
    prompted: PromptedModel, settings: InspectSettings, work: WorkFolder, fit: WorkFolder | None
) -> InspectPlan:
    passes, family, tried = Passes(prompted), settings.family, []

    def run_trial(hops: int) -> hop_search.Trial:
        trial = partial(hop_search.trial, passes, family, hops, settings.seed)
        tried.append(work.once(f"trials/{family.name}_{hops}", trial))
        return tried[-1]

    lent = _lent_sample(settings, fit) if fit else []
    hops = sorted({passage.hops for passage in lent}) or [settings.hops or 0]
    trial = run_trial(hops[-1]) if hops[-1] else hop_search.search(prompted, family, run_trial)[-1]
    spent = sum(own["seconds"] for own in tried)
    speed = sum(own["tokens_read"] for own in tried) / spent
    room = (60 * settings.budget - spent) * speed
    most = min(MOST_PROBLEMS, int(_SHARE_FOR_COLLECTING * room / trial["own_tokens"]))
    hops = hops if lent else [trial["hops"]]
    # A tiny hop count may have no validation problem, which must show before the scans.
    family.problems(hops[0], 1, "validation", settings.seed)
    read = lent or _collect(passes, settings, work, trial["hops"], max(UNIT, most))
    first_errors = _fitted_first_errors(fit, family.name) if fit else _first_errors(read)
    kind = _error_type(settings, read, first_errors)
    collecting = 0 if lent else len(read) * trial["own_tokens"]
    room = (room - collecting) * work.processes

    for sites, share, first_layers in SIZES[: 1 if settings.scan == "exact" else None]:
        sample = lent or _sample(read, kind, sites)
        heads = _heads_scanned(prompted, settings, share, first_layers)
        whole = sum(len(passage.context) for passage in sample)
        distinct = whole - (len(sample) - 1) * trial["shared_tokens"]
        cost = heads * KNOCKOUT * distinct + 2 * (GRADIENTS + 1) * whole
        if cost <= _SHARE_FOR_SCANS * room:
            break
    each = _PASSES_OVER_FRESH_TEXT * trial["own_tokens"]
    fresh = max(FEWEST_FRESH, min(MOST_PROBLEMS, int((room - cost) / each)))
    seconds = spent + (collecting + (cost + fresh * each) / work.processes) / speed
    return InspectPlan(
        hops,
        kind,
        {str(number): count for number, count in first_errors.most_common()},
        [passage.to_json() for passage in sample],
        share,
        first_layers,
        [
            len(family.problems(own, fresh // len(hops), "validation", settings.seed))
            for own in hops
        ],
        seconds / 60,
    )


def describe(plan: InspectPlan, settings: InspectSettings) -> str:
    wrong = [site.wrong for site in sites_of(plan.passages) if site.type == plan.type]
    scanned = (
        f"the best {plan.screened_share:.0%} of the heads for each, and the first "
        f"{plan.first_layers} layers"
    )
    lines = [
        f"Plan: {settings.family.name} at {' and '.join(map(str, plan.hops))} hops, "
        f"error type {plan.type}",
        f"  {sum(wrong)} error and {wrong.count(False)} correct sites, for a scan of "
        + ("every head" if settings.scan == "exact" else scanned),
        f"  {sum(plan.fresh_problems)} fresh problems; about {max(plan.minutes, 1):.0f} min in all",
    ]
    if plan.minutes > 1.1 * settings.budget:
        lines.append("That is over the budget, yet the smallest such run. Fewer hops take less.")
    return "\n".join(lines)


def _heads_scanned(
    prompted: PromptedModel, settings: InspectSettings, share: float, layers: int
) -> float:
    """Before the repair, for errors and for correct sites; and once more after it."""
    if settings.scan == "exact":
        return 2 * len(prompted.heads)
    return 3 * share * len(prompted.heads) + 2 * layers * prompted.backbone.head_count


def _lent_sample(settings: InspectSettings, fit: WorkFolder) -> list[Passage]:
    name = settings.family.name
    if not fit.has(sample_name(name)):
        raise TcrError(
            f"{settings.fit} lists no scanned sites of {name}. If it was fitted on that family, "
            "repeat its command with --stage locate."
        )
    sample = [Passage.from_json(data) for data in fit.read(sample_name(name))]
    hops = sorted({passage.hops for passage in sample})
    if settings.hops and hops != [settings.hops]:
        raise TcrError(f"{settings.fit} scanned {name} at hops {hops}. Give --task {name}.")
    return sample


def _collect(
    passes: Passes, settings: InspectSettings, work: WorkFolder, hops: int, most: int
) -> list[Passage]:
    """Training solutions, until they hold the largest sample of one type."""
    problems, size = settings.family.problems(hops, most, "train", settings.seed), SIZES[0][0]
    read: list[Passage] = []

    def unit(start: int) -> list[dict[str, Any]]:
        return [own.to_json() for own in gold_passages(passes, problems[start : start + UNIT])]

    with work.progress("Collecting", None, 0) as bar:
        for start in range(0, len(problems), UNIT):
            read += map(Passage.from_json, work.once(f"sites/{start}", partial(unit, start)))
            bar.update(len(read) - start)
            if settings.type or _first_errors(read).total() >= size:
                kind = settings.type or _first_errors(read).most_common(1)[0][0]
                wrong = [site.wrong for site in sites_of(_sample(read, kind, size))]
                if min(sum(wrong), wrong.count(False)) >= size:
                    break
    return read


def _first_errors(passages: list[Passage]) -> Counter[int]:
    return Counter(first.type or 0 for passage in passages if (first := passage.first_error))


def _fitted_first_errors(fit: WorkFolder, family: str) -> Counter[int]:
    """Its scanned sites were chosen for their errors, and would overstate them."""
    types = fit.read("collect")[family]["types"]
    return +Counter({int(number): own["first_errors"] for number, own in types.items()})


def _error_type(settings: InspectSettings, passages: list[Passage], firsts: Counter[int]) -> int:
    found = sorted({site.type or 0 for site in sites_of(passages) if site.needs_repair})
    commonest = [kind for kind, _ in firsts.most_common() if kind in found]
    kind = settings.type or next(iter(commonest), 0)
    if kind not in found and settings.fit:
        raise TcrError(f"{settings.fit} scanned only the types {found}. Leave --fit out.")
    if kind not in found:
        which = f" of type {kind}" if kind else ""
        fix = f"Give a --type from {found}" if found else None
        raise TcrError(
            f"In {len(passages)} training solutions of {settings.task} the model's likeliest token "
            f"was never an error{which}. {fix or 'Try more hops or another task'}."
        )
    return kind


def _sample(passages: list[Passage], kind: int, size: int) -> list[Passage]:
    """As a fit's, with more solutions where those have too few correct sites."""
    sample = scan_sample(passages, [kind], size)
    used = {passage.question for passage in sample}
    for passage in passages:
        owed = size - sum(not site.wrong for site in sites_of(sample))
        correct = [site for site in passage.sites if site.type == kind and not site.wrong]
        if owed > 0 and correct and passage.question not in used:
            count = min(owed, len(correct), SITES_FROM_ONE_PASSAGE)
            chosen = random.Random(passage.question).sample(correct, count)
            sample.append(passage.with_sites([site for site in correct if site in chosen]))
    return sample
