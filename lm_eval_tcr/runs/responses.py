"""The responses at a path, one by one: rows of the user's own, or an lm-eval run."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import is_named_by_lm_eval
from lm_eval_tcr.runs.pooling import read_run, run_names
from lm_eval_tcr.runs.records import BadRow, Record, split_records
from lm_eval_tcr.runs.rows import COLUMNS, Response, RowParser
from lm_eval_tcr.runs.verdicts import Verdict, judge
from lm_eval_tcr.storage.text_files import read_text

logger = logging.getLogger(__name__)
Notify = Callable[[str], None]


def read_verdicts(path: Path, notice: Notify = logger.warning) -> Iterator[Verdict | BadRow]:
    for row in _read(path, notice):
        yield judge(row) if isinstance(row, Response) else row


def read_responses(path: Path, notice: Notify = logger.warning) -> Iterator[Response | BadRow]:
    for row in _read(path, notice):
        yield row.response if isinstance(row, Verdict) else row


def _read(path: Path, notice: Notify) -> Iterator[Response | Verdict | BadRow]:
    """A run comes scored, as every command sees it."""
    path = path.expanduser()
    if path.is_dir() or is_named_by_lm_eval(path):
        return _of_run(path, None, notice)
    text = read_text(path)  # Once only, since it may come from a pipe.
    records = split_records(path, text, COLUMNS)
    opening = []
    for record in records:
        opening.append(record)
        if isinstance(record, Record):
            if _is_lm_evals(record):
                return _of_run(path, text, notice)
            break
    return _of_rows(path, itertools.chain(opening, records), notice)


def _of_rows(
    path: Path, records: Iterable[Record | BadRow], notice: Notify
) -> Iterator[Response | BadRow]:
    thinking = 0
    for row in map(RowParser().parse, records):
        thinking += isinstance(row, Response) and ends_in_thinking(row.text)
        yield row
    if thinking:
        notice(
            f"warning: {thinking} responses in {path} end inside their thinking, most likely at "
            "the token limit. If you removed their thinking, leave out the prompt field too."
        )


def _is_lm_evals(record: Record) -> bool:
    fields = record.fields
    is_sample = isinstance(fields.get("doc"), dict) and "resps" in fields
    return is_sample or {"results", "configs"} <= fields.keys()


def _of_run(path: Path, text: str | None, notice: Notify) -> Iterator[Verdict | BadRow]:
    (name,) = run_names([path])
    run = read_run(path, name, raw=True, text=text)
    if not run.tasks:
        raise TcrError(run.skipped[0])
    for line in (*run.notices, *(f"Skipped: {reason}" for reason in run.skipped)):
        notice(line)
    logs = sorted(run.tasks.values(), key=lambda log: log.samples[0].place.path.name)
    return (sample.verdict for log in logs for sample in log.samples if sample.verdict)
