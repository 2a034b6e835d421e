"""Chooses an inspection's sites, and sizes its scans to the budget. Costs are those of `costs`."""

import random
from collections import Counter
from functools import partial

from lm_eval_tcr.analysis.collecting import gold_trajectories
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.scans import sites_of
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import costs
from lm_eval_tcr.pipelines.hop_search import GoldTrials
from lm_eval_tcr.pipelines.inspect.settings import InspectSettings
from lm_eval_tcr.pipelines.scan_stage import (
    SITES_FROM_ONE_TRAJECTORY,
    ScanSize,
    sample_name,
    scan_sample,
)
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.storage.fits import FamilySites
from lm_eval_tcr.storage.inspections import InspectionPlan
from lm_eval_tcr.storage.measurements import Trial
from lm_eval_tcr.storage.sites import Trajectory
from lm_eval_tcr.storage.work_folders import WorkFolder

# From the largest to the smallest. The correct sites get as many sites and heads as the errors.
SCAN_SIZES = (
    ScanSize(10, 0.2, 2),
    ScanSize(10, 0.1, 2),
    ScanSize(10, 0.1, 1),
    ScanSize(10, 0.05, 1),
    ScanSize(6, 0.05, 1),
    ScanSize(6, 0.03, 0),
    ScanSize(3, 0.03, 0),
)
# Problems in one unit of work.
UNIT = 8
FEWEST_FRESH, MOST_PROBLEMS = 16, 400
_SHARE_FOR_COLLECTING, _SHARE_FOR_SCANS = 0.2, 0.8


class PlanWithSample(InspectionPlan):
    """`work/plan.json`, which also holds the trajectories to scan."""

    sample: list[Trajectory]


