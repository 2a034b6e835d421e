"""What a scan says of each head, for one type of error (the paper's section 4.2)."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from lm_eval_tcr.storage.measurements import HeadEffect, HeadRoles
from lm_eval_tcr.storage.sites import Outcome, Site

TOP_SHARE = 0.02
MOST_REPAIRING = 10
# A basic head's removal leaves at most this share of the written token's probability.
DESTROYED = 0.1


def top_count(all_heads: int) -> int:
    return max(1, round(TOP_SHARE * all_heads))


def head_roles(
    kind: int, sites: Sequence[Site], intact: Outcome, scan: Mapping[str, Outcome], all_heads: int
) -> HeadRoles:
    """`scan` has each knockout's outcome at `sites`. `all_heads` is the model's number of heads."""
    errors = [i for i, site in enumerate(sites) if site.type == kind and site.wrong]
    correct = [i for i, site in enumerate(sites) if site.type == kind and not site.wrong]

    def mean_drop(before: list[float], after: list[float], among: list[int]) -> float | None:
        return fmean(before[i] - after[i] for i in among) if among else None

    def destroys(outcome: Outcome, among: list[int]) -> bool:
        before = sum(intact.written[i] for i in among)
        return bool(among) and sum(outcome.written[i] for i in among) <= DESTROYED * before

    effects = {
        head: HeadEffect(
            on_wrong=mean_drop(intact.written, outcome.written, errors),
            on_correct=mean_drop(intact.written, outcome.written, correct),
            on_right=mean_drop(intact.right, outcome.right, errors),
            repairs=[n for n, i in enumerate(errors) if outcome.vote[i] in sites[i].right],
            breaks=sum(outcome.vote[i] not in sites[i].right for i in correct),
        )
        for head, outcome in scan.items()
    }
    basic = [
        head for head in scan if destroys(scan[head], errors) and destroys(scan[head], correct)
    ]
    others = {head: effect for head, effect in effects.items() if head not in basic}
    on_wrong = {head: effect.on_wrong or 0 for head, effect in others.items()}
    on_correct = {head: effect.on_correct or 0 for head, effect in others.items()}
    gains = {head: -(effect.on_right or 0) for head, effect in others.items() if effect.repairs}
    return HeadRoles(
        error_sites=len(errors),
        correct_sites=len(correct),
        basic=basic,
        erroneous=strongest(on_wrong, top_count(all_heads)),
        correct=strongest(on_correct, top_count(all_heads)),
        repairing=strongest(gains, MOST_REPAIRING),
        effects=effects,
    )


def strongest(strengths: Mapping[str, float], count: int) -> list[str]:
    """Up to `count` heads whose strength is above zero, the strongest first."""
    heads = [head for head, strength in strengths.items() if strength > 0]
    return sorted(heads, key=lambda head: -strengths[head])[:count]
