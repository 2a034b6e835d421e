"""Chooses a fit's hop counts, and sizes its stages to the budget. Costs are those of `costs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.scans import FIRST_LAYERS, SCREENED_SHARE
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.pipelines import costs
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.hop_search import GoldTrials
from lm_eval_tcr.pipelines.scan_stage import SITES_FROM_ONE_TRAJECTORY, ScanSize
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family, parse_task
from lm_eval_tcr.storage.fits import FitPlan
from lm_eval_tcr.storage.measurements import Trial

# From the largest to the smallest.
SCAN_SIZES = (
    ScanSize(10, SCREENED_SHARE, FIRST_LAYERS),
    ScanSize(6, 0.2, 2),
    ScanSize(6, 0.1, 1),
    ScanSize(4, 0.05, 1),
    ScanSize(3, 0.03, 0),
)
FEWEST_PROBLEMS, MOST_PROBLEMS, MOST_VALIDATION = 12, 20_000, 1000
FEWEST_FOR_SCALES, MOST_FOR_SCALES = 12, 500
_SHARE_FOR_SCANS, _SHARE_FOR_SCALES, _SHARE_FOR_FOCUS = 0.45, 0.35, 0.35
# A problem of the curriculum has about this share of its task's hops.
_MEAN_SHARE_OF_HOPS = 0.45
_UNIT_SECONDS, _LARGEST_UNIT = 30, 64


class _Solution(NamedTuple):
    """A family's mean gold solution. `erring` is the chance that it has an error."""

    shared_tokens: float
    distinct_tokens: float
    errors: float
    erring: float

    @classmethod
    def of(cls, trials: list[Trial]) -> "_Solution":
        return cls(
            fmean(trial.shared_tokens for trial in trials),
            fmean(trial.distinct_tokens for trial in trials),
            fmean(trial.errors for trial in trials),
            1 - fmean(t.right for t in trials) / (fmean(t.problems for t in trials) + 1),
        )


@dataclass(frozen=True)
class FitCosts:
    """The cost of each stage. "A problem" stands for one in every family that takes part.

    What is trained is trained by the first process while the others wait, so it costs `processes`
    times as much.
    """

    settings: FitSettings
    trials: dict[str, list[Trial]]
    layers: int
    heads_per_layer: int
    # The size of a LoRA selector's backbone over the model's, or 0.
    lora_size: float
    processes: int
    focus_tasks: Sequence[str] = ()

    @property
    def collecting(self) -> float:
        """For one token."""
        return 1 + costs.DECODING * self.settings.samples

    @property
    def labelling(self) -> float:
        """For one token."""
        return 1 + costs.KNOCKOUT * self.settings.heads

    def demonstrations(self) -> float:
        return sum((1 + self.labelling) * text.shared_tokens for text in self._all)

    def scan(self, size: ScanSize) -> float:
        exact = self.settings.scan == "exact"
        layers = self.layers if exact else size.screened_share * self.layers + size.first_layers
        cost = 0.0
        for shared, distinct, errors, _ in self._fitted:
            trajectories = 1.5 * size.sites / max(1, min(errors, SITES_FROM_ONE_TRAJECTORY))
            cost += (
                self.heads_per_layer * layers * costs.KNOCKOUT * (shared + trajectories * distinct)
            )
            cost += 0 if exact else costs.GRADIENTS * trajectories * (shared + distinct)
        return cost

    def training_problem(self) -> float:
        """Only a text with an error is labelled and trained on."""
        with_error = self.labelling + costs.LORA_TRAINING * self.lora_size * self.processes
        texts = self._fitted if self.settings.source else []
        return sum((self.collecting + t.erring * with_error) * t.distinct_tokens for t in texts)

    def validation_problem(self, judges_scales: bool) -> float:
        passes = self.collecting + self.labelling + self.lora_size
        judging = costs.SCALES_JUDGING * self._fitted_tokens if judges_scales else 0
        return sum(passes * text.distinct_tokens for text in self._all) + judging

    def scales_problem(self) -> float:
        return costs.SCALES_TRAINING * self.processes * self._fitted_tokens

    def focus_problem(self) -> float:
        """One of each of focus's tasks. A family that had no trial counts as the others' mean."""
        per_hop = {
            name: fmean(trial.distinct_tokens / trial.hops for trial in trials)
            for name, trials in self.trials.items()
        }
        tokens = sum(
            hops * per_hop.get(family.name, fmean(per_hop.values()))
            for family, hops in map(parse_task, self.focus_tasks)
        )
        return costs.FOCUS_TRAINING * self.processes * _MEAN_SHARE_OF_HOPS * tokens

    @property
    def _all(self) -> list[_Solution]:
        return list(map(_Solution.of, self.trials.values()))

    @property
    def _fitted(self) -> list[_Solution]:
        names = (name for name in self.trials if name not in self.settings.held_out)
        return [_Solution.of(self.trials[name]) for name in names]

    @property
    def _fitted_tokens(self) -> float:
        return sum(text.distinct_tokens for text in self._fitted)


