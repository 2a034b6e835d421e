"""An inspection's figures, from its stored records. Intervals take each problem as one draw."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lm_eval_tcr.training.measures import TAUS, Ratio

TOP_WRITERS = 10
Record = dict[str, Any]


def _ratio(pairs: Iterable[tuple[float, int]], share: bool = False) -> dict[str, Any] | None:
    ratio, count = Ratio(), 0
    for total, own in pairs:
        if own:
            ratio.add(total, own)
            count += own
    if not count:
        return None
    result = ratio.result()
    if share and result["ci"]:
        result["ci"] = np.clip(result["ci"], 0, 1).tolist()
    return result | {"n": count, "problems": ratio.problems}


def _mean(
    records: list[Record], kind: int, name: str, among: Callable[[Record], bool]
) -> dict[str, Any] | None:
    groups = ([s[name] for s in r["sites"] if s["type"] == kind and among(s)] for r in records)
    return _ratio(((sum(group), len(group)) for group in groups), share="entropy" not in name)


def entropies(records: list[Record], kind: int) -> dict[str, Any]:
    """Table 5. A repaired token's entropy is that of the knocked-out model."""
    return {
        "correct": _mean(records, kind, "entropy", lambda s: not s["wrong"]),
        "wrong": _mean(records, kind, "entropy", lambda s: s["wrong"]),
        "repaired": _mean(records, kind, "entropy_after", lambda s: s["wrong"] and s["right_vote"]),
    }


def detector(records: list[Record]) -> list[dict[str, Any]]:
    """Over every token of the solutions, and for errors of every type."""
    rows = []
    for tau in TAUS:
        errors = [[s["entropy"] > tau for s in r["sites"] if s["wrong"]] for r in records]
        fired = [sum(entropy > tau for entropy in r["entropy"]) for r in records]
        lengths = [len(r["entropy"]) for r in records]
        shares = {
            "precision": zip(map(sum, errors), fired, strict=True),
            "recall": ((sum(own), len(own)) for own in errors),
            "fires": zip(fired, lengths, strict=True),
        }
        rows.append({"tau": tau} | {name: _ratio(own, share=True) for name, own in shares.items()})
    return rows


def fresh_sites(records: list[Record], kind: int) -> dict[str, Any]:
    """Figure 7: the right token's probability before and after the knockout."""

    def of(wrong: bool) -> dict[str, Any]:
        among = lambda site: site["wrong"] == wrong  # noqa: E731
        sites = [s for r in records for s in r["sites"] if s["type"] == kind and among(s)]
        return {
            "before": [site["right_before"] for site in sites],
            "after": [site["right_after"] for site in sites],
            "mean_before": _mean(records, kind, "right_before", among),
            "mean_after": _mean(records, kind, "right_after", among),
            "right_after": _mean(records, kind, "right_vote", among),
        }

    return {"errors": of(True), "correct": of(False)}


def answer_writing(sites: list[Record]) -> dict[str, Any]:
    """Each measure's mean over S_err and over S_corr, and Eq. 4's top heads."""
    summary: dict[str, Any] = {}
    for name, wrong in (("errors", True), ("correct", False)):
        own = [site["measures"] for site in sites if site["wrong"] == wrong]
        means = {key: np.mean([m[key] for m in own], 0) for key in (own[0] if own else ())}
        summary[name] = None
        if own:
            best = np.argsort(-means["eq4"], axis=None, kind="stable")[:TOP_WRITERS]
            top = ["{}:{}".format(*divmod(int(index), means["eq4"].shape[1])) for index in best]
            maps = {key: mean.tolist() for key, mean in means.items()}
            summary[name] = {"sites": len(own), "top": top, "maps": maps}
    return summary


def by_layer(sites: list[Record]) -> dict[str, Any]:
    """Figure 4c: one list for each error site, from the embedding to the last layer."""
    own = [site["by_layer"] for site in sites if site["wrong"]]
    return {name: [site[name] for site in own] for name in own[0]}
