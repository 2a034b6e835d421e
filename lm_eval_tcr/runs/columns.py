"""Finding our fields in a file that names them otherwise, or lacks some."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import SPLITS, Family, Problem, families, parse_task
from lm_eval_tcr.runs.judging import COLUMNS, Task, find_task, read_question
from lm_eval_tcr.storage.chat import Generation
from lm_eval_tcr.storage.records import BadRow, Record

FIELDS = (*COLUMNS, "target", "prompt", "id")
_MAX_PROBLEMS = 50_000  # the most that a batch holds; finding a problem draws all before it
_PROBLEM_ID = re.compile(rf"(\w+)/({'|'.join(SPLITS)})/(-?[0-9]{{1,30}})/([0-9]{{1,9}})")
_ABSENT = object()
_NO_QUESTION = "a batch's output holds no question; give its input file as --requests"


@dataclass(frozen=True)
class Columns:
    """What --task and --field say about a file."""

    task: Task | None = None
    theirs: dict[str, str] = field(default_factory=dict)  # by our name

    @classmethod
    def from_options(cls, task: str | None, fields: Sequence[str]) -> "Columns":
        theirs: dict[str, str] = {}
        for pair in fields:
            ours, _, name = (part.strip().lower() for part in pair.partition("="))
            if ours not in FIELDS or not name:
                raise TcrError(
                    f"--field {pair!r:.80} must be OURS=THEIRS, as in response=completion, where "
                    f"OURS is one of {', '.join(FIELDS)}"
                )
            if theirs.setdefault(ours, name) != name:
                raise TcrError(f"--field names {ours} twice; keep one")
        if task is not None and "task" in theirs:
            raise TcrError("--task and --field task=... both name the task; keep one")
        return cls(None if task is None else find_task(task), theirs)

    @property
    def required(self) -> dict[str, str]:
        """Their name for each field that every row needs."""
        needed = (ours for ours in COLUMNS if ours != "task" or not self.task)
        return {ours: self.theirs.get(ours, ours) for ours in needed}

    def checked(self, records: Iterable[Record | BadRow]) -> Iterator[Record | BadRow]:
        """The same records. A field that no row has is one mistake, and not one for each row."""
        records, preview = itertools.tee(records)
        rows = (record for record in preview if isinstance(record, Record))
        if (first := next(rows, None)) is None:
            return records
        missing = self.required | self.theirs
        if isinstance(first, Generation):
            missing = {"question": "question"} | self.theirs
        for row in itertools.chain([first], rows):
            if isinstance(row, Generation) and _PROBLEM_ID.fullmatch(str(row.fields.get("id"))):
                missing = {k: v for k, v in missing.items() if k in self.theirs}
            missing = {k: v for k, v in missing.items() if _lookup(row.fields, v) is _ABSENT}
            if not missing:
                return records
        ours, name = next(iter(missing.items()))
        if isinstance(first, Generation) and ours not in self.theirs:
            raise TcrError(f"{first.place.path}: {_NO_QUESTION}")
        fix = "--task NAME" if name == "task" else f"--field {ours}=NAME"
        raise TcrError(
            f"{first.place}: no {name}, here or in any row; give {fix}. "
            f"The row has {', '.join(first.fields):.200}"
        )


def _lookup(value: Any, name: str) -> Any:
    """A name such as `doc.question` or `outputs.0` reaches into an object or a list."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return _ABSENT
    value = {str(key).lower(): item for key, item in value.items()}
    outer, dot, inner = name.partition(".")
    return (
        value.get(name, _ABSENT) if name in value or not dot else _lookup(value.get(outer), inner)
    )


class RowCompleter:
    """Gives each record our names, and finds the task and question that a log leaves out."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._tasks: dict[str, Task | None] = {}
        self._splits: dict[tuple[str, ...], tuple[list[str], Iterator[Problem]]] = {}

    def complete(self, record: Record | BadRow) -> Record | BadRow:
        if isinstance(record, BadRow):
            return record
        fields = dict(record.fields)
        for ours, name in self._columns.theirs.items():
            value = _lookup(record.fields, name)
            fields[ours] = None if value is _ABSENT else value
        try:
            if isinstance(record, Generation):
                self._complete_generation(fields)
            if task := self._columns.task:
                named = self._task(fields.get("task"))
                if named and _subject(named) != _subject(task):
                    raise TcrError(f"its task is {named.name}, but --task is {task.name}")
                fields["task"] = task.name
        except TcrError as error:
            return BadRow(record.place, str(error))
        return replace(record, fields=fields)

    def _complete_generation(self, fields: dict[str, Any]) -> None:
        problem_id = _PROBLEM_ID.fullmatch(str(fields.get("id")))
        if "question" not in fields:
            if not problem_id:
                raise TcrError(_NO_QUESTION)
            fields["question"] = self._question(*problem_id.groups())
        if problem_id and self._task(problem_id[1]):
            fields["task"] = problem_id[1]
        elif not (self._columns.task or self._task(fields.get("task"))):
            question = str(fields["question"])
            readers = [f.name for f in self._families if read_question(f, question)]
            if len(readers) != 1:
                raise TcrError(
                    f"{' and '.join(readers) or 'no family'} can read the question "
                    f"{question!r:.80}; give --task"
                )
            fields["task"] = readers[0]

    @cached_property
    def _families(self) -> list[Family]:
        return list(families().values())

    def _task(self, name: object) -> Task | None:
        """None where the name is another tool's."""
        if not isinstance(name, str):
            return None
        if name not in self._tasks:
            self._tasks[name] = None
            with suppress(TcrError):
                self._tasks[name] = find_task(name)
        return self._tasks[name]

    def _question(self, task: str, split: str, seed: str, index: str) -> str:
        if int(index) >= _MAX_PROBLEMS:
            raise TcrError(f"an id past {_MAX_PROBLEMS:,} is not drawn again; give --requests")
        family, hops = parse_task(task)
        drawn, stream = self._splits.setdefault(
            (task, split, seed), ([], family.stream(hops, _MAX_PROBLEMS, split, int(seed)))
        )
        while len(drawn) <= int(index):
            if (problem := next(stream, None)) is None:
                raise TcrError(f"{task} has no problem {index} in its {split} split")
            drawn.append(problem.question)
        return drawn[int(index)]


def _subject(task: Task) -> str:
    return task.family.name if task.family else task.name
