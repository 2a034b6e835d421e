"""What a scan says of each head, for one type of error (the paper's section 4.2)."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lm_eval_tcr.analysis.scans import Outcome
from lm_eval_tcr.analysis.sites import Site

TOP_SHARE = 0.02
MOST_REPAIRING = 10
# A basic head's removal leaves at most this share of the written token's probability.
DESTROYED = 0.1


def top_count(all_heads: int) -> int:
    return max(1, round(TOP_SHARE * all_heads))


def head_roles(
    kind: int, sites: Sequence[Site], intact: Outcome, scan: Mapping[str, Outcome], all_heads: int
) -> dict[str, Any]:
    """An effect is Eq. 3's mean: the probability before the knockout less that after it."""
    errors = [i for i, site in enumerate(sites) if site.type == kind and site.wrong]
    correct = [i for i, site in enumerate(sites) if site.type == kind and not site.wrong]

    def effect(before: list[float], after: list[float], among: list[int]) -> float | None:
        return fmean(before[i] - after[i] for i in among) if among else None

    def destroys(outcome: Outcome, among: list[int]) -> bool:
        before, after = (sum(o.written[i] for i in among) for o in (intact, outcome))
        return bool(among) and after <= DESTROYED * before

    effects: dict[str, dict[str, Any]] = {
        head: {
            "on_wrong": effect(intact.written, outcome.written, errors),
            "on_correct": effect(intact.written, outcome.written, correct),
            "on_right": effect(intact.right, outcome.right, errors),
            "repairs": [n for n, i in enumerate(errors) if outcome.vote[i] in sites[i].right],
            "breaks": sum(outcome.vote[i] not in sites[i].right for i in correct),
        }
        for head, outcome in scan.items()
    }
    basic = [head for head, o in scan.items() if destroys(o, errors) and destroys(o, correct)]

    def strongest(name: str, sign: int) -> list[str]:
        heads = [h for h in effects if h not in basic and sign * (effects[h][name] or 0) > 0]
        return sorted(heads, key=lambda head: -sign * effects[head][name])

    top = top_count(all_heads)
    repairing = [head for head in strongest("on_right", -1) if effects[head]["repairs"]]
    return {
        "error_sites": len(errors),
        "correct_sites": len(correct),
        "basic": basic,
        "erroneous": strongest("on_wrong", 1)[:top],
        "correct": strongest("on_correct", 1)[:top],
        "repairing": repairing[:MOST_REPAIRING],
        "effects": effects,
    }
