"""Sizes a fit to its budget, from the model's measured speed. Costs are in tokens read."""

from dataclasses import dataclass
from statistics import fmean

from lm_eval_tcr.analysis.scans import FIRST_LAYERS, SCREENED_SHARE
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.hop_search import Trial

# Error sites of each key type, the screened share and the first layers, from most to least.
SCAN_SIZES = (
    (10, SCREENED_SHARE, FIRST_LAYERS),
    (6, 0.2, 2),
    (6, 0.1, 1),
    (4, 0.05, 1),
    (3, 0.03, 0),
)
SITES_FROM_ONE_PASSAGE = 3
FEWEST_PROBLEMS, MOST_PROBLEMS, MOST_VALIDATION = 12, 20_000, 1000
_SHARE_FOR_SCANS, _SHARE_FOR_SCALES = 0.45, 0.35
FEWEST_FOR_SCALES, MOST_FOR_SCALES = 12, 500
_UNIT_SECONDS, _LARGEST_UNIT = 30, 64
# In passes over a text: a knockout, which skips the layers below it; gradients; sampling it.
KNOCKOUT, GRADIENTS, _SAMPLING = 0.6, 5, 3
# Three epochs forward and back.
_LORA = 7
# A step of the scales' training, and judging them on a validation problem.
_SCALING, _JUDGING = 2.2, 1.7


@dataclass(frozen=True)
class Plan:
    """`problems`, `validation` and `scales` count problems a family; `unit`, problems a file."""

    trials: dict[str, list[Trial]]
    problems: int
    validation: int
    unit: int
    scan_sites: int
    screened_share: float
    first_layers: int
    tokens_a_second: float
    minutes: float
    # A plan that was stored without it trains no scales.
    scales: int = 0


def make_plan(
    settings: FitSettings,
    trials: dict[str, list[Trial]],
    tried: list[Trial],
    shape: tuple[int, int],
    lora_cost: float,
    processes: int,
) -> Plan:
    """`lora_cost` is the size of the selector's backbone over the model's, or 0."""
    spent = sum(trial["seconds"] for trial in tried)
    speed = sum(trial["tokens_read"] for trial in tried) / spent
    fitted = {name: own for name, own in trials.items() if name not in settings.held_out}
    means = {
        name: {key: fmean(trial[key] for trial in own) for key in own[0]}
        for name, own in trials.items()
    }

    def scan_cost(sites: int, share: float, first_layers: int) -> float:
        exact = settings.scan == "exact"
        heads = shape[1] * (shape[0] if exact else share * shape[0] + first_layers)
        total = 0.0
        for mean in (means[name] for name in fitted):
            passages = 1.5 * sites / max(1, min(mean["errors"], SITES_FROM_ONE_PASSAGE))
            shared, own = mean["shared_tokens"], mean["own_tokens"]
            total += heads * KNOCKOUT * (shared + passages * own)
            total += 0 if exact else GRADIENTS * passages * (shared + own)
        return total

    collecting = 1 + _SAMPLING * settings.samples
    labelling = 1 + KNOCKOUT * settings.heads
    each = {
        name: (collecting + labelling + lora_cost) * mean["own_tokens"]
        for name, mean in means.items()
    }
    training = 0.0
    for mean in (means[name] for name in fitted if settings.source):
        # Only a text with an error is labelled and trained on.
        erring = 1 - mean["right"] / (mean["problems"] + 1)
        passes = collecting + erring * (labelling + _LORA * lora_cost * processes)
        training += passes * mean["own_tokens"]
    fixed = sum((1 + labelling) * mean["shared_tokens"] for mean in means.values())
    size, problems = SCAN_SIZES[0], settings.problems
    room = (60 * (settings.budget or 0) - spent) * speed * processes
    one_of_each = sum(means[name]["own_tokens"] for name in fitted)
    scaling, scales = _SCALING * processes * one_of_each, settings.scales
    if scales is None:
        scales = problems or int(_SHARE_FOR_SCALES * room / scaling)
        scales = max(FEWEST_FOR_SCALES, min(MOST_FOR_SCALES, scales))
    room -= scales * scaling
    judging = _JUDGING * one_of_each if scales else 0
    validating = sum(each.values()) + judging
    if problems is None:
        affordable = (own for own in SCAN_SIZES if scan_cost(*own) <= _SHARE_FOR_SCANS * room)
        size = next(affordable, SCAN_SIZES[-1])
        problems = int((room - scan_cost(*size) - fixed) / (training + validating / 2))
        problems = max(FEWEST_PROBLEMS, min(MOST_PROBLEMS, problems))
    validation = max(2, min(MOST_VALIDATION, problems // 2))
    tokens = scan_cost(*size) + fixed + problems * training + validation * validating
    tokens += scales * scaling
    longest = max(trial["own_tokens"] for own in trials.values() for trial in own)
    unit = int(_UNIT_SECONDS * speed / (max(collecting, labelling) * longest))
    return Plan(
        trials,
        problems if settings.source else 0,
        validation,
        max(1, min(_LARGEST_UNIT, unit)),
        *size,
        speed,
        (spent + tokens / speed / processes) / 60,
        scales,
    )


def scale_problems(plan: Plan, settings: FitSettings) -> int:
    """A number that is given later beats the stored plan's."""
    return plan.scales if settings.scales is None else settings.scales


def describe(plan: Plan, settings: FitSettings) -> str:
    lines = [f"Plan, at {plan.tokens_a_second:.0f} tokens a second:"]
    for name, trials in plan.trials.items():
        found = [f"{t['hops']} hops ({t['right']} of {t['problems']} chains right)" for t in trials]
        lines.append(f"  {name}: {', '.join(found)}" + "; held out" * (name in settings.held_out))
    scanned = f"{plan.screened_share:.0%} of the heads and the first {plan.first_layers} layers"
    lines += [
        f"  {plan.problems} training and {plan.validation} validation problems a family",
        f"  {plan.scan_sites} error sites a key type, for a scan of "
        + ("every head" if settings.scan == "exact" else scanned),
        f"  {scale_problems(plan, settings)} problems a family for the heads' scales",
        f"  about {max(plan.minutes, 1):.0f} min in all",
    ]
    if scale_problems(plan, settings) != plan.scales:
        lines.append(f"That estimate is the first run's, with --scales {plan.scales}.")
    if settings.budget and plan.minutes > 1.1 * settings.budget:
        lines.append("That is over the budget, yet the smallest fit. Fewer --tasks take less.")
    return "\n".join(lines)
