"""A response with its question, from a row of the user's own or of a sample log."""

import re
from dataclasses import dataclass
from typing import Any

from lm_eval_tcr.alignment.thinking import with_opening
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, get_family, parse_task
from lm_eval_tcr.problems.discovery import locations
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.records import BadRow, Place, Record

COLUMNS = ("task", "question", "response")
MAX_CHARACTERS = 1_000_000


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


def find_task(name: str) -> Task:
    """The task that a row names: a family, a family with its hop count, or Big-GSM."""
    name = re.sub("[- ]", "_", name.strip().lower())
    if name == BIG_GSM:
        return Task(name)
    if name in locations()[0]:
        return Task(name, get_family(name))
    family, hops = parse_task(name)
    return Task(f"{family.name}_{hops}", family, hops)


class RowParser:
    """Looks each task up once, since that reads the disk."""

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
            name, question, text = (_text(fields, name) for name in COLUMNS)
            task, target = self.task(name), _optional(fields, "target")
        except TcrError as error:
            return BadRow(record.place, str(error))
        if isinstance(prompt := fields.get("prompt"), str):
            text = with_opening(prompt, text)
        label = fields["id"] if isinstance(fields.get("id"), str) else None
        return Response(record.place, task, question, text, target, label or None, repeat)


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if value is None:
        raise TcrError(f"no {name}; a row needs {', '.join(COLUMNS)}")
    if not isinstance(value, str):
        raise TcrError(f"{name} must be text, not {value!r:.40}")
    if len(value) > MAX_CHARACTERS:
        raise TcrError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters")
    return value


def _optional(fields: dict[str, Any], name: str) -> str | None:
    return None if fields.get(name) is None else _text(fields, name).strip() or None
