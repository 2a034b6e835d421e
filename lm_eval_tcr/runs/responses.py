"""Finds the responses in a file of rows, an lm-eval sample log or an `--output_path` folder."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, get_family, parse_task
from lm_eval_tcr.problems.discovery import locations
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.evaluations import LOG_NAME, find_evaluations, load_results
from lm_eval_tcr.runs.records import BadRow, Place, Record, read_records

logger = logging.getLogger(__name__)

COLUMNS = ("task", "question", "response")
MAX_CHARACTERS = 1_000_000


class ForeignLogError(TcrError):
    """A sample log of a task that this package cannot score."""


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


def read_responses(path: Path) -> Iterator[Response | BadRow]:
    if not path.is_dir():
        yield from _Reader(path).responses()
        return
    foreign = []
    logs = _newest_logs(path)
    for log in logs:
        try:
            yield from _Reader(log).responses()
        except ForeignLogError as error:
            foreign.append(error)
    if len(foreign) == len(logs):
        raise foreign[0]
    for skipped in foreign:
        logger.warning("Skipped: %s", skipped)


def _newest_logs(folder: Path) -> list[Path]:
    """One log for each task. Pooling two runs would count each problem twice."""
    found = [*folder.glob("samples_*.jsonl"), *folder.glob("*/samples_*.jsonl")]
    if not found:
        raise TcrError(
            f"{folder} has no samples_*.jsonl in it or one level down; name a file, "
            "or the --output_path of an lm_eval run with --log_samples"
        )
    runs = sorted({log.parent for log in found})
    if len(runs) > 1 and len(set(map(_model_of, runs))) > 1:
        raise TcrError(f"{folder} holds several runs; name one of {', '.join(map(str, runs))}")
    newest: dict[str, Path] = {}
    for log in sorted(found, key=lambda log: log.name):
        # A log that was renamed may be of anything, so no other stands in for it.
        parts = LOG_NAME.fullmatch(log.name)
        task = parts[1] if parts and parts[2] else str(log)
        if task in newest:
            logger.warning("Skipped: %s, since %s has a newer log", newest[task], task)
        newest[task] = log
    return list(newest.values())


def _model_of(folder: Path) -> object:
    """lm-eval names a run's folder for its model, but at random if no argument names one."""
    with suppress(TcrError):
        newest = find_evaluations(folder)[-1]
        load_results(newest, folder)
        if not {"pretrained", "peft", "delta"} & set(newest.model_args):
            return newest.get("config", "tcr").get("pretrained") or folder
    return folder


def find_task(name: str) -> Task:
    """The task that a row names: a family, a family with its hop count, or Big-GSM."""
    name = re.sub("[- ]", "_", name.strip().lower())
    if name == BIG_GSM:
        return Task(name)
    if name in locations()[0]:
        return Task(name, get_family(name))
    family, hops = parse_task(name)
    return Task(f"{family.name}_{hops}", family, hops)


def _is_logged(record: Record) -> bool:
    return isinstance(record.fields.get("doc"), dict) and "resps" in record.fields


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


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tasks: dict[str, Task] = {}

    def responses(self) -> Iterator[Response | BadRow]:
        records = read_records(self.path, COLUMNS)
        for first in records:
            if isinstance(first, BadRow):
                yield first
                continue
            if "results" in first.fields and "configs" in first.fields:
                raise TcrError(
                    f"{self.path} holds lm-eval's totals; name the samples_*.jsonl beside it, "
                    "which --log_samples writes"
                )
            rows = itertools.chain([first], records)
            yield from self._from_log(rows) if _is_logged(first) else map(self._from_row, rows)

    def _task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = find_task(name)
        return self.tasks[name]

    def _from_row(self, record: Record | BadRow) -> Response | BadRow:
        if isinstance(record, BadRow):
            return record
        fields = record.fields
        try:
            task, question, text = (_text(fields, name) for name in COLUMNS)
            name = fields["id"] if isinstance(fields.get("id"), str) else None
            target = _optional(fields, "target")
            return Response(record.place, self._task(task), question, text, target, name or None)
        except TcrError as error:
            return BadRow(record.place, str(error))

    def _from_log(self, records: Iterable[Record | BadRow]) -> Iterator[Response | BadRow]:
        # Each filter writes a line of its own for a problem, with the same raw responses.
        problems: dict[object, list[Response]] = {}
        bad: list[BadRow] = []
        for record in records:
            repeats = [record] if isinstance(record, BadRow) else self._repeats(record)
            bad += [row for row in repeats if isinstance(row, BadRow)][:1]
            good = [row for row in repeats if isinstance(row, Response)]
            if len(good) == len(repeats):
                first = good[0]
                key = (first.task.name, first.id, first.question, *(row.text for row in good))
                problems.setdefault(key, good)
        if not problems and isinstance(record, Record) and (foreign := self._foreign(record)):
            raise foreign
        yield from bad
        # With several processes, lm-eval pads the work by asking a last problem again.
        counts: dict[str, int] = {}
        for rows in problems.values():
            counts[rows[0].task.name] = min(len(rows), counts.get(rows[0].task.name, len(rows)))
        for rows in problems.values():
            count = counts[rows[0].task.name]
            if len(rows) > count:
                logger.warning(
                    "%s: responses past the first %d are padding, and are left out",
                    rows[0].place,
                    count,
                )
            yield from rows[:count]

    def _repeats(self, record: Record) -> list[Response | BadRow]:
        doc, requests = record.fields.get("doc"), record.fields.get("resps")
        texts = requests[0] if isinstance(requests, list) and len(requests) == 1 else None
        if not (isinstance(doc, dict) and isinstance(texts, list) and texts):
            return [BadRow(record.place, "not a sample of generated text, with doc and resps")]
        fields = {
            "task": doc.get("task"),
            "question": doc.get("question"),
            "target": record.fields.get("target", doc.get("answer")),
            "id": doc.get("id", record.fields.get("doc_id")),
        }
        rows = [self._from_row(Record(record.place, fields | {"response": t})) for t in texts]
        return [replace(r, repeat=i) if isinstance(r, Response) else r for i, r in enumerate(rows)]

    def _foreign(self, record: Record) -> ForeignLogError | None:
        doc = record.fields.get("doc")
        named = doc.get("task") if isinstance(doc, dict) else None
        advice = "only logs of lm_eval_tcr's tasks can be read"
        if isinstance(named, str):
            try:
                self._task(named)
                return None
            except TcrError as error:
                advice = str(error)
        parts = LOG_NAME.fullmatch(self.path.name)
        return ForeignLogError(
            f"{self.path} is a log of {parts[1] if parts else 'another task'}: {advice}"
        )