def make_plan(
    prompted: PromptedModel,
    settings: FitSettings,
    work: StageRunner,
    lora_size: float,
    focus_tasks: Sequence[str],
) -> FitPlan:
    trials, chosen = GoldTrials(TeacherForcing(prompted), work, settings.seed), {}
    with work.progress("Trying hop counts", len(settings.hops)) as bar:
        for name, given in settings.hops.items():
            family = get_family(name)
            chosen[name] = [trials.run(family, hops) for hops in given] or trials.search(family)
            bar.update()
    shape = prompted.backbone.layer_count, prompted.backbone.head_count
    cost_of = FitCosts(settings, chosen, *shape, lora_size, work.processes, focus_tasks)
    return sized(cost_of, trials.timing())


def sized(cost_of: FitCosts, timing: costs.Timing) -> FitPlan:
    """Focus, the scales and the scan each take a share of what is left. Problems get the rest."""
    settings = cost_of.settings
    scan_size, problems, scales = SCAN_SIZES[0], settings.problems, settings.scales
    left = timing.affordable(settings.budget or 0) * cost_of.processes
    focus = settings.focus if cost_of.focus_tasks else 0
    if focus is None:
        focus = problems or int(_SHARE_FOR_FOCUS * left / cost_of.focus_problem())
        focus = max(FEWEST_FOR_SCALES, min(MOST_FOR_SCALES, focus))
    focus_cost = focus * cost_of.focus_problem()
    left -= focus_cost
    if scales is None:
        scales = problems or int(_SHARE_FOR_SCALES * left / cost_of.scales_problem())
        scales = max(FEWEST_FOR_SCALES, min(MOST_FOR_SCALES, scales))
    scales_cost = scales * cost_of.scales_problem()
    left -= scales_cost
    training, validating = cost_of.training_problem(), cost_of.validation_problem(scales > 0)
    if problems is None:
        affordable = (size for size in SCAN_SIZES if cost_of.scan(size) <= _SHARE_FOR_SCANS * left)
        scan_size = next(affordable, SCAN_SIZES[-1])
        left -= cost_of.scan(scan_size) + cost_of.demonstrations()
        problems = max(FEWEST_PROBLEMS, min(MOST_PROBLEMS, int(left / (training + validating / 2))))
    validation = max(2, min(MOST_VALIDATION, problems // 2))
    total = cost_of.scan(scan_size) + cost_of.demonstrations() + scales_cost + focus_cost
    total += problems * training + validation * validating
    longest = max(trial.distinct_tokens for trials in cost_of.trials.values() for trial in trials)
    dearest_problem = max(cost_of.collecting, cost_of.labelling) * longest
    unit = int(_UNIT_SECONDS * timing.tokens_a_second / dearest_problem)
    return FitPlan(
        trials=cost_of.trials,
        problems=problems if settings.source else 0,
        validation=validation,
        unit=max(1, min(_LARGEST_UNIT, unit)),
        scan_sites=scan_size.sites,
        screened_share=scan_size.screened_share,
        first_layers=scan_size.first_layers,
        tokens_a_second=timing.tokens_a_second,
        minutes=timing.minutes_in_all(total / cost_of.processes),
        scales=scales,
        focus=focus,
    )


def scale_problems(plan: FitPlan, settings: FitSettings) -> int:
    """A number that is given later beats the stored plan's."""
    return plan.scales if settings.scales is None else settings.scales


def focus_problems(plan: FitPlan, settings: FitSettings) -> int:
    return plan.focus if settings.focus is None else settings.focus


def describe(plan: FitPlan, settings: FitSettings) -> str:
    lines = [f"Plan, at {plan.tokens_a_second:.0f} tokens a second:"]
    for name, trials in plan.trials.items():
        results = ", ".join(
            f"{t.hops} hops ({t.right} of {t.problems} chains right)" for t in trials
        )
        lines.append(f"  {name}: {results}" + "; held out" * (name in settings.held_out))
    scanned = f"{plan.screened_share:.0%} of the heads"
    scanned += f" and the first {plan.first_layers} layers" * bool(plan.first_layers)
    lines += [
        f"  {plan.problems} training and {plan.validation} validation problems a family",
        f"  {plan.scan_sites} error sites a key type, for a scan of "
        + ("every head" if settings.scan == "exact" else scanned),
        f"  {scale_problems(plan, settings)} problems a family for the heads' scales",
        f"  {focus_problems(plan, settings)} problems a task for focus",
        f"  about {costs.duration(60 * plan.minutes)} in all",
    ]
    for name, given in (("scales", settings.scales), ("focus", settings.focus)):
        if given not in (None, planned := getattr(plan, name)):
            lines.append(f"That estimate is the first run's, with --{name} {planned}.")
    if costs.is_over_budget(plan.minutes, settings.budget):
        lines.append("That is over the budget. Fewer hops, fewer --tasks or --scales 0 take less.")
    return "\n".join(lines)
