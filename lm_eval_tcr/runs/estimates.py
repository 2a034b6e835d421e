"""One run's figures on one task. Each problem counts once, however often it was answered."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean

from lm_eval_tcr import stats
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runs.run import ERROR_PREFIX, Sample, TaskRun
from lm_eval_tcr.stats import Estimate

# A number for a response, or None or NaN where it has none.
Measure = Callable[[Sample], float | None]
# A stretch of hops needs this many steps in it, of all problems together.
_ENOUGH, _MOST_STRETCHES = 20, 6


def score(metric: str) -> Measure:
    return lambda sample: sample.scores.get(metric)


def mean_of(samples: Iterable[Sample], measure: Measure) -> float | None:
    """None if no sample has a value."""
    values = [v for v in map(measure, samples) if v is not None and math.isfinite(v)]
    return fmean(values) if values else None


def is_share(samples: Iterable[Sample], measure: Measure) -> bool:
    """Whether each response that has a value is simply right or wrong."""
    return all(value in (None, 0, 1) or math.isnan(value or 0) for value in map(measure, samples))


def problem_means(task_run: TaskRun, measure: Measure) -> list[float]:
    means = (mean_of(samples, measure) for samples in task_run.by_problem().values())
    return [mean for mean in means if mean is not None]


def estimate(task_run: TaskRun, metric: str) -> Estimate | None:
    if not (means := problem_means(task_run, score(metric))):
        return None
    if is_share(task_run.samples, score(metric)):
        return Estimate(fmean(means), stats.wilson(fmean(means), len(means)))
    return Estimate(fmean(means), stats.student(means), scale=1, digits=3)


def error_shares(task_run: TaskRun) -> dict[str, Estimate]:
    """For each type of first error that occurs, its share of all responses."""
    names = (name for name in task_run.metrics if name.startswith(ERROR_PREFIX))
    shares = {name: estimate(task_run, name) for name in names}
    return {name: share for name, share in shares.items() if share and share.value}


def shares_of_errors(shares: dict[str, Estimate]) -> dict[str, float]:
    """Turns shares of all responses into shares of the first errors."""
    total = sum(share.value for share in shares.values())
    return {name: share.value / total for name, share in shares.items()}


def key_types(shares: dict[str, Estimate]) -> list[str]:
    floor = KEY_TYPE_PERCENT * sum(share.value for share in shares.values())
    return [name for name, share in shares.items() if 100 * share.value >= floor - 1e-9]


def error_rates(task_run: TaskRun) -> dict[int, tuple[Estimate, int]]:
    """At each hop: the share of first errors among the chains that reached it, and their problems.

    A chain that leaves the template, or is cut off, counts only at the hops that it finished.
    """
    groups = task_run.by_problem().values()
    last_hops = [sample.last_hop for sample in task_run.samples if sample.last_hop is not None]
    rates = {}
    for hop in range(min([1, *last_hops]), max(last_hops, default=0) + 1):
        reached, failed, problems = 0.0, 0.0, 0
        for samples in groups:
            arrivals = [s for s in samples if s.last_hop is not None and s.last_hop >= hop]
            reached += len(arrivals) / len(samples)
            slips = [s for s in arrivals if s.last_hop == hop and s.error and s.reader != "claims"]
            failed += len(slips) / len(samples)
            problems += bool(arrivals)
        share = failed / reached
        rates[hop] = Estimate(share, stats.wilson(share, problems)), problems
    return rates


def pooled_rates(rates: dict[int, tuple[Estimate, int]], hops: int) -> list[tuple[range, Estimate]]:
    """The error rate over stretches of hops that are each long enough to measure one.

    At a single late hop, the last survivor's error would read as a rate of 100%. The opening and
    the conclusion stand apart, and only if enough problems reach them.
    """
    stretches: list[list[int]] = []
    width = math.ceil(hops / _MOST_STRETCHES)

    def trials(places: list[int]) -> int:
        return sum(rates[hop][1] for hop in places)

    for hop in (hop for hop in rates if 1 <= hop <= hops):
        if not stretches or (len(stretches[-1]) >= width and trials(stretches[-1]) >= _ENOUGH):
            stretches.append([])
        stretches[-1].append(hop)
    if stretches[1:] and trials(stretches[-1]) < _ENOUGH:
        stretches[-2:] = [stretches[-2] + stretches[-1]]
    stretches += [[hop] for hop in (0, hops + 1) if hop in rates and trials([hop]) >= _ENOUGH / 2]
    pooled = []
    for places in sorted(stretches):
        share = sum(rates[hop][0].value * rates[hop][1] for hop in places) / trials(places)
        rate = Estimate(share, stats.wilson(share, trials(places)))
        pooled.append((range(places[0], places[-1] + 1), rate))
    return pooled
