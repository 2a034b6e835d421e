"""Judges one response: from a row of a file to a `Response`, and from that to a `Verdict`."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from lm_eval_tcr.alignment import Alignment, FirstError, align
from lm_eval_tcr.alignment.answers import normalise_answer, read_answer
from lm_eval_tcr.alignment.answers_yes_no import (
    as_asked,
    asks_yes_or_no,
    read_yes_or_no,
    with_choices,
)
from lm_eval_tcr.alignment.claims.reader import read_claims
from lm_eval_tcr.alignment.sources import with_demonstrations
from lm_eval_tcr.alignment.thinking import with_opening
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem, get_family, parse_task
from lm_eval_tcr.problems.discovery import is_family
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.storage.records import BadRow, Place, Record

logger = logging.getLogger(__name__)

COLUMNS = ("task", "question", "response")
MAX_CHARACTERS = 1_000_000
# The paper calls an error type a key type if it has this share of the first errors.
KEY_TYPE_PERCENT = 30
_ERROR_FIELDS = ("type", "name", "hop", "start", "end", "expected", "found", "source", "element")
# A thousand in much of Europe, and one elsewhere.
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
read_question = lru_cache(maxsize=4096)(Family.read)


@dataclass(frozen=True)
class Task:
    name: str
    family: Family | None = None  # None for a task that has answers but no steps
    hops: int | None = None


@dataclass(frozen=True)
class Response:
    place: Place
    task: Task
    question: str
    text: str
    target: str | None
    id: str | None
    repeat: int = 0
    cut_off: bool | None = None  # at the token limit; None where the file doesn't tell
    prompt: str = field(default="", repr=False)


def find_task(name: str) -> Task:
    """The task that a row names: a family, a family with its hop count, or Big-GSM."""
    name = re.sub("[- ]", "_", name.strip().lower())
    if name == BIG_GSM:
        return Task(name)
    if is_family(name):
        family = get_family(name)
        return Task(family.name, family)
    family, hops = parse_task(name)
    return Task(f"{family.name}_{hops}", family, hops)


class RowParser:
    """Turns records into responses. It looks each task up once, since that reads the disk."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}

    def task(self, name: str) -> Task:
        if name not in self._tasks:
            self._tasks[name] = find_task(name)
        return self._tasks[name]

    def parse(self, record: Record | BadRow, repeat: int = 0) -> Response | BadRow:
        if isinstance(record, BadRow):
            return record
        fields = record.fields
        try:
            name, question, text = (_text(name, fields.get(name)) for name in COLUMNS)
            task, target = self.task(name), fields.get("target")
            if target is not None:
                target = _text("target", target).strip() or None
        except TcrError as error:
            return BadRow(record.place, str(error))
        if isinstance(prompt := fields.get("prompt"), str):
            text = with_opening(prompt, text)
        label = fields["id"] if isinstance(fields.get("id"), str) else None
        response = Response(record.place, task, question, text, target, label or None, repeat)
        return replace(response, prompt=prompt) if isinstance(prompt, str) else response


def _text(name: str, value: object) -> str:
    if value is None:
        raise TcrError(f"no {name}; a row needs {', '.join(COLUMNS)}")
    if not isinstance(value, str):
        raise TcrError(f"{name} must be text, not {value!r:.40}")
    if len(value) > MAX_CHARACTERS:
        raise TcrError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters")
    return value


@dataclass(frozen=True)
class Verdict:
    response: Response
    task: str
    status: str
    answer: str | None
    target: str
    answer_correct: bool
    problem: Problem | None = None
    alignment: Alignment | None = None
    out_of_tokens: bool | None = None  # None where nothing tells

    @property
    def error(self) -> FirstError | None:
        return self.alignment.error if self.alignment else None

    @property
    def reader(self) -> str | None:
        return self.alignment.reader if self.alignment else None

    @property
    def answer_only(self) -> bool:
        """Whether there was no problem to hold the steps against, and no claim told anything."""
        return self.problem is None and self.reader is None

    def to_json(self) -> dict[str, Any]:
        error, retracted = (
            found and {name: getattr(found, name) for name in _ERROR_FIELDS}
            for found in (self.error, self.alignment and self.alignment.retracted)
        )
        return {
            "status": self.status,
            "answer": self.answer,
            "target": self.target,
            "answer_correct": self.answer_correct,
            "error": error,
            "reader": self.reader,
            "retracted": retracted,
            "answer_only": self.answer_only,
            "out_of_tokens": self.out_of_tokens,
            "task": self.task,
            "id": self.response.id,
            "repeat": self.response.repeat,
            "line": self.response.place.line or None,
        }


def judge(response: Response, reader: str = "any") -> Verdict | BadRow:
    family = response.task.family
    problem = read_question(family, response.question) if family else None
    if problem is None or _may_be_misread(response, problem):
        verdict = _judge_answer(response)
        if isinstance(verdict, BadRow) or reader == "template":
            return verdict
        return _with_claims(verdict)
    return _judge_steps(response, problem, reader)


