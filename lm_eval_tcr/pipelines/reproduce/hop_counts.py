"""Chooses each family's hop count, for a model that the paper doesn't have.

A fit's search reads gold solutions. This one decodes, since the tables score what is decoded. A
trial has few problems, so the share on the test problems can fall outside the range.
"""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from lm_eval_tcr.harness.loaded_evaluator import LoadedEvaluator, TaskRequest
from lm_eval_tcr.pipelines.hop_search import LADDER, first_hops
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.problems import Family, get_family
from lm_eval_tcr.runs.run import CHAIN, OUT_OF_TOKENS
from lm_eval_tcr.storage.reproductions import HopSearch, HopTrial
from lm_eval_tcr.storage.work_folders import WorkFolder

_LOWEST_PERCENT, _HIGHEST_PERCENT = 20, 70
WANTED_RANGE = f"{_LOWEST_PERCENT}% to {_HIGHEST_PERCENT}%"


def search(
    start: int, is_usable: Callable[[int], bool], percent_right: Callable[[int], float]
) -> int | None:
    """The first hop count found with a share of right chains in the range, if there is one.

    It climbs while the task is too easy, goes down while it is too hard, and halves the gap once
    it has seen both.
    """
    too_easy, too_hard = 0, math.inf
    candidates = [start, *(rung for rung in LADDER if rung > start), *range(start - 1, 0, -1)]
    while (hops := next(filter(is_usable, candidates), None)) is not None:
        percent = percent_right(hops)
        if percent > _HIGHEST_PERCENT:
            too_easy = hops
        elif percent < _LOWEST_PERCENT:
            too_hard = hops
        else:
            return hops
        if too_hard == math.inf:
            candidates = [rung for rung in LADDER if rung > too_easy]
        else:
            middle = (too_easy + too_hard) / 2 if too_easy else too_hard
            between = range(too_easy + 1, int(too_hard))
            candidates = sorted(between, key=lambda count: abs(count - middle))
    return None


class _MissingTrialError(Exception):
    pass


@dataclass(frozen=True)
class HopSearcher:
    """Only the trials are stored. The search is replayed from them."""

    settings: ReproduceSettings
    evaluator: LoadedEvaluator
    sizes: TaskSizes
    work: WorkFolder

    def start(self, name: str) -> int:
        family = get_family(name)
        return min(family.max_hops, first_hops(family, self.settings.style.demonstrations))

    def run(self, name: str, may_decode: bool = True) -> HopSearch | None:
        """None if a trial is missing, and it may not decode."""
        family, trials = get_family(name), {}

        def percent_right(hops: int) -> float:
            task = f"{name}_{hops}"
            unit = f"trials/{task}-{family.version}-{self.settings.trial_problems}"
            if not self.work.has(unit):
                if not may_decode:
                    raise _MissingTrialError
                self.work.write(unit, self._trial(family, hops))
            trial = trials[task] = self.work.read(unit, HopTrial)
            return 100 * trial.right / trial.problems

        try:
            hops = search(self.start(name), partial(self.sizes.is_usable, family), percent_right)
        except _MissingTrialError:
            return None
        return HopSearch(hops=hops, trials=trials)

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
