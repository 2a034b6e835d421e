"""Chooses the hop count to measure next, from the shares of right chains so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_tcr import survival
from lm_eval_tcr.survival import ABOVE, FEWEST_PROBLEMS, Bounded, Share, is_measured

_SMALLEST_CLIMB, _LARGEST_CLIMB = 1.5, 2.5
# Short problems are cheap, and a small model may do worse on the very shortest.
_DESCENT = 0.75
# It measures beyond the interval's ends, but at most this factor from the estimate. Closer in, a
# slope that looked steep by luck would end the search early, with too narrow an interval.
_BEYOND_END, _FARTHEST = 1.8, 1.35
_GROWTH = 0.1
# To stop on fewer problems is mostly luck. It holds at this precision, and fewer do at a coarser.
_ENOUGH_PROBLEMS, _AT_PRECISION = 200, 0.2


def likely_h50(shares: Sequence[Share], h50: Bounded) -> float:
    """The estimate, or else a step beyond the measured lengths on its side. It is never shown."""
    if is_measured(h50.value):
        return h50.value
    longest = max(shares)
    if h50.value == ABOVE or (math.isnan(h50.value) and longest.right > 0.5):
        right = (longest.right * longest.problems + 0.5) / (longest.problems + 1)
        climb = min(max(math.log(0.5, right), _SMALLEST_CLIMB), _LARGEST_CLIMB)
        return math.ceil(longest.hops * climb)
    return min(round(min(shares).hops * _DESCENT), min(shares).hops - 1)


def round_size(problems_so_far: int) -> int:
    """It is even, for the families that balance their two answers."""
    return max(FEWEST_PROBLEMS, 2 * round(_GROWTH * problems_so_far / 2))


@dataclass(frozen=True)
class Search:
    """It ends when H50 is known to within a factor of 1 + `precision`, or to within one hop."""

    start: int
    shortest: int
    longest: int
    precision: float
    chance: float = 0.0

    def next_hops(self, shares: Sequence[Share]) -> int | None:
        if not shares:
            return self._allowed(self.start)
        h50 = survival.horizon(shares, 0.5, self.chance)
        if self._is_settled(shares, h50):
            return None
        guess = likely_h50(shares, h50)
        if not is_measured(h50.value):
            return self._allowed(guess)
        low, high = self._clipped(h50.low), self._clipped(h50.high)
        if not any(low < share.hops < high for share in shares):
            inside = range(math.floor(low) + 1, math.ceil(high))
            if inside:
                return min(inside, key=lambda hops: abs(hops - math.sqrt(low * high)))
        below, above = (sum(s.problems for s in shares if a < s.hops < b) for a, b in _sides(guess))
        end = low if below < above else high
        # A wide gap between the two sides would itself keep the interval wide.
        farthest = min(_FARTHEST, (1 + self.precision) ** 1.5)
        step = min(max((end / guess) ** _BEYOND_END, 1 / farthest), farthest)
        return self._allowed(math.floor(guess * step) if step < 1 else math.ceil(guess * step))

    def _is_settled(self, shares: Sequence[Share], h50: Bounded) -> bool:
        if math.isnan(h50.low):
            return False
        enough = _ENOUGH_PROBLEMS * min(1, _AT_PRECISION / self.precision) ** 0.5
        if is_measured(h50.value) and sum(share.problems for share in shares) < enough:
            return False
        low, high = self._clipped(h50.low), self._clipped(h50.high)
        is_measured_between = min(shares).hops <= low and high <= max(shares).hops
        return is_measured_between and (high <= low * (1 + self.precision) ** 2 or high - low <= 1)

    def _clipped(self, hops: float) -> float:
        return min(max(hops, self.shortest), self.longest)

    def _allowed(self, hops: float) -> int:
        return round(self._clipped(hops))


def _sides(hops: float) -> list[tuple[float, float]]:
    return [(hops / 2, hops), (hops, 2 * hops)]
