"""How good a selector is: Hit@1 (the paper's Table 1), and tokens fixed and broken by `tau`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from scipy.stats import t

from lm_eval_tcr.analysis.collecting import LOWEST_TAU
from lm_eval_tcr.correction.rule import DEFAULT_VOTES
from lm_eval_tcr.correction.rules.majority import majority
from lm_eval_tcr.correction.selectors import best_first
from lm_eval_tcr.storage.fits import HitRates, TauEffect
from lm_eval_tcr.storage.measurements import Measured
from lm_eval_tcr.storage.sites import Site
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
        """Adds one problem."""
        pair = torch.tensor([total, count], dtype=torch.float64)
        self.problems += 1
        self._sums += pair
        self._products += pair.outer(pair)

    def result(self) -> Measured:
        total, count = self._sums.tolist()
        value, n = total / count, self.problems
        contrast = torch.tensor([1, -value], dtype=torch.float64)
        squares = float(contrast @ self._products @ contrast)
        if n < FEWEST_FOR_AN_INTERVAL or squares < 1e-9:
            return Measured(value=value, ci=None)
        margin = float(t.ppf(0.975, n - 1) * math.sqrt(squares * n / (n - 1)) / count)
        return Measured(value=value, ci=[value - margin, value + margin])


def hits_at_1(scores: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """At each site, the chance of a repair by a head sampled from the scores, and by the best."""
    sampled = (scores.softmax(1) * labels).sum(1)
    return sampled, labels.gather(1, scores.argmax(1)[:, None])[:, 0].float()


def hit_rates(examples: Iterable[Example]) -> HitRates | None:
    """The best fixed head is the best on these very sites, which favours it."""
    ratios: dict[str, Ratio] = defaultdict(Ratio)
    sites = 0
    # A problem's gold and sampled trajectories are stored side by side.
    for _, group in itertools.groupby(examples, lambda example: example.trajectory.question):
        problem = list(group)
        labels = torch.cat([example.labels for example in problem]).float()
        sampled, argmax = hits_at_1(torch.cat([example.scores for example in problem]), labels)
        hits = {"sampled": sampled, "argmax": argmax, "random": labels.mean(1)}
        hits["argmax less random"] = argmax - labels.mean(1)
        for head, column in enumerate(labels.T):
            hits |= {f"head {head}": column, f"argmax less head {head}": argmax - column}
        for name, values in hits.items():
            ratios[name].add(float(values.sum()), len(labels))
        sites += len(labels)
    if not sites:
        return None
    results = {name: ratio.result() for name, ratio in ratios.items()}
    best = max(range(labels.shape[1]), key=lambda head: results[f"head {head}"].value)
    return HitRates(
        sampled=results["sampled"],
        argmax=results["argmax"],
        random=results["random"],
        argmax_less_random=results["argmax less random"],
        best_fixed=results[f"head {best}"],
        argmax_less_best_fixed=results[f"argmax less head {best}"],
        sites=sites,
        problems=ratios["random"].problems,
    )


def effects_by_tau(examples: Iterable[Example]) -> list[TauEffect]:
    """The paper's vote at every site of gold solutions. Any token but a right one is broken."""
    errors = 0
    fixed, broken = dict.fromkeys(TAUS, 0), dict.fromkeys(TAUS, 0)
    nets = {tau: Ratio() for tau in TAUS}
    for example in examples:
        errors += sum(site.wrong for site in example.trajectory.sites)
        changed = _changed_by_the_vote(example)
        for tau in TAUS:
            was_wrong = [site.wrong for site in changed if site.entropy > tau]
            fixes, breaks = was_wrong.count(True), was_wrong.count(False)
            fixed[tau] += fixes
            broken[tau] += breaks
            nets[tau].add(fixes - breaks, 1)
    return [
        TauEffect(
            tau=tau,
            errors=errors,
            fixed=fixed[tau],
            broken=broken[tau],
            problems=net.problems,
            net_per_problem=net.result(),
        )
        for tau, net in nets.items()
        if net.problems
    ]


def best_tau(effects: list[TauEffect]) -> float:
    """Of equals, the highest, which triggers least."""
    return max(effects, key=lambda effect: (effect.net, effect.tau)).tau


def _changed_by_the_vote(example: Example) -> list[Site]:
    """The wrong sites that it makes right, and the right ones that it makes wrong."""
    rows = example.trajectory.sites, example.scores.tolist(), example.votes.tolist()
    changed = []
    for site, scores, votes in zip(*rows, strict=True):
        winner = majority([votes[head] for head in best_first(scores)[:DEFAULT_VOTES]])
        if (winner in site.right) == site.wrong:
            changed.append(site)
    return changed
