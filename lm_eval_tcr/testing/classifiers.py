"""Holds any error classifier against planted errors and clean solutions."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from lm_eval_tcr.alignment import Alignment
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import ErrorType, Family, Problem, get_family
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.overview import marked

Classifier = Callable[[Problem, str], object]

CLEAN = "no error"
_DRAWS_PER_CASE = 20  # A type that needs more is taken to be out of reach.
_SHRINK_CALLS = 24  # for each type, since a call may cost money
_SHRINK_CALLS_PER_LENGTH = 4
_SHRINK_SEEDS = 30


@dataclass(frozen=True)
class Trial:
    """One call of a classifier. `planted` is None for a clean solution."""

    problem: Problem
    planted: Corruption | None
    verdict: str  # a type's name, "no error", or whatever else came back
    misplaced: bool = False  # The type is right, but the hop or the span is not.

    @property
    def response(self) -> str:
        return self.planted.response if self.planted else self.problem.solution

    @property
    def expected(self) -> str:
        return self.planted.type.name if self.planted else CLEAN

    @property
    def passed(self) -> bool:
        return self.verdict == self.expected and not self.misplaced

    def __str__(self) -> str:
        place = " in the wrong place" if self.misplaced else ""
        fault = (
            f"\n\nPlanted at hop {self.planted.hop}: {marked(self.planted)}" if self.planted else ""
        )
        return (
            f"Expected {self.expected}, but got {self.verdict}{place}, on {self.problem.id}:"
            f"\n\n{self.problem.question}\n\n{self.response}{fault}"
        )


@dataclass(frozen=True)
class ClassifierReport:
    """`misses` has the smallest miss of each expected verdict. Printing gives the whole report."""

    family: Family
    trials: tuple[Trial, ...]  # without those made in shrinking, which would bias the table
    misses: tuple[Trial, ...]

    @property
    def confusion(self) -> Counter[tuple[str, str]]:
        """The count of each pair of an expected verdict and a given one."""
        return Counter((trial.expected, trial.verdict) for trial in self.trials)

    def table(self) -> str:
        from lm_eval_tcr.stats import Estimate, wilson  # scipy is slow to import

        numbers, confusion = _numbers(self.family), self.confusion
        rows = [["expected \\ given", *map(str, numbers.values()), "other", "misplaced", "right"]]
        shares = ["% (95% interval)"]
        for name, number in numbers.items():
            own = [trial for trial in self.trials if trial.expected == name]
            counts = [confusion[name, given] for given in numbers]
            counts += [len(own) - sum(counts), sum(trial.misplaced for trial in own)]
            right = sum(trial.passed for trial in own)
            rows.append(
                [f"{number} {name}", *(str(n or ".") for n in counts), f"{right}/{len(own)}"]
            )
            share = right / max(len(own), 1)
            shares.append(str(Estimate(share, wilson(share, len(own)))) if own else "not tested")
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([label.ljust(first), *map(str.rjust, cells, widths), share])
            for (label, *cells), share in zip(rows, shares, strict=True)
        )

    def __str__(self) -> str:
        return "\n\n".join([self.table(), *map(str, self.misses)])


def _numbers(family: Family) -> dict[str, int]:
    return {CLEAN: 0} | {kind.name: kind.number for kind in family.error_types}


def _verdict(family: Family, given: object) -> str:
    given = CLEAN if given is None else getattr(given, "name", given)
    for name, number in _numbers(family).items():
        if str(given).strip() in (name, str(number)):
            return name
    return f"{given!r:.80}"


def _is_misplaced(given: object, planted: Corruption) -> bool:
    hop, start, end = (getattr(given, name, None) for name in ("hop", "start", "end"))
    lies_apart = (start is not None and start >= planted.end) or (
        end is not None and end <= planted.start
    )
    return hop not in (None, planted.hop) or lies_apart


def _try(classify: Classifier, problem: Problem, planted: Corruption | None) -> Trial:
    try:
        given = classify(problem, planted.response if planted else problem.solution)
        if isinstance(given, Alignment):
            given = given.error or (None if given.status == "correct" else given.status)
        trial = Trial(problem, planted, _verdict(problem.family, given))
        if planted and trial.passed:
            return replace(trial, misplaced=_is_misplaced(given, planted))
        return trial
    except Exception as error:  # One failed call must not lose those that were paid for.
        return Trial(problem, planted, f"{error!r:.200}")


def _cases(
    problems: list[Problem], kind: ErrorType | None, slot: str | None = None
) -> Iterator[tuple[Problem, Corruption | None]]:
    """At most one from each distinct problem, so that each is a draw of its own."""
    for problem in {problem.question: problem for problem in problems}.values():
        if kind is None:
            yield problem, None
        elif own := [c for c in corruptions(problem) if c.type == kind and slot in (None, c.slot)]:
            yield problem, random.Random(problem.id).choice(own)


def _shrunk(classify: Classifier, miss: Trial) -> Trial:
    """Tries the same kind of fault in the shortest problems of fewer hops."""
    family, planted = miss.problem.family, miss.planted

    def smaller() -> Iterator[tuple[Problem, Corruption | None]]:
        for hops in range(1, miss.problem.hops):
            problems = [family.draw(hops, seed) for seed in range(_SHRINK_SEEDS)]
            problems.sort(key=lambda problem: len(problem.solution))
            kind, slot = (planted.type, planted.slot) if planted else (None, None)
            yield from islice(_cases(problems, kind, slot), _SHRINK_CALLS_PER_LENGTH)

    trials = (_try(classify, *case) for case in islice(smaller(), _SHRINK_CALLS))
    return next((trial for trial in trials if not trial.passed), miss)


def check_classifier(
    classify: Classifier, family: Family | str, examples: int = 20, max_hops: int = 8, seed: int = 0
) -> ClassifierReport:
    """Call `classify(problem, response)` on `examples` clean solutions, and as many of each type.

    It returns None for no error, or else the type: its name, its number, or an object with a
    `name`. The object's `hop`, `start` and `end` are checked too, if it has them.
    """
    family = get_family(family) if isinstance(family, str) else family
    if min(examples, max_hops) < 1:
        raise TcrError(f"examples and max_hops must be 1 or more, not {examples} and {max_hops}")
    rng, most = random.Random(seed), min(max_hops, family.max_hops)
    draws = range(examples * _DRAWS_PER_CASE)
    problems = [family.draw(rng.randint(1, most), rng.getrandbits(32)) for _ in draws]
    trials, misses = [], []
    for kind in (None, *family.error_types):
        own = [_try(classify, *case) for case in islice(_cases(problems, kind), examples)]
        trials += own
        if missed := [trial for trial in own if not trial.passed]:
            smallest = min(missed, key=lambda trial: (trial.problem.hops, len(trial.response)))
            misses.append(_shrunk(classify, smallest))
    return ClassifierReport(family, tuple(trials), tuple(misses))
