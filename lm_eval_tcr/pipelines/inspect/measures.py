"""An inspection's figures, from its stored units. Intervals take each problem as one draw."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lm_eval_tcr.storage.inspections import (
    AnswerWriting,
    DetectorRow,
    Entropies,
    FreshSite,
    FreshSolution,
    KnockoutEffect,
    LensSite,
    Mean,
    TokenStanding,
    WritingMeasures,
)
from lm_eval_tcr.training.measures import TAUS, ratio

TOP_WRITERS = 10


def entropies(solutions: list[FreshSolution], kind: int) -> Entropies:
    errors = _sites(solutions, kind, wrong=True)
    repaired = [[site for site in sites if site.right_vote] for sites in errors]
    return Entropies(
        correct=_mean(_sites(solutions, kind, wrong=False), lambda site: site.entropy),
        wrong=_mean(errors, lambda site: site.entropy),
        repaired=_mean(repaired, lambda site: site.entropy_after),
    )


def detector(solutions: list[FreshSolution]) -> list[DetectorRow]:
    """Over every token of the solutions, and for errors of every type."""
    errors = [[site for site in solution.sites if site.wrong] for solution in solutions]
    lengths = [len(solution.entropy) for solution in solutions]
    rows = []
    for tau in TAUS:
        caught = [sum(site.entropy > tau for site in sites) for sites in errors]
        fired = [sum(entropy > tau for entropy in solution.entropy) for solution in solutions]
        precision = _ratio(zip(caught, fired, strict=True), is_share=True)
        recall = _ratio(zip(caught, map(len, errors), strict=True), is_share=True)
        fires = _ratio(zip(fired, lengths, strict=True), is_share=True)
        assert fires is not None, "Every solution has a token."
        rows.append(DetectorRow(tau=tau, precision=precision, recall=recall, fires=fires))
    return rows


def knockout_effect(solutions: list[FreshSolution], kind: int, wrong: bool) -> KnockoutEffect:
    """Where several tokens spell the right text, their probabilities are added."""
    by_problem = _sites(solutions, kind, wrong)
    return KnockoutEffect(
        before=[site.right_before for sites in by_problem for site in sites],
        after=[site.right_after for sites in by_problem for site in sites],
        mean_before=_mean(by_problem, lambda site: site.right_before, is_share=True),
        mean_after=_mean(by_problem, lambda site: site.right_after, is_share=True),
        right_after=_mean(by_problem, lambda site: site.right_vote, is_share=True),
    )


def answer_writing(sites: list[LensSite], wrong: bool) -> AnswerWriting | None:
    """Over the error sites or over the correct ones. None if there is no such site."""
    measures = [site.measures for site in sites if site.wrong == wrong]
    if not measures:
        return None
    means = {
        name: np.mean([getattr(site, name) for site in measures], 0)
        for name in WritingMeasures.model_fields
    }
    best = np.argsort(-means["eq4"], axis=None, kind="stable")[:TOP_WRITERS]
    top = ["{}:{}".format(*divmod(int(index), means["eq4"].shape[1])) for index in best]
    maps = WritingMeasures(**{name: mean.tolist() for name, mean in means.items()})
    return AnswerWriting(sites=len(measures), top=top, maps=maps)


def by_layer(sites: list[LensSite]) -> TokenStanding[Any]:
    errors = [site.by_layer for site in sites if site.wrong]
    names = TokenStanding.model_fields
    return TokenStanding(**{name: [getattr(site, name) for site in errors] for name in names})


def _sites(solutions: list[FreshSolution], kind: int, wrong: bool) -> list[list[FreshSite]]:
    """One list for each problem."""
    return [
        [site for site in solution.sites if site.type == kind and site.wrong == wrong]
        for solution in solutions
    ]


def _mean(
    by_problem: list[list[FreshSite]], value: Callable[[FreshSite], float], is_share: bool = False
) -> Mean | None:
    return _ratio(((sum(map(value, sites)), len(sites)) for sites in by_problem), is_share)


def _ratio(by_problem: Iterable[tuple[float, int]], is_share: bool) -> Mean | None:
    """From each problem's total and count. The interval of a share is kept within 0 and 1."""
    counted = [(total, count) for total, count in by_problem if count]
    if not counted:
        return None
    mean, n = ratio(counted), sum(count for _, count in counted)
    ci = np.clip(mean.ci, 0, 1).tolist() if is_share and mean.ci else mean.ci
    return Mean(value=mean.value, ci=ci, n=n, problems=len(counted))
