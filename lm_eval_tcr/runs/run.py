"""A run once it is read: a `Run` has a `TaskRun` for each task, which has `Sample`s."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lm_eval_tcr.alignment import FirstError
from lm_eval_tcr.alignment.claims.reader import FALSE_EQUATION
from lm_eval_tcr.alignment.scores import STATUS_METRICS
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, parse_task
from lm_eval_tcr.runs.judging import Verdict
from lm_eval_tcr.runs.logs.finding import Evaluation
from lm_eval_tcr.storage.records import BadRow, Place
from lm_eval_tcr.storage.traces import TraceLine

# The names of metrics.
ANSWER, CHAIN, OUT_OF_TOKENS = "exact_match", "chain_correct", "out_of_tokens"
UNJUDGED = ("off_template", "incomplete")
ERROR_PREFIX = "err_"
_FAULTS = (*UNJUDGED, OUT_OF_TOKENS, FALSE_EQUATION)
_NO_MATCH = "[invalid]"  # what lm-eval's regex filters give
Notify = Callable[[str], None]


@dataclass
class Sample:
    """One response with its scores. Those with the same `problem` count as one draw."""

    place: Place
    problem: str
    doc_hash: str
    label: str
    repeat: int
    prompt: str
    prompt_hash: str
    question: str
    target: str
    text: str | None  # None where the model only scored given texts
    answer: str | None
    scores: dict[str, float]
    error: FirstError | None = None
    retracted: FirstError | None = None
    # The last hop at which it was seen to be right or wrong. The conclusion is one past the last.
    last_hop: int | None = None
    trace: TraceLine | None = field(default=None, repr=False)
    verdict: Verdict | BadRow | None = field(default=None, repr=False)  # if it was judged again

    @property
    def status(self) -> str | None:
        if not set(STATUS_METRICS.values()) <= self.scores.keys():
            return None
        return next((s for s, name in STATUS_METRICS.items() if self.scores[name] >= 0.5), "error")

    @property
    def reader(self) -> str | None:
        """Which one gave its status, if it was judged again."""
        return self.verdict.reader if isinstance(self.verdict, Verdict) else None

    @property
    def error_metric(self) -> str | None:
        names = (name for name, value in self.scores.items() if value >= 0.5)
        return next((name for name in names if name.startswith(ERROR_PREFIX)), None)

    @property
    def out_of_tokens(self) -> bool | None:
        """Whether it reached its token limit without stating an answer; None if nothing tells."""
        value = self.scores.get(OUT_OF_TOKENS, math.nan)
        return None if math.isnan(value) else value >= 0.5

    @property
    def unanswered(self) -> bool:
        return self.answer == _NO_MATCH


@dataclass
class TaskRun:
    """A run's responses to one task, from all of its seeds."""

    filter: str
    filters: list[str]
    settings: dict[str, Any]
    higher_is_better: dict[str, Any]
    samples: list[Sample] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)  # whose samples count, newest first
    reader: str | None = None  # that was asked to judge them again; None for scores as logged

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for sample in self.samples for name in sample.scores))

    @property
    def guided(self) -> bool:
        return self.settings.get("guided") is True

    def main_metric(self, preferred: str | None = None) -> str:
        """`preferred` if the task has it, or else the answer's, or else the first."""
        metrics = self.metrics
        choices = (preferred, ANSWER, *(name for name in metrics if name != OUT_OF_TOKENS))
        return next((name for name in choices if name and name in metrics), ANSWER)

    def sign(self, metric: str) -> int:
        """1 if more is better, or else -1. Without a results file, only our metrics are known."""
        is_fault = metric in _FAULTS or metric.startswith(ERROR_PREFIX)
        return -1 if self.higher_is_better.get(metric, not is_fault) is False else 1

    def by_problem(self) -> dict[str, list[Sample]]:
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.problem].append(sample)
        return dict(groups)


@dataclass
class Run:
    """What one model wrote with one set of settings."""

    name: str
    tasks: dict[str, TaskRun] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # for each log that can't be judged, why

    def notify(self, text: str) -> None:
        if (line := f"{self.name}: {text}") not in self.notices:
            self.notices.append(line)


def hop_task(task: str) -> tuple[Family, int] | None:
    """The family and the hop count, or None for any other task."""
    with suppress(TcrError):
        return parse_task(task)
    return None


def task_order(task: str) -> tuple[str, int]:
    parsed = hop_task(task)
    return (parsed[0].name, parsed[1]) if parsed else (task, 0)


def tasks_of(runs: Iterable[Run]) -> list[str]:
    return sorted({task for run in runs for task in run.tasks}, key=task_order)


@dataclass(frozen=True)
class FamilyRuns:
    """Several runs, seen through the tasks of one family."""

    name: str
    tasks: dict[int, str]  # by hops, in rising order
    runs: list[Run]

    def by_hops(self, run: Run) -> dict[int, TaskRun]:
        return {hops: run.tasks[task] for hops, task in self.tasks.items() if task in run.tasks}


def by_family(runs: list[Run]) -> list[FamilyRuns]:
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for task in tasks_of(runs):
        if parsed := hop_task(task):
            family, hops = parsed
            families[family.name][hops] = task
    return [FamilyRuns(name, tasks, runs) for name, tasks in families.items()]