def _may_be_misread(response: Response, problem: Problem) -> bool:
    """In another wording than the family's own, a target that disagrees outranks our reading."""
    family, kind = problem.family, _answer_kind(problem.family)
    given = normalise_answer(with_choices(problem, response.target or ""), *kind)
    if given in (None, normalise_answer(problem.answer, *kind)) or family.facts_of(
        problem.question
    ):
        return False
    logger.warning(
        "%s: the target is %.40r, but the question seems to ask for %.40r; the target is used",
        *(response.place, response.target, as_asked(problem, problem.answer)),
    )
    return True


def _answer_kind(family: Family | None) -> tuple[str, tuple[str, ...]]:
    return (family.answer_kind, family.answer_choices) if family else ("integer", ())


def _judge_steps(response: Response, problem: Problem, reader: str) -> Verdict:
    kind = _answer_kind(problem.family)
    target = normalise_answer(problem.answer, *kind) or problem.answer
    given = response.target
    if given is not None and normalise_answer(with_choices(problem, given), *kind) != target:
        logger.warning(
            "%s: the target is %.40r, but the question's answer is %.40r, which is used",
            *(response.place, given, as_asked(problem, target)),
        )
    task = problem.family.name if response.task.hops is None else problem.task
    if task != response.task.name and response.task.hops is not None:
        has = f"{problem.hops} hops" if problem.hops != response.task.hops else "another difficulty"
        logger.warning(
            "%s: the question has %s, so it counts under %s, not %s",
            *(response.place, has, task, response.task.name),
        )
    alignment = align(problem, response.text, reader)
    if alignment.error:
        error = with_demonstrations(problem, alignment.error, response.prompt)
        alignment = replace(alignment, error=error)
    return Verdict(
        response,
        task,
        alignment.status,
        as_asked(problem, alignment.answer),
        as_asked(problem, target) or target,
        alignment.answer_correct,
        problem,
        alignment,
    )


def _judge_answer(response: Response) -> Verdict | BadRow:
    name, written = response.task.name, response.target
    if written is None:
        cause = "has no solver" if response.task.family is None else "does not word a question so"
        return BadRow(response.place, f"{name} {cause}; add a target to score the answer alone")
    kind, choices = _answer_kind(response.task.family)
    target = normalise_answer(written, kind, choices)
    if (
        choices
        and not target
        and asks_yes_or_no(response.question)
        and (reply := read_yes_or_no(written))
    ):
        answer = read_yes_or_no(response.text)
        return Verdict(response, name, "off_template", answer, reply, answer == reply)
    if kind == "integer" and (target is None or _AMBIGUOUS_NUMBER.fullmatch(written)):
        return BadRow(
            response.place,
            f"the target {written!r:.40} is not a plain number; write all its digits, as in 1234",
        )
    if target is None:
        wanted = " or ".join(choices) or kind
        return BadRow(response.place, f"the target {written!r:.40} must be {wanted} for {name}")
    answer = read_answer(response.text, kind, choices, question=response.question)
    return Verdict(response, name, "off_template", answer, target, answer == target)


def _with_claims(verdict: Verdict) -> Verdict:
    """An equation can be checked without the problem, and so can what a family reads by itself."""
    response, answer = verdict.response, verdict.answer
    status, error, retracted, *_ = read_claims(
        response.task.family, response.question, {}, verdict.target, response.text, answer
    )
    reader = None if status == "off_template" else "claims"
    alignment = Alignment(status, error, answer, verdict.answer_correct, True, 0, reader, retracted)
    return replace(verdict, status=status, alignment=alignment)


@dataclass
class Tally:
    """One task's counts. `statuses` leaves out the responses scored on their answer alone."""

    family: Family | None
    responses: int = 0
    right_answers: int = 0
    answer_only: int = 0
    out_of_tokens: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    error_types: Counter[int] = field(default_factory=Counter)
    sources: Counter[str] = field(default_factory=Counter)
    readers: Counter[str | None] = field(default_factory=Counter)
    retractions: int = 0

    def add(self, verdict: Verdict) -> None:
        self.responses += 1
        self.right_answers += verdict.answer_correct
        self.out_of_tokens += bool(verdict.out_of_tokens)
        if verdict.answer_only:
            self.answer_only += 1
        else:
            self.statuses[verdict.status] += 1
        self.readers[verdict.reader] += 1
        self.retractions += bool(verdict.alignment and verdict.alignment.retracted)
        if verdict.error is not None and verdict.error.type is not None:
            self.error_types[verdict.error.type] += 1
        if verdict.error is not None and verdict.error.source:
            self.sources[verdict.error.source] += 1

    def is_key(self, error_type: int) -> bool:
        count = self.error_types[error_type]
        return count > 0 and 100 * count >= KEY_TYPE_PERCENT * self.error_types.total()
