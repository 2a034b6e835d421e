"""A family of problems: drawing them, solving them and reading them back."""

import copy
import hashlib
import itertools
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import budget
from lm_eval_tcr.problems.difficulty import Setting, check_difficulty, suffix_of
from lm_eval_tcr.problems.faults import PackError, blame
from lm_eval_tcr.problems.grammar import ANSWER, Grammar
from lm_eval_tcr.problems.questions import Facts, QuestionReader
from lm_eval_tcr.problems.rewordings import RewordingReader, Rewordings
from lm_eval_tcr.problems.slots import INTEGER, Kind
from lm_eval_tcr.problems.taxonomy import ErrorType, Taxonomy
from lm_eval_tcr.problems.trace import Step, TracedStep, build_trace

logger = logging.getLogger(__name__)

SPLITS = ("test", "train", "validation", "demo")
MAX_PROBLEMS = 1_000_000
MAX_DEMONSTRATIONS = 100
ANSWER_KINDS = {
    "integer": "integer",
    "word": "letters",
    "choice": "choice",
    "name": "text",
    "words": "text",
}
_SPLIT_OF_HASH = ["test"] * 4 + ["train"] * 4 + ["validation", "demo"]
# This many draws in a row with nothing new means that the distinct problems have run out.
_PATIENCE = 5000
_DEMO_CANDIDATES = 24


def _hash(*parts: object) -> int:
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.sha256(text.encode("utf-8", "replace")).digest()[:8], "big")


def split_of(question: str) -> str:
    return _SPLIT_OF_HASH[_hash(question) % len(_SPLIT_OF_HASH)]


def _check_count(name: str, count: int, limit: int) -> None:
    if type(count) is not int or not 0 <= count <= limit:
        raise TcrError(f"the number of {name} must be from 0 to {limit:,}, not {count!r}")


class Files(NamedTuple):
    code: Path
    template: Path
    taxonomy: Path


