"""The entropy of a distribution of which only the likeliest tokens are known."""

import math
from collections.abc import Collection
from typing import NamedTuple


class Bounds(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, logprobs: Collection[float], vocabulary_size: int) -> "Bounds":
        """The other tokens add most if they share the rest evenly. They add least if each has as
        much as it can, which is no more than the last known token's share.
        """
        shares = [share for logprob in logprobs if (share := math.exp(logprob))]
        known = -sum(share * math.log(share) for share in shares)
        rest, others = 1 - math.fsum(shares), vocabulary_size - len(logprobs)
        if rest <= 0 or others <= 0:
            return cls(known, known)
        high = known - rest * math.log(rest / others)
        return cls(min(high, known - rest * math.log(min(rest, *shares))), high)

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def error(self) -> float:
        """The most by which `middle` can be off."""
        return (self.high - self.low) / 2

    def leave_open(self, tau: float) -> bool:
        return self.low <= tau < self.high
