"""Chooses each family's hop count, for a model that the paper doesn't have.

A fit's search reads gold solutions. This one decodes, since the tables score what is decoded. A
trial has few problems, so the share on the test problems can fall outside the range.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from lm_eval_tcr.harness.loaded_evaluator import LoadedEvaluator, TaskRequest
from lm_eval_tcr.pipelines.hop_search import LADDER, first_hops
from lm_eval_tcr.pipelines.horizon.search import likely_h50
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.problems import Family, get_family
from lm_eval_tcr.runs.run import CHAIN, OUT_OF_TOKENS
from lm_eval_tcr.storage.reproductions import HopSearch, HopTrial
from lm_eval_tcr.storage.work_folders import WorkFolder
from lm_eval_tcr.survival import Share, horizon

_LOWEST_PERCENT, _HIGHEST_PERCENT = 20, 70
WANTED_RANGE = f"{_LOWEST_PERCENT}% to {_HIGHEST_PERCENT}%"


def in_range(shares: Sequence[Share]) -> int | None:
    percents = ((share.hops, round(100 * share.right, 6)) for share in shares)
    return next(
        (hops for hops, right in percents if _LOWEST_PERCENT <= right <= _HIGHEST_PERCENT), None
    )


def next_trial(start: int, is_usable: Callable[[int], bool], shares: Sequence[Share]) -> int | None:
    """Near the H50 that the trials suggest. None once one is in the range, or none is left to try.

    It depends on the trials alone, and not on their order, so any release's can be taken up.
    """
    if not shares:
        rungs = (rung for rung in LADDER if rung > start)
        return next(filter(is_usable, [start, *rungs, *range(start - 1, 0, -1)]), None)
    if in_range(shares):
        return None
    too_easy = max((share.hops for share in shares if share.right > 0.5), default=0)
    too_hard = min((share.hops for share in shares if share.right < 0.5), default=None)
    rungs = (rung for rung in LADDER if rung > too_easy)
    candidates = range(too_easy + 1, too_hard) if too_hard else rungs
    guess = likely_h50(shares, horizon(shares, 0.5))
    return next(filter(is_usable, sorted(candidates, key=lambda hops: abs(hops - guess))), None)


@dataclass(frozen=True)
class HopSearcher:
    """Only the trials are stored, and the search goes on from them."""

    settings: ReproduceSettings
    evaluator: LoadedEvaluator
    sizes: TaskSizes
    work: WorkFolder

    def start(self, name: str) -> int:
        family = get_family(name)
        return min(family.max_hops, first_hops(family, self.settings.style.demonstrations))

    def run(self, name: str, may_decode: bool = True) -> HopSearch | None:
        """None if a trial is missing, and it may not decode."""
        family = get_family(name)
        is_usable = cache(partial(self.sizes.is_usable, family))

        def unit(hops: int) -> str:
            return f"trials/{name}_{hops}-{family.version}-{self.settings.trial_problems}"

        while True:
            stored = (n for n in range(1, family.max_hops + 1) if self.work.has(unit(n)))
            trials = {hops: self.work.read(unit(hops), HopTrial) for hops in stored}
            shares = [Share(hops, t.right / t.problems, t.problems) for hops, t in trials.items()]
            if (hops := next_trial(self.start(name), is_usable, shares)) is None:
                by_task = {f"{name}_{hops}": trial for hops, trial in trials.items()}
                return HopSearch(hops=in_range(shares), trials=by_task)
            if not may_decode:
                return None
            self.work.write(unit(hops), self._trial(family, hops))

    def _trial(self, family: Family, hops: int) -> HopTrial:
        # Another draw than the cells', which may be of this split too.
        task, seed = f"{family.name}_{hops}", self.settings.data_seed + 1
        count = len(family.problems(hops, self.settings.trial_problems, "validation", seed))
        metadata = {"split": "validation", "data_seed": seed, "num_problems": count}
        metadata["reader"] = "template"
        request = TaskRequest(task, {"mode": "base"}, 0, metadata, self.work.path / "trials" / task)
        scores, _ = self.evaluator.decode(request, range(count))
        right = round(count * scores[f"{CHAIN},none"])
        cut_off = round(count * scores.get(f"{OUT_OF_TOKENS},none", 0))
        ending = f", and {cut_off} out of tokens" if cut_off else ""
        print(f"{task}: {right} of {count} validation chains right{ending}.", file=sys.stderr)
        return HopTrial(problems=count, right=right, out_of_tokens=cut_off)


def out_of_tokens_notice(searches: Iterable[HopSearch]) -> str | None:
    counts = [
        f"{task} {trial.out_of_tokens} of {trial.problems}"
        for outcome in searches
        for task, trial in outcome.trials.items()
        if trial.out_of_tokens
    ]
    if not counts:
        return None
    return (
        f"In the hop search, responses that ran out of tokens counted as wrong ({', '.join(counts)}"
        "). For a model that thinks, start another folder with --gen-kwargs max_new_tokens=8192, "
        "or with --model-args enable_thinking=false."
    )


class NoTasksError(Exception):
    """A finding, not a fault: at every hop count the model is either too good or too bad."""

    def __init__(self, searches: list[HopSearch]) -> None:
        scores = ", ".join(score for outcome in searches for score in outcome.scores())
        advice = "Name tasks with --tasks, or try --guided or --chat in another folder."
        super().__init__(
            f"No hop count has {WANTED_RANGE} of its validation chains right "
            f"({scores or 'none fits the context'}). {out_of_tokens_notice(searches) or advice}"
        )
