"""The way in: from a path to runs, or to single responses and their verdicts."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.runs.judging import COLUMNS, Response, RowParser, Verdict, judge
from lm_eval_tcr.runs.logs.finding import is_named_by_lm_eval
from lm_eval_tcr.runs.logs.pooling import pool_run, tell_of_doubtful_scores
from lm_eval_tcr.runs.logs.settings import uses_scales
from lm_eval_tcr.runs.run import Notify, Run
from lm_eval_tcr.storage.lm_eval_logs import is_results
from lm_eval_tcr.storage.records import BadRow, Record, split_records
from lm_eval_tcr.storage.text_files import read_text

logger = logging.getLogger(__name__)


def read_runs(paths: Sequence[Path], filter_name: str | None = None) -> list[Run]:
    """Each path is an --output_path of lm-eval, a results file or a sample log."""
    runs = [
        pool_run(path.expanduser(), name, filter_name)
        for path, name in zip(paths, _run_names(paths), strict=True)
    ]
    filters = dict.fromkeys(name for run in runs for t in run.tasks.values() for name in t.filters)
    if filter_name is not None and runs and filter_name not in filters:
        raise TcrError(f"No task has the filter {filter_name}. Choose from: {', '.join(filters)}.")
    for run in runs:
        tell_of_doubtful_scores(run)
        scaled = [
            task
            for task, task_run in run.tasks.items()
            if uses_scales(task_run.settings, family=family_name(task))
        ]
        if scaled:
            run.notify(f"{', '.join(scaled)} had learned scales, which is not the paper's rule.")
        if any(task_run.guided for task_run in run.tasks.values()):
            run.notify("Its fixed text was written for it, which is not the paper's protocol.")
            run.name += " (guided)"
    return runs


def read_verdicts(path: Path, notify: Notify = logger.warning) -> Iterator[Verdict | BadRow]:
    """The path is a run, or a user's file with a response in each row."""
    for row in _read(path, notify):
        yield judge(row) if isinstance(row, Response) else row


def read_responses(path: Path, notify: Notify = logger.warning) -> Iterator[Response | BadRow]:
    for row in _read(path, notify):
        yield row.response if isinstance(row, Verdict) else row


def _run_names(paths: Sequence[Path]) -> list[str]:
    """The shortest endings that tell the paths apart. A path that is given again gets a number."""
    all_parts = [path.expanduser().resolve().parts[1:] or ("run",) for path in paths]
    for length in itertools.count(1):
        names = ["/".join(parts[-length:]) for parts in all_parts]
        if len(set(names)) == len(set(all_parts)):
            break
    return [
        f"{name} ({names[:index].count(name) + 1})" if name in names[:index] else name
        for index, name in enumerate(names)
    ]


def _read(path: Path, notify: Notify) -> Iterator[Response | Verdict | BadRow]:
    """A run comes judged, so that every command sees the same responses in it."""
    path = path.expanduser()
    if path.is_dir() or is_named_by_lm_eval(path):
        return _run_verdicts(path, None, notify)
    text = read_text(path)  # Once only, since it may come from a pipe.
    records, preview = itertools.tee(split_records(path, text, COLUMNS))
    first = next((record.fields for record in preview if isinstance(record, Record)), {})
    if is_results(first) or (isinstance(first.get("doc"), dict) and "resps" in first):
        return _run_verdicts(path, text, notify)
    return _row_responses(path, records, notify)


def _row_responses(
    path: Path, records: Iterable[Record | BadRow], notify: Notify
) -> Iterator[Response | BadRow]:
    thinking = 0
    for row in map(RowParser().parse, records):
        thinking += isinstance(row, Response) and ends_in_thinking(row.text)
        yield row
    if thinking:
        notify(
            f"warning: {thinking} responses in {path} end inside their thinking, most likely at "
            "the token limit. If you removed their thinking, leave out the prompt field too."
        )


def _run_verdicts(path: Path, text: str | None, notify: Notify) -> Iterator[Verdict | BadRow]:
    (name,) = _run_names([path])
    run = pool_run(path, name, judge_all=True, text=text)
    if not run.tasks:
        raise TcrError(run.skipped[0])
    tell_of_doubtful_scores(run)
    for notice in (*run.notices, *(f"Skipped: {reason}" for reason in run.skipped)):
        notify(notice)
    task_runs = sorted(run.tasks.values(), key=lambda task_run: task_run.samples[0].place.path.name)
    return (sample.verdict for t in task_runs for sample in t.samples if sample.verdict)
