"""How good a selector is: Hit@1 (the paper's Table 1), and tokens fixed and broken by `tau`."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import torch
from scipy.stats import t

from lm_eval_tcr.analysis.collecting import LOWEST_TAU
from lm_eval_tcr.correction.rule import DEFAULT_VOTES
from lm_eval_tcr.correction.rules.majority import majority
from lm_eval_tcr.correction.selectors import best_first
from lm_eval_tcr.storage.fits import Calibration, HitRates, TauEffect
from lm_eval_tcr.storage.measurements import Measured
from lm_eval_tcr.storage.sites import Site
from lm_eval_tcr.training.examples import Example

TAUS = (LOWEST_TAU, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
FEWEST_FOR_AN_INTERVAL = 10


def ratio(by_problem: Sequence[tuple[float, int]]) -> Measured:
    """From each problem's total and count. The 95% interval takes each problem as one draw."""
    n, all_counts = len(by_problem), sum(count for _, count in by_problem)
    value = sum(total for total, _ in by_problem) / all_counts
    squares = sum((total - value * count) ** 2 for total, count in by_problem)
    if n < FEWEST_FOR_AN_INTERVAL or squares < 1e-9:
        return Measured(value=value, ci=None)
    margin = float(t.ppf(0.975, n - 1)) * math.sqrt(squares * n / (n - 1)) / all_counts
    return Measured(value=value, ci=[value - margin, value + margin])


def hits_at_1(scores: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """At each site, the chance of a repair by a head sampled from the scores, and by the best."""
    sampled = (scores.softmax(1) * labels).sum(1)
    return sampled, labels.gather(1, scores.argmax(1)[:, None])[:, 0].float()


def hit_rates(examples: Iterable[Example]) -> HitRates | None:
    """The best fixed head is the best on these very sites, which favours it."""
    # For each problem: its number of sites, and the repairs by either choice and by each head.
    sizes, rows = [], []
    # A problem's gold and sampled trajectories are stored side by side.
    for _, group in itertools.groupby(examples, lambda example: example.trajectory.question):
        problem = list(group)
        labels = torch.cat([example.labels for example in problem]).float()
        hits = hits_at_1(torch.cat([example.scores for example in problem]), labels)
        rows.append(torch.column_stack([*hits, labels]).double().sum(0))
        sizes.append(len(labels))
    if not sizes:
        return None

    def rate(repairs: torch.Tensor) -> Measured:
        return ratio(list(zip(repairs.tolist(), sizes, strict=True)))

    sampled, argmax, *by_head = torch.stack(rows).T
    random = torch.stack(by_head).mean(0)
    best_fixed = max(by_head, key=lambda repairs: float(repairs.sum()))
    return HitRates(
        sampled=rate(sampled),
        argmax=rate(argmax),
        random=rate(random),
        argmax_less_random=rate(argmax - random),
        best_fixed=rate(best_fixed),
        argmax_less_best_fixed=rate(argmax - best_fixed),
        sites=sum(sizes),
        problems=len(sizes),
    )


def effects_by_tau(examples: Iterable[Example]) -> list[TauEffect]:
    """The paper's vote at every site of gold solutions. Any token but a right one is broken."""
    errors, changed = [], []
    for example in examples:
        errors.append(sum(site.wrong for site in example.trajectory.sites))
        changed.append(_changed_by_the_vote(example))

    def effect(tau: float) -> TauEffect:
        # For each problem: 1 for each token that is fixed, and -1 for each that is broken.
        gains = [[1 if s.wrong else -1 for s in sites if s.entropy > tau] for sites in changed]
        return TauEffect(
            tau=tau,
            errors=sum(errors),
            fixed=sum(problem.count(1) for problem in gains),
            broken=sum(problem.count(-1) for problem in gains),
            problems=len(gains),
            net_per_problem=ratio([(sum(problem), 1) for problem in gains]),
            right_chains=sum(map(operator.eq, map(sum, gains), errors)),
            plain_chains=errors.count(0),
        )

    return list(map(effect, TAUS)) if changed else []


def best_tau(effects: list[TauEffect]) -> float:
    """By right chains, and then by tokens. Of equals, the highest, which triggers least."""
    return max(effects, key=lambda effect: (*_score(effect), effect.tau)).tau


def merit(calibration: Calibration) -> tuple[int, int]:
    """Right chains and net tokens at the chosen `tau`, on the problems that chose it."""
    chosen = (e for e in calibration.by_tau["validation"] if e.tau == calibration.tau)
    return next(map(_score, chosen), (0, 0))


def _score(effect: TauEffect) -> tuple[int, int]:
    return effect.right_chains or 0, effect.net


def _changed_by_the_vote(example: Example) -> list[Site]:
    """The wrong sites that it makes right, and the right ones that it makes wrong."""
    rows = example.trajectory.sites, example.scores.tolist(), example.votes.tolist()
    changed = []
    for site, scores, votes in zip(*rows, strict=True):
        winner = majority([votes[head] for head in best_first(scores)[:DEFAULT_VOTES]])
        if (winner in site.right) == site.wrong:
            changed.append(site)
    return changed
