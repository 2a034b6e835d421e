"""Hop counts for a model that the paper doesn't have: for the tables, and for Figure 8."""

import math
from collections.abc import Callable

from lm_eval_tcr.pipelines.hop_search import LADDER
from lm_eval_tcr.problems import Family

LOWEST_PERCENT, HIGHEST_PERCENT = 20, 70
_SWEEP = (0.5, 1.5, 2)


def first_hops(family: Family, demonstrations: int) -> int:
    """On a problem that is shorter than its demonstrations, a small model copies their length."""
    return min(family.max_hops, max(family.demo_hops[:demonstrations], default=LADDER[0]))


def search(
    start: int, is_usable: Callable[[int], bool], percent_right: Callable[[int], float]
) -> int | None:
    """The first hop count found with a share of chains in the range, if there is one.

    It climbs while the task is too easy, goes down while it is too hard, and halves the gap once
    it has seen both.
    """
    too_easy, too_hard = 0, math.inf
    candidates = [start, *(hops for hops in LADDER if hops > start), *range(start - 1, 0, -1)]
    while (hops := next(filter(is_usable, candidates), None)) is not None:
        percent = percent_right(hops)
        if LOWEST_PERCENT <= percent <= HIGHEST_PERCENT:
            return hops
        too_easy, too_hard = (hops, too_hard) if percent > HIGHEST_PERCENT else (too_easy, hops)
        if too_hard == math.inf:
            candidates = [own for own in LADDER if own > too_easy]
        else:
            middle = (too_easy + too_hard) / 2 if too_easy else too_hard
            between = range(too_easy + 1, int(too_hard))
            candidates = sorted(between, key=lambda own: abs(own - middle))
    return None


def around(hops: int) -> list[int]:
    return sorted({math.ceil(factor * hops) for factor in _SWEEP} - {hops})
