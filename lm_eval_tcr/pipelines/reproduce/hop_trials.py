"""Decodes validation problems with the plain model, to find each family's hop count."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lm_eval_tcr.pipelines.reproduce import hop_choice
from lm_eval_tcr.pipelines.reproduce.evaluation import Evaluator, Order
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runs.run import CHAIN

Trial = dict[str, int]
_OUT_OF_TOKENS = "out_of_tokens"


class _NotTriedError(Exception):
    pass


@dataclass(frozen=True)
class HopTrials:
    settings: ReproduceSettings
    evaluator: Evaluator
    sizes: TaskSizes
    work: StageRunner

    def found(self, family: str) -> dict[str, Any] | None:
        """What `search` came to, or None if it is unfinished."""

        def refuse(task: str) -> Trial:
            raise _NotTriedError

        try:
            return self._search(family, refuse)
        except _NotTriedError:
            return None

    def search(self, family: str) -> dict[str, Any]:
        """`hops` is None if no count is in the range. `trials` are by task."""
        return self._search(family, self._trial)

    def _search(self, name: str, run_trial: Callable[[str], Trial]) -> dict[str, Any]:
        family, trials = get_family(name), {}

        def percent_right(hops: int) -> float:
            task = f"{name}_{hops}"
            stored = f"trials/{task}-{family.version}-{self.settings.trial_problems}"
            if not self.work.has(stored):
                self.work.write(stored, run_trial(task))
            trial = trials[task] = self.work.read(stored)
            return 100 * trial["right"] / trial["problems"]

        start = hop_choice.first_hops(family, self.settings.demonstrations)
        hops = hop_choice.search(start, lambda n: self.sizes.is_usable(family, n), percent_right)
        return {"hops": hops, "trials": trials}

    def _trial(self, task: str) -> Trial:
        settings, (name, _, hops) = self.settings, task.rpartition("_")
        # Another draw than the cells', which may be of this split too.
        seed = settings.data_seed + 1
        count = len(
            get_family(name).problems(int(hops), settings.trial_problems, "validation", seed)
        )
        metadata = {"split": "validation", "data_seed": seed, "num_problems": count}
        order = Order(task, {"mode": "base"}, 0, metadata, self.work.path / "trials" / task)
        scores, _ = self.evaluator.run(order, range(count))
        right = round(count * scores[f"{CHAIN},none"])
        cut_off = round(count * scores.get(f"{_OUT_OF_TOKENS},none", 0))
        line = f"{task}: {right} of {count} validation chains right"
        print(line + f", and {cut_off} out of tokens" * bool(cut_off) + ".", file=sys.stderr)
        return {"problems": count, "right": right} | ({_OUT_OF_TOKENS: cut_off} if cut_off else {})


def out_of_tokens_notice(searches: dict[str, dict[str, Any] | None]) -> str | None:
    counts = [
        f"{task} {trial[_OUT_OF_TOKENS]} of {trial['problems']}"
        for found in filter(None, searches.values())
        for task, trial in found["trials"].items()
        if _OUT_OF_TOKENS in trial
    ]
    if not counts:
        return None
    return (
        f"In the hop search, responses that ran out of tokens counted as wrong ({', '.join(counts)}"
        "). For a model that thinks, start another folder with --gen-kwargs max_new_tokens=8192, "
        "or with --model-args enable_thinking=false."
    )
