"""How scores are averaged, and the standard error of a mean that leaves some out."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    aggregation: str | Callable[[Sequence[float]], float] = "mean"


def nanmean(scores: Sequence[float]) -> float:
    counted = [score for score in scores if not math.isnan(score)]
    return statistics.fmean(counted) if counted else math.nan


EXACT_MATCH = Metric("exact_match", higher_is_better=True)
OUT_OF_TOKENS = Metric("out_of_tokens", higher_is_better=False, aggregation=nanmean)


def out_of_tokens(response: str, answered: bool) -> dict[str, float]:
    """A response that runs on after its answer has lost nothing. NaN if the back end is silent."""
    reached = getattr(response, "reached_limit", None)
    return {OUT_OF_TOKENS.name: math.nan if reached is None else float(reached and not answered)}


def nanmean_stderr(scores: Sequence[float]) -> float | str:
    counted = [score for score in scores if not math.isnan(score)]
    if len(counted) < 2:
        return "N/A"  # lm-eval's own mark for a standard error that does not exist
    return statistics.stdev(counted) / math.sqrt(len(counted))


def stderr_for_metric(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    """Give our `nanmean` the standard error of the scores that count.

    lm-eval's own `nanmean` gets a bootstrap, which takes seconds for each task and returns NaN if
    any one resample holds only NaN. Ours is the standard deviation over the root of their number.
    """
    return nanmean_stderr if metric is nanmean else original(metric, *args, **kwargs)


def average_scores(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: nanmean([score[name] for score in scores]) for name in scores[0]}
