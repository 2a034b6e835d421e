"""How good a selector is: Hit@1 (the paper's Table 1), and tokens fixed and broken by `tau`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from scipy.stats import t

from lm_eval_tcr.analysis.collecting import LOWEST_TAU
from lm_eval_tcr.correction.rule import DEFAULT_VOTES
from lm_eval_tcr.correction.rules.majority import majority
from lm_eval_tcr.correction.selectors import best_first
from lm_eval_tcr.training.examples import Example

TAUS = (LOWEST_TAU, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
FEWEST_FOR_AN_INTERVAL = 10


class Ratio:
    """A total over a count, with a 95% interval that takes each problem as one draw."""

    def __init__(self) -> None:
        self.problems = 0
        self._sums = torch.zeros(2, dtype=torch.float64)
        self._products = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, total: float, count: float) -> None:
        pair = torch.tensor([total, count], dtype=torch.float64)
        self.problems += 1
        self._sums += pair
        self._products += pair.outer(pair)

    def result(self) -> dict[str, Any]:
        total, count = self._sums.tolist()
        value, n = total / count, self.problems
        contrast = torch.tensor([1, -value], dtype=torch.float64)
        squares = float(contrast @ self._products @ contrast)
        if n < FEWEST_FOR_AN_INTERVAL or squares < 1e-9:
            return {"value": value, "ci": None}
        margin = t.ppf(0.975, n - 1) * math.sqrt(squares * n / (n - 1)) / count
        return {"value": value, "ci": [value - float(margin), value + float(margin)]}


def _by_problem(examples: Iterable[Example]) -> Iterator[Iterable[Example]]:
    """A problem's gold and sampled passages are stored side by side."""
    groups = itertools.groupby(examples, lambda example: example.passage.question)
    return (group for _, group in groups)


def hit_rates(examples: Iterable[Example]) -> dict[str, Any] | None:
    """The best fixed head is the best on these very sites, which favours it."""
    ratios: dict[object, Ratio] = {}
    sites = 0
    for group in map(list, _by_problem(examples)):
        scores = torch.cat([example.scores for example in group])
        labels = torch.cat([example.labels for example in group]).float()
        argmax = labels.gather(1, scores.argmax(1)[:, None])[:, 0]
        hits: dict[object, torch.Tensor] = {
            "sampled": (scores.softmax(1) * labels).sum(1),
            "argmax": argmax,
            "random": labels.mean(1),
            "argmax_less_random": argmax - labels.mean(1),
        }
        for head, column in enumerate(labels.T):
            hits |= {head: column, ("less", head): argmax - column}
        for name, values in hits.items():
            ratios.setdefault(name, Ratio()).add(float(values.sum()), len(labels))
        sites += len(labels)
    if not sites:
        return None
    results = {name: ratio.result() for name, ratio in ratios.items()}
    best = max(range(labels.shape[1]), key=lambda head: results[head]["value"])
    return {name: result for name, result in results.items() if isinstance(name, str)} | {
        "best_fixed": results[best],
        "argmax_less_best_fixed": results["less", best],
        "sites": sites,
        "problems": ratios["random"].problems,
    }


def effects_by_tau(examples: Iterable[Example]) -> list[dict[str, Any]]:
    """The paper's vote at every site of gold solutions. Any token but a right one is broken."""
    rows: list[dict[str, Any]] = [
        {"tau": tau, "errors": 0, "fixed": 0, "broken": 0} for tau in TAUS
    ]
    nets = [Ratio() for _ in TAUS]
    for example in examples:
        sites = example.passage.sites
        scores = example.scores.tolist()
        right = [
            majority([votes[head] for head in best_first(own)[:DEFAULT_VOTES]]) in site.right
            for site, own, votes in zip(sites, scores, example.votes.tolist(), strict=True)
        ]
        for row, ratio in zip(rows, nets, strict=True):
            fired = [
                (s.wrong, r) for s, r in zip(sites, right, strict=True) if s.entropy > row["tau"]
            ]
            fixed, broken = fired.count((True, True)), fired.count((False, False))
            row["errors"] += sum(site.wrong for site in sites)
            row["fixed"] += fixed
            row["broken"] += broken
            ratio.add(fixed - broken, 1)
    return [
        row | {"problems": ratio.problems, "net_per_problem": ratio.result()}
        for row, ratio in zip(rows, nets, strict=True)
        if ratio.problems
    ]


def best_tau(effects: list[dict[str, Any]]) -> float:
    """Of equals, the highest, which triggers least."""
    return max(effects, key=lambda row: (net(row), row["tau"]))["tau"]


def net(effect: dict[str, Any]) -> int:
    return effect["fixed"] - effect["broken"]
