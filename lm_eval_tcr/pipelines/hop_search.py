"""Finds hop counts at which a model is neither perfect nor hopeless, by teacher forcing."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from lm_eval_tcr.analysis.collecting import gold_trajectories
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.scans import sites_of
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.costs import Timing
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Family
from lm_eval_tcr.runtime.caches import common_length
from lm_eval_tcr.storage.measurements import Trial

LADDER = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
TRIAL_PROBLEMS = 8
# A hop count with fewer validation problems than this has too little to learn from.
FEWEST_DISTINCT = 50


class GoldTrials:
    """Runs and stores trials, which also time the model."""

    def __init__(self, forcing: TeacherForcing, work: StageRunner, seed: int) -> None:
        self._forcing, self._work, self._seed = forcing, work, seed
        self._tried: list[Trial] = []

    def run(self, family: Family, hops: int) -> Trial:
        name = f"trials/{family.name}_{hops}"
        trial = self._work.compute_once(name, partial(self._measure, family, hops), Trial)
        self._tried.append(trial)
        return trial

    def search(self, family: Family) -> list[Trial]:
        return search(self._forcing.prompted, family, partial(self.run, family))

    def timing(self) -> Timing:
        tokens = sum(trial.tokens_read for trial in self._tried)
        return Timing(tokens, sum(trial.seconds for trial in self._tried))

    def _measure(self, family: Family, hops: int) -> Trial:
        prompted, work_done = self._forcing.prompted, self._forcing.prompted.decoder.work
        problems = family.problems(hops, TRIAL_PROBLEMS, "train", self._seed)
        prompted.tokens_that_begin(" ")  # Its table is built once, and is no cost of a problem.
        began, before = time.perf_counter(), work_done.token_layers
        trajectories = gold_trajectories(self._forcing, problems)
        shared = common_length(trajectories[0].prompt, trajectories[-1].prompt)
        lengths = (len(trajectory.prompt) + len(trajectory.tokens) for trajectory in trajectories)
        return Trial(
            hops=hops,
            problems=len(trajectories),
            right=sum(trajectory.first_error is None for trajectory in trajectories),
            errors=sum(site.wrong for site in sites_of(trajectories)) / len(trajectories),
            shared_tokens=shared,
            distinct_tokens=fmean(lengths) - shared,
            tokens_read=(work_done.token_layers - before) / prompted.backbone.layer_count,
            seconds=time.perf_counter() - began,
        )


def first_hops(family: Family, demonstrations: int) -> int:
    """A search starts at the longest demonstration.

    On a shorter problem, a small model goes on for as many steps as it was shown.
    """
    return max(family.demo_hops[:demonstrations], default=LADDER[0])


def search(
    prompted: PromptedModel, family: Family, run_trial: Callable[[int], Trial]
) -> list[Trial]:
    """The two longest trials with both right and wrong chains, or else the last one of the climb.

    It climbs until at most half the chains are right, and descends only from a start at which no
    chain is right.
    """
    start = first_hops(family, prompted.style.demonstrations)
    top = min(family.max_hops, LADDER[-1])
    rungs = sorted({hops for hops in (*LADDER, start) if hops < top} | {top})

    def usable(hops: int) -> bool:
        return hops == top or family.has_problems(hops, FEWEST_DISTINCT, "validation")

    tried: list[Trial] = []
    for hops in filter(usable, (hops for hops in rungs if hops >= min(start, top))):
        if tried and not _fits_the_context(prompted, family, hops):
            break
        tried.append(run_trial(hops))
        if 2 * tried[-1].right <= tried[-1].problems:
            break
    last = tried[-1]
    for hops in filter(usable, (hops for hops in reversed(rungs) if hops < start)):
        if tried[0].right:
            break
        tried.insert(0, run_trial(hops))
    return [trial for trial in tried if 0 < trial.right < trial.problems][-2:] or [last]


def _fits_the_context(prompted: PromptedModel, family: Family, hops: int) -> bool:
    """Tried with more hops, since some problems are longer than others."""
    try:
        prompted.request(family.draw(min(family.max_hops, hops + 1 + hops // 4), 0))
    except TcrError:
        return False
    return True
