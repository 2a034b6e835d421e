"""Simulates models whose horizon is known, to measure `tcr horizon`'s coverage and token cost.

python benchmarks/horizons.py [--runs 500]
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from scipy.optimize import brentq

from lm_eval_tcr.pipelines.horizon.search import Search, round_size
from lm_eval_tcr.stats import Estimate, wilson
from lm_eval_tcr.survival import Array, Bounded, LifeTable, Share, horizon

PAPER_GRID, WIDE_GRID = (10, 20, 30, 40, 50), (2, 4, 8, 16, 32, 64, 128, 256)
PROBLEMS, PRECISION = 100, 0.2
# Of a MOAS problem and its solution, with two demonstrations, under SmolLM2's tokeniser.
FIXED_TOKENS, TOKENS_A_HOP = 300, 27


@dataclass(frozen=True)
class Model:
    rate: Callable[[Array, float], Array | float]  # of errors, by hop and the problem's length
    opening: float = 0.0
    conclusion: float = 0.0
    cut: float = 0.0  # the chance that the text stops before a place

    def rates(self, hops: int, length: float) -> Array:
        in_hops = np.broadcast_to(self.rate(np.arange(1.0, hops + 1), length), hops)
        return np.array([self.opening, *in_hops, self.conclusion]).clip(0, 1)

    def right(self, hops: int) -> float:
        return float(np.prod(1 - self.rates(hops, hops)))

    def h50(self) -> float:
        shares = [self.right(hops) for hops in range(300, 0, -1)]
        return float(np.interp(0.5, shares, range(300, 0, -1)))

    def draw(self, hops: int, problems: int, rng: np.random.Generator) -> Array:
        """Counts: the censored and the wrong at each place in turn, and then the right."""
        stops = np.column_stack([np.full(hops + 2, self.cut), self.rates(hops, hops)]).ravel()
        reached = np.cumprod([1, *(1 - stops)])
        return rng.multinomial(problems, reached * [*stops, 1]).astype(float)


MODELS = {
    "constant": Model(lambda hop, length: 0.03),
    "rising with position": Model(lambda hop, length: 0.005 + 0.002 * hop),
    "rising with length": Model(lambda hop, length: 0.005 + 0.001 * length),
    "errors in the opening and conclusion": Model(lambda hop, length: 0.02, 0.1, 0.1),
    "a hard first hop": Model(lambda hop, length: np.where(hop == 1, 0.25, 0.0007 * length)),
    "a third cut off at random": Model(lambda hop, length: 0.03, cut=0.02),
    "constant, H50 near 6": Model(lambda hop, length: 0.11),
    "constant, H50 near 90": Model(lambda hop, length: 0.0077),
}


def shares_of(counts: dict[int, Array]) -> list[Share]:
    tables = {hops: LifeTable(n[1::2], n[:-1:2], n[-1]) for hops, n in counts.items()}
    return [share for hops, table in tables.items() if (share := table.share(hops))]


def tokens(hops: int) -> int:
    return FIXED_TOKENS + TOKENS_A_HOP * hops


def on_the_paper_grid(model: Model, rng: np.random.Generator) -> Bounded:
    return horizon(shares_of({hops: model.draw(hops, PROBLEMS, rng) for hops in PAPER_GRID}), 0.5)


def searched(model: Model, rng: np.random.Generator) -> tuple[Bounded, int]:
    """H50, and the tokens spent."""
    counts: dict[int, Array] = {}
    search, asked, spent = Search(5, 2, 1000, PRECISION), 0, 0
    while hops := search.next_hops(shares := shares_of(counts)):
        problems = round_size(asked)
        counts[hops] = model.draw(hops, problems, rng) + counts.get(hops, 0)
        asked, spent = asked + problems, spent + problems * tokens(hops)
    return horizon(shares, 0.5), spent


def grid_tokens(model: Model, grid: Sequence[int], width: float, chance: float = 0.0) -> float:
    """What a grid that is scored by final answers needs for the same width, in the mean."""

    def excess(problems: float) -> float:
        shares = [Share(n, chance + (1 - chance) * model.right(n), problems) for n in grid]
        _, low, high = horizon(shares, 0.5, chance)
        return min(math.log(high / max(low, 1e-9)), 99) - math.log(width)

    return brentq(excess, 10, 10**5, rtol=0.01) * sum(map(tokens, grid))


def weibull_grid_tokens(model: Model, grid: Sequence[int], width: float) -> float:
    """The same at its best, by Fisher's information: one Weibull curve is trusted throughout."""
    h50 = model.h50()
    hazard = cache(lambda hops: -math.log(max(model.right(hops), 1e-12)))
    slope = math.log(hazard(int(h50) + 1) / hazard(int(h50)), (int(h50) + 1) / int(h50))
    rows = np.array([[1, math.log(hops / h50)] for hops in grid])
    information = [hazard(hops) ** 2 / math.expm1(hazard(hops)) for hops in grid]
    variance = np.linalg.inv(rows.T * information @ rows)[0, 0] / slope**2
    return variance * (2 * 1.96 / math.log(width)) ** 2 * sum(map(tokens, grid))


def coverage(intervals: Sequence[Bounded], truth: float) -> Estimate:
    share = fmean(low <= truth <= high for _, low, high in intervals)
    return Estimate(share, wilson(share, len(intervals)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    print(
        "model | H50 | coverage: paper's grid | search | search's tokens | as a share of those of"
    )
    print("the wide grid | with a guess right half the time | with one curve | the paper's grid")
    for name, model in MODELS.items():
        truth, is_inside = model.h50(), 12 < model.h50() < 40
        fixed = [on_the_paper_grid(model, rng) for _ in range(runs * is_inside)]
        found, spent = zip(*(searched(model, rng) for _ in range(runs)), strict=True)
        width = fmean(high / low for _, low, high in found)
        rivals = [
            grid_tokens(model, WIDE_GRID, width),
            grid_tokens(model, WIDE_GRID, width, chance=0.5),
            weibull_grid_tokens(model, WIDE_GRID, width),
            *([grid_tokens(model, PAPER_GRID, width)] if is_inside else []),
        ]
        cells = [name, f"{truth:.1f}", coverage(fixed, truth) if fixed else "-"]
        cells += [coverage(found, truth), f"{fmean(spent):,.0f}"]
        # The grids are given whole responses, so a model that is cut off has no rival.
        cells += [f"{fmean(spent) / rival:.2f}" for rival in rivals if not model.cut]
        print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
