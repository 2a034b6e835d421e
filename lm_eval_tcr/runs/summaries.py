"""One run's figures on one task. Each problem counts once, however often it was answered."""

from statistics import fmean

from lm_eval_tcr import stats
from lm_eval_tcr.runs.pooling import TaskLog, is_share, mean_of, score
from lm_eval_tcr.runs.samples import ERROR_PREFIX
from lm_eval_tcr.runs.verdicts import KEY_TYPE_PERCENT
from lm_eval_tcr.stats import Estimate


def problem_means(log: TaskLog, metric: str) -> list[float]:
    means = (mean_of(samples, score(metric)) for samples in log.by_problem().values())
    return [value for value in means if value is not None]


def estimate(log: TaskLog, metric: str) -> Estimate | None:
    if not (values := problem_means(log, metric)):
        return None
    if is_share(log.samples, score(metric)):
        return Estimate(fmean(values), stats.wilson(fmean(values), len(values)))
    return Estimate(fmean(values), stats.student(values), scale=1, digits=3)


def error_shares(log: TaskLog) -> dict[str, Estimate]:
    """Of all responses, for each type of first error that occurs."""
    shares = {name: estimate(log, name) for name in log.metrics if name.startswith(ERROR_PREFIX)}
    return {name: share for name, share in shares.items() if share and share.value}


def key_types(shares: dict[str, Estimate]) -> list[str]:
    floor = KEY_TYPE_PERCENT * sum(share.value for share in shares.values())
    return [name for name, share in shares.items() if 100 * share.value >= floor - 1e-9]


def error_rates(log: TaskLog) -> dict[int, tuple[Estimate, int]]:
    """At each hop: the share of first errors among the chains that reached it, and their problems.

    A chain that leaves the template, or is cut off, counts only at the hops that it finished.
    """
    clusters = list(log.by_problem().values())
    reaches = [own.reach for own in log.samples if own.reach is not None]
    rates = {}
    for hop in range(min([1, *reaches]), max(reaches, default=0) + 1):
        reached = failed = problems = 0.0
        for samples in clusters:
            there = [own for own in samples if own.reach is not None and own.reach >= hop]
            reached += len(there) / len(samples)
            failed += sum(own.reach == hop and bool(own.error) for own in there) / len(samples)
            problems += bool(there)
        share = failed / reached
        rates[hop] = Estimate(share, stats.wilson(share, int(problems))), int(problems)
    return rates