@dataclass(frozen=True)
class Problem:
    id: str
    family: "Family" = field(repr=False)
    hops: int
    question: str
    solution: str = field(repr=False)
    answer: str
    trace: tuple[TracedStep, ...] = field(repr=False, compare=False)
    facts: Facts = field(repr=False, compare=False)
    # Of a yes-or-no question: the `answer` at which the reply is yes. `answer` stays the solver's.
    yes_means: str | None = field(default=None, repr=False)

    @property
    def task(self) -> str:
        return f"{self.family.name}_{self.hops}"

    def row(self) -> dict[str, Any]:
        names = ("id", "task", "hops", "question", "solution", "answer")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    name: str
    version: str
    files: Files
    hop_counts: tuple[int, ...]
    paper_hops: int | None
    max_hops: int
    demo_hops: tuple[int, ...]
    balanced: bool
    kinds: Mapping[str, Kind]
    grammar: Grammar
    taxonomy: Taxonomy
    sampler: Callable[..., Facts]
    solver: Callable[..., Iterable[Step]]
    oracle: Callable[..., object] | None
    question_macro: Callable[..., str]
    question_rewordings: Rewordings | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)
    difficulty: Mapping[str, int] = field(default_factory=dict)  # the value of each setting
    difficulty_of: Callable[..., Mapping[str, int]] | None = None
    guesser: Callable[..., float] | None = None
    _base: "Family | None" = None

    def __repr__(self) -> str:
        return f"<Family {self.name} {self.version}>"

    @property
    def base(self) -> "Family":
        """The family at its default difficulty."""
        return self._base or self

    def with_difficulty(self, **values: int) -> "Family":
        """The family at other settings. Its name shows those that are not at their defaults."""
        base = self.base
        check_difficulty(base.name, self.settings, values)
        values = {**self.difficulty, **values}
        name = base.name + suffix_of(self.settings, values)
        if name not in base._variants:
            base._variants[name] = replace(base, name=name, difficulty=values, _base=base)
        return base._variants[name]

    @cached_property
    def _variants(self) -> dict[str, "Family"]:
        return {self.name: self}

    @property
    def error_types(self) -> tuple[ErrorType, ...]:
        return self.taxonomy.types

    @property
    def answer_kind(self) -> str:
        return ANSWER_KINDS[self.kinds.get(ANSWER, INTEGER).name]

    @property
    def answer_choices(self) -> tuple[str, ...]:
        return tuple(option.lower() for option in self.kinds.get(ANSWER, INTEGER).choices)

    @property
    def guess_rate(self) -> float:
        """How often a guess at the answer is right, or 0 if that is not known."""
        if self.guesser is None:
            return 1 / len(self.answer_choices) if self.answer_choices else 0.0
        with blame(self.files.code):
            rate = self.guesser(**self.difficulty)
            if not isinstance(rate, int | float) or not 0 <= rate < 1:
                raise TcrError(f"guess_rate() must be from 0 to less than 1, not {rate!r:.60}")
        return rate

    def check_hops(self, hops: int) -> None:
        if type(hops) is not int or not 1 <= hops <= self.max_hops:
            raise TcrError(
                f"{self.name} takes 1 to {self.max_hops:,} hops, not {hops!r}; "
                f"try {self.name}_{self.hop_counts[0]}"
            )

    def problems(
        self, hops: int, count: int = 100, split: str = "test", seed: int = 0
    ) -> list[Problem]:
        """The first `count` problems of a split; fewer, with a warning, if no more exist."""
        return list(self.stream(hops, count, split, seed))

    def stream(self, hops: int, count: int, split: str, seed: int) -> Iterator[Problem]:
        """As `problems`, one at a time."""
        self.check_hops(hops)
        _check_count("problems", count, MAX_PROBLEMS)
        if split not in SPLITS:
            raise TcrError(f"there is no split {split!r}; choose from {', '.join(SPLITS)}")
        if type(seed) is not int:
            raise TcrError(f"the seed must be a whole number, not {seed!r}")
        found = 0
        for problem in itertools.islice(self._distinct(hops, split, seed), count):
            found += 1
            yield problem
        if found < count:
            shortage = f"{self.name}_{hops} has only {found} distinct problems in its {split} split"
            if not found:
                raise TcrError(f"{shortage}; use more hops")
            logger.warning("%s, not the %d asked for; use more hops for more", shortage, count)

    def has_problems(self, hops: int, count: int, split: str) -> bool:
        """Whether the split holds at least `count` distinct problems."""
        return len(list(itertools.islice(self._distinct(hops, split, 0), count))) == count

    def draw(self, hops: int, seed: int) -> Problem:
        """One problem from any split, for tests."""
        self.check_hops(hops)
        facts = self._sample(hops, "any", seed)
        return self._solve(facts, self._write(facts), f"{self.name}_{hops}/any/{seed}", hops)

    def demonstrations(self, count: int = 2) -> list[Problem]:
        """Short worked problems, chosen to show every kind of step as early as possible."""
        _check_count("demonstrations", count, MAX_DEMONSTRATIONS)
        streams = {hops: self._distinct(hops, "demo", 0) for hops in self.demo_hops}
        pools: dict[int, list[Problem]] = {hops: [] for hops in streams}
        chosen: list[Problem] = []
        shown: set[object] = set()
        for hops in itertools.islice(itertools.cycle(self.demo_hops), count):
            pool = pools[hops]
            pool += itertools.islice(streams[hops], _DEMO_CANDIDATES - len(pool))
            if not pool:
                raise TcrError(
                    f"{self.name} has only {len(chosen)} distinct demonstrations; ask for fewer, "
                    f"or raise DEMO_HOPS in {self.files.code}"
                )
            best = max(pool, key=lambda p: (len(_features(p) - shown), _variety(p)))
            pool.remove(best)
            chosen.append(best)
            shown |= _features(best)
        return chosen

    def read(self, question: str, *, exact: bool = False) -> Problem | None:
        """The problem that a question states, or None if it isn't one of this family's.

        Any names, words and whole numbers may stand in it, unless the family refuses them. Letter
        case, spacing, quote and dash style, `$` signs and the prompt's labels are passed over.
        Unless `exact`, it may also have a plain instruction around it, or be in one of the
        family's other wordings. The problem has the difficulty that the question shows.
        """
        facts, yes_means = self.facts_of(question), None
        if facts is None:
            if exact or not (reworded := self.base._rewording_reader.read(question)):
                return None
            facts, yes_means = reworded
        try:
            family = self._at_difficulty_of(facts)
            problem = family._solve(facts, question, f"{family.name}/read/{_hash(question):016x}")
        except PackError:  # the solver may refuse facts that the sampler would never draw
            return None
        return replace(problem, yes_means=yes_means) if 1 <= problem.hops <= self.max_hops else None

    def _at_difficulty_of(self, facts: Facts) -> "Family":
        with blame(self.files.code):
            if not (self.settings and self.difficulty_of):
                return self
            return self.base.with_difficulty(**self.difficulty_of(**copy.deepcopy(facts)))

    def facts_of(self, question: str) -> Facts | None:
        """What a question in the template's words states, without solving it."""
        reader = self.base._question_reader  # a fault in building it must show
        try:
            facts = reader.read(question)
        except PackError:
            return None
        rewordings = self.question_rewordings
        return None if facts and rewordings and rewordings.refuses(facts) else facts

    def token_budget(self, hops: int) -> int:
        """Room for a right response under any common tokeniser, with a margin."""
        if hops not in self._budgets:
            seeds = range(16 if hops <= 100 else 3)
            self._budgets[hops] = budget.token_budget(self.draw(hops, s).trace for s in seeds)
        return self._budgets[hops]

    @cached_property
    def _budgets(self) -> dict[int, int]:
        return {}

    @cached_property
    def _question_reader(self) -> QuestionReader:
        with blame(self.files.code):
            return QuestionReader(self._write, self.kinds, self._examples())

    @cached_property
    def _rewording_reader(self) -> RewordingReader:
        rewordings = self.question_rewordings or Rewordings(self.files.template, {})
        return RewordingReader(self._question_reader, rewordings, self.kinds, self._examples())

    def _examples(self) -> list[Facts]:
        sizes = [hops for hops in (1, 2, 3, 5, 12) if hops <= self.max_hops]
        examples = [self._sample(hops, "any", seed) for hops in sizes for seed in range(24)]
        return examples + [
            family._sample(hops, "any", 0) for family in self.extremes() for hops in sizes
        ]

    def extremes(self) -> list["Family"]:
        """The family with each setting at its lowest, and at its highest."""
        ends = ({k: v} for k, s in self.settings.items() for v in (s.lowest, s.highest))
        return [family for end in ends if (family := self.with_difficulty(**end)) is not self]

    def _distinct(self, hops: int, split: str, seed: int) -> Iterator[Problem]:
        seen: set[int] = set()
        owed: list[str] = []  # the answers that a balanced family must still give in this round
        last_new = 0
        for draw in itertools.count():
            if draw - last_new > _PATIENCE:
                return
            facts = self._sample(hops, split, seed, draw)
            question = self._write(facts)
            if split_of(question) != split or _hash(question) in seen:
                continue
            name = f"{self.name}_{hops}/{split}/{seed}/{len(seen)}"
            problem = self._solve(facts, question, name, hops)
            # Balance gives way once an answer has run out, so that every problem can be drawn.
            if self.balanced and draw - last_new < _PATIENCE // 5:
                owed = owed or list(self.answer_choices)
                if problem.answer not in owed:
                    continue
                owed.remove(problem.answer)
            seen.add(_hash(question))
            last_new = draw
            yield problem

    def _sample(self, hops: int, *key: object) -> Facts:
        with blame(self.files.code):
            rng = random.Random(_hash(self.name, hops, *key))
            facts = self.sampler(rng, hops, **self.difficulty)
            if not isinstance(facts, dict):
                raise TcrError(f"sample() must return a dict of facts, not {facts!r:.60}")
        return facts

    def _write(self, facts: Facts) -> str:
        with blame(self.files.template):
            return str(self.question_macro(**facts)).strip()

    def _solve(self, facts: Facts, question: str, name: str, hops: int | None = None) -> Problem:
        with blame(self.files.code):
            trace = build_trace(self.grammar, self.solver(**copy.deepcopy(facts)))
            last = trace[-1]
            if hops is not None and last.hop != hops:
                raise TcrError(f"solve() takes {last.hop} hops on a problem sampled for {hops}")
        solution = "".join([step.gap + step.text for step in trace])
        answer = str(last.values[ANSWER]).lower()
        return Problem(name, self, last.hop, question, solution, answer, trace, facts)


def _features(problem: Problem) -> set[object]:
    """What a demonstration shows: kinds of step, fixed choices, and an answer."""
    features: set[object] = {problem.answer}
    for step in problem.trace[:-1]:
        features.add(step.form)
        features.update((s.name, step.values[s.name]) for s in step.form.slots if s.kind.choices)
    return features


def _variety(problem: Problem) -> tuple[int, int]:
    """Repeated values, such as a run of zeros, would hide where each is copied from."""
    values = {str(value) for step in problem.trace for value in step.values.values()}
    return len(_features(problem)), len(values)