def make_plan(
    prompted: PromptedModel, settings: InspectSettings, work: StageRunner, fit: WorkFolder | None
) -> PlanWithSample:
    """Collecting takes its share of the budget, then the scans, and fresh problems get the rest."""
    forcing, family = TeacherForcing(prompted), settings.family
    trials = GoldTrials(forcing, work, settings.seed)
    from_fit = _sample_of_fit(settings, fit) if fit else []
    longest = max((trajectory.hops for trajectory in from_fit), default=settings.hops)
    trial = trials.run(family, longest) if longest else trials.search(family)[-1]
    hops = sorted({trajectory.hops for trajectory in from_fit}) or [trial.hops]
    # A tiny hop count may have no validation problem, which must show before the scans.
    family.problems(hops[0], 1, "validation", settings.seed)

    timing = trials.timing()
    left = timing.affordable(settings.budget)
    most = max(UNIT, min(MOST_PROBLEMS, int(_SHARE_FOR_COLLECTING * left / trial.distinct_tokens)))
    read = from_fit or _collect(forcing, settings, work, trial.hops, most)
    first_errors = _first_errors_of_fit(fit, family.name) if fit else _first_errors(read)
    kind = _error_type(settings, read, first_errors)
    # The first process collects alone, and all share what follows.
    collecting = 0 if from_fit else len(read) * trial.distinct_tokens
    left = (left - collecting) * work.processes

    for size in SCAN_SIZES[:1] if settings.scan == "exact" else SCAN_SIZES:
        sample = from_fit or _sample(read, kind, size.sites)
        scanning = _scan_cost(prompted, settings, size, sample, trial)
        if scanning <= _SHARE_FOR_SCANS * left:
            break
    fresh_problem = costs.FRESH_SOLUTION * trial.distinct_tokens
    fresh = max(FEWEST_FRESH, min(MOST_PROBLEMS, int((left - scanning) / fresh_problem)))
    total = collecting + (scanning + fresh * fresh_problem) / work.processes
    drawn = (family.problems(n, fresh // len(hops), "validation", settings.seed) for n in hops)
    return PlanWithSample(
        hops=hops,
        type=kind,
        first_errors={str(number): count for number, count in first_errors.most_common()},
        sample=sample,
        screened_share=size.screened_share,
        first_layers=size.first_layers,
        fresh_problems=list(map(len, drawn)),
        minutes=timing.minutes_in_all(total),
    )


def describe(plan: PlanWithSample, settings: InspectSettings) -> str:
    wrong = [site.wrong for site in sites_of(plan.sample) if site.type == plan.type]
    scanned = f"the best {plan.screened_share:.0%} of the heads for each"
    scanned += f", and the first {plan.first_layers} layers" * bool(plan.first_layers)
    hops, time = " and ".join(map(str, plan.hops)), costs.duration(60 * plan.minutes)
    lines = [
        f"Plan: {settings.family.name} at {hops} hops, error type {plan.type}",
        f"  {sum(wrong)} error and {wrong.count(False)} correct sites, for a scan of "
        + ("every head" if settings.scan == "exact" else scanned),
        f"  {sum(plan.fresh_problems)} fresh problems; about {time} in all",
    ]
    if costs.is_over_budget(plan.minutes, settings.budget):
        lines.append("That is over the budget, yet the smallest such run. Fewer hops take less.")
    return "\n".join(lines)


def _scan_cost(
    prompted: PromptedModel,
    settings: InspectSettings,
    size: ScanSize,
    sample: list[Trajectory],
    trial: Trial,
) -> float:
    """Of two scans. A screen picks heads for errors and for correct sites, and after the repair."""
    heads: float = 2 * len(prompted.heads)
    if settings.scan == "screened":
        heads = 3 * size.screened_share * len(prompted.heads)
        heads += 2 * size.first_layers * prompted.backbone.head_count
    tokens = sum(len(trajectory.context) for trajectory in sample)
    distinct_tokens = tokens - (len(sample) - 1) * trial.shared_tokens
    return heads * costs.KNOCKOUT * distinct_tokens + 2 * (costs.GRADIENTS + 1) * tokens


def _sample_of_fit(settings: InspectSettings, fit: WorkFolder) -> list[Trajectory]:
    name = settings.family.name
    if not fit.has(sample_name(name)):
        raise TcrError(
            f"{fit.out} lists no scanned sites of {name}. If it was fitted on that family, "
            "repeat its command with --stage locate."
        )
    sample = fit.read(sample_name(name), list[Trajectory])
    hops = sorted({trajectory.hops for trajectory in sample})
    if settings.hops and hops != [settings.hops]:
        raise TcrError(f"{fit.out} scanned {name} at hops {hops}. Give --task {name}.")
    return sample


def _collect(
    forcing: TeacherForcing, settings: InspectSettings, work: StageRunner, hops: int, most: int
) -> list[Trajectory]:
    """Training solutions, until they hold the largest sample of one type."""
    problems = settings.family.problems(hops, most, "train", settings.seed)
    size = SCAN_SIZES[0].sites
    read: list[Trajectory] = []
    with work.progress("Collecting", None) as bar:
        for start in range(0, len(problems), UNIT):
            unit = partial(gold_trajectories, forcing, problems[start : start + UNIT])
            read += work.compute_once(f"sites/{start}", unit, list[Trajectory])
            bar.update(len(read) - start)
            if settings.type or _first_errors(read).total() >= size:
                kind = settings.type or _first_errors(read).most_common(1)[0][0]
                wrong = [site.wrong for site in sites_of(_sample(read, kind, size))]
                if min(sum(wrong), wrong.count(False)) >= size:
                    break
    return read


def _first_errors(trajectories: list[Trajectory]) -> Counter[int]:
    return Counter(
        first.type or 0 for trajectory in trajectories if (first := trajectory.first_error)
    )


def _first_errors_of_fit(fit: WorkFolder, family: str) -> Counter[int]:
    """In all its texts. The scanned ones were chosen for their errors, and would overstate them."""
    types = fit.read("collect", dict[str, FamilySites])[family].types
    return +Counter({int(number): counts.first_errors for number, counts in types.items()})


def _error_type(
    settings: InspectSettings, trajectories: list[Trajectory], first_errors: Counter[int]
) -> int:
    """The one that was asked for, else the commonest among first errors."""
    present = sorted({site.type or 0 for site in sites_of(trajectories) if site.needs_repair})
    commonest = (kind for kind, _ in first_errors.most_common() if kind in present)
    kind = settings.type or next(commonest, 0)
    if kind in present:
        return kind
    if settings.fit:
        raise TcrError(f"{settings.fit} scanned only the types {present}. Leave --fit out.")
    which = f" of type {kind}" if kind else ""
    fix = f"Give a --type from {present}" if present else "Try more hops or another task"
    raise TcrError(
        f"In {len(trajectories)} training solutions of {settings.task} the model's likeliest token "
        f"was never an error{which}. {fix}."
    )


def _sample(trajectories: list[Trajectory], kind: int, size: int) -> list[Trajectory]:
    """As a fit's, with more solutions where those have too few correct sites."""
    sample = scan_sample(trajectories, [kind], size)
    used = {trajectory.question for trajectory in sample}
    for trajectory in trajectories:
        missing = size - sum(not site.wrong for site in sites_of(sample))
        correct = [site for site in trajectory.sites if site.type == kind and not site.wrong]
        if missing > 0 and correct and trajectory.question not in used:
            count = min(missing, len(correct), SITES_FROM_ONE_TRAJECTORY)
            chosen = random.Random(trajectory.question).sample(correct, count)
            sample.append(trajectory.with_sites([site for site in correct if site in chosen]))
    return sample
