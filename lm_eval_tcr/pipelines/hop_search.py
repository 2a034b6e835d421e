"""Hop counts at which a model is neither perfect nor hopeless."""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from lm_eval_tcr.analysis.collecting import gold_passages
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family
from lm_eval_tcr.runtime.caches import common_length

LADDER = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
TRIAL_PROBLEMS = 8
# A hop count with fewer validation problems than this has too little to learn from.
FEWEST_DISTINCT = 50
Trial = dict[str, Any]


def trial(passes: Passes, family: Family, hops: int, seed: int) -> Trial:
    """A few gold solutions: how many have every slot right, and what one costs."""
    prompted = passes.prompted
    problems, work = family.problems(hops, TRIAL_PROBLEMS, "train", seed), prompted.decoder.work
    prompted.tokens_that_begin(" ")  # Its table is built once, and is no cost of a problem.
    began, before = time.perf_counter(), work.token_layers
    passages = gold_passages(passes, problems)
    shared = common_length(passages[0].prompt, passages[-1].prompt)
    return {
        "hops": hops,
        "problems": len(passages),
        "right": sum(passage.first_error is None for passage in passages),
        "errors": fmean(sum(site.wrong for site in passage.sites) for passage in passages),
        "shared_tokens": shared,
        "own_tokens": fmean(len(p.prompt) + len(p.tokens) for p in passages) - shared,
        "tokens_read": (work.token_layers - before) / prompted.backbone.layer_count,
        "seconds": time.perf_counter() - began,
    }


def search(
    prompted: PromptedModel, family: Family, run_trial: Callable[[int], Trial]
) -> list[Trial]:
    """Climbs until at most half the chains are right. If none is mixed, the last one of the climb.

    It starts at the longest demonstration, since on a shorter problem a small model goes on for
    as many steps as it was shown. It descends only from a start at which no chain is right.
    """
    start = max(family.demo_hops[: prompted.style.demonstrations], default=LADDER[0])
    top = min(family.max_hops, LADDER[-1])
    rungs = sorted({hops for hops in (*LADDER, start) if hops < top} | {top})

    def usable(hops: int) -> bool:
        return hops == top or family.has_problems(hops, FEWEST_DISTINCT, "validation")

    tried: list[Trial] = []
    for hops in filter(usable, (hops for hops in rungs if hops >= min(start, top))):
        if tried and not _fits(prompted, family, hops):
            break
        tried.append(run_trial(hops))
        if 2 * tried[-1]["right"] <= tried[-1]["problems"]:
            break
    last = tried[-1]
    for hops in filter(usable, (hops for hops in reversed(rungs) if hops < start)):
        if tried[0]["right"]:
            break
        tried.insert(0, run_trial(hops))
    return [own for own in tried if 0 < own["right"] < own["problems"]][-2:] or [last]


def _fits(prompted: PromptedModel, family: Family, hops: int) -> bool:
    """Tried with more hops, since some problems are longer than others."""
    try:
        prompted.request(family.draw(min(family.max_hops, hops + 1 + hops // 4), 0))
    except TcrError:
        return False
    return True
