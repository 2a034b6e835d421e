"""The way in: from a path to runs, or to single responses and their verdicts."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.alignment.verdict import checked_reader
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.runs.columns import Columns, RowCompleter
from lm_eval_tcr.runs.judging import Response, RowParser, Verdict, find_task, judge
from lm_eval_tcr.runs.logs.finding import is_named_by_lm_eval
from lm_eval_tcr.runs.logs.pooling import pool_run, tell_of_doubtful_scores
from lm_eval_tcr.runs.logs.settings import own_rule
from lm_eval_tcr.runs.rows import add_rows
from lm_eval_tcr.runs.run import Notify, Run
from lm_eval_tcr.storage import inspect_logs, searches
from lm_eval_tcr.storage.chat import Generation
from lm_eval_tcr.storage.lm_eval_logs import is_results
from lm_eval_tcr.storage.openai_batches import is_batch_line, read_batch, read_requests
from lm_eval_tcr.storage.records import BadRow, ColumnError, Place, Record, split_records
from lm_eval_tcr.storage.text_files import decoded, read_bytes
from lm_eval_tcr.storage.work_folders import WorkFolder

logger = logging.getLogger(__name__)


def read_runs(
    paths: Sequence[Path], filter_name: str | None = None, reader: str | None = None
) -> list[Run]:
    """Each path is an --output_path of lm-eval, a results file or a sample log."""
    reader = None if reader is None else checked_reader(reader)
    runs = [
        pool_run(path.expanduser(), name, filter_name, reader=reader)
        for path, name in zip(paths, _run_names(paths), strict=True)
    ]
    return _annotated(runs, filter_name)


def _annotated(runs: list[Run], filter_name: str | None) -> list[Run]:
    filters = dict.fromkeys(name for run in runs for t in run.tasks.values() for name in t.filters)
    if filter_name is not None and runs and filter_name not in filters:
        raise TcrError(f"No task has the filter {filter_name}. Choose from: {', '.join(filters)}.")
    for run in runs:
        tell_of_doubtful_scores(run)
        rules = {task: own_rule(t.settings, family_name(task)) for task, t in run.tasks.items()}
        for rule in dict.fromkeys(filter(None, rules.values())):
            tasks = ", ".join(task for task in rules if rules[task] == rule)
            run.notify(f"{tasks} had {rule}, which is not the paper's rule.")
        if aside := _stood_aside(run):
            run.notify(f"Focus stood aside, and decoding was plain from there on, in {aside}.")
        if any(task_run.guided for task_run in run.tasks.values()):
            run.notify("Its fixed text was written for it, which is not the paper's protocol.")
            run.name += " (guided)"
    return runs


def read_runs_or_rows(
    paths: Sequence[Path],
    filter_name: str | None = None,
    columns: Columns | None = None,
    requests: Path | None = None,
    reader: str | None = None,
) -> list[Run]:
    """A search's folder or a file of rows becomes a run too, whose `skipped` names bad rows."""
    reader = reader and checked_reader(reader)
    of_rows = reader or "any"
    runs, has_options = [], requests or (columns or Columns()) != Columns()
    for path, name in zip(paths, _run_names(paths), strict=True):
        path = path.expanduser()
        if (work := WorkFolder(path, searches.COMMAND)).is_started and not has_options:
            runs.append(Run(name))
            stored = searches.stored_responses(work)
            add_rows(runs[-1], (search_verdict(*each, of_rows) for each in stored), of_rows)
        elif (path.is_dir() or is_named_by_lm_eval(path)) and not has_options:
            runs += _annotated([pool_run(path, name, filter_name, reader=reader)], filter_name)
        else:
            run = Run(name)
            verdicts = read_verdicts(
                path, run.notify, columns=columns, requests=requests, reader=of_rows
            )
            add_rows(run, verdicts, of_rows)
            groups = (group for t in run.tasks.values() for group in t.by_problem().values())
            if repeated := sum(len(group) > 1 for group in groups):
                run.notify(
                    f"{repeated} problems have several responses, which are averaged. If they are "
                    "from different models or rules, give each its own file."
                )
            runs.append(run)
    return runs


def search_verdict(path: Path, stored: searches.SearchResponse, reader: str) -> Verdict | BadRow:
    place, task = Place(path, 1), find_task(stored.task)
    response = Response(place, task, stored.question, stored.response, None, stored.id)
    return _with_out_of_tokens(judge(replace(response, cut_off=stored.reached_limit), reader))


def _stood_aside(run: Run) -> str:
    counts = {
        task: sum(e.config.tcr.get("stood_aside", {}).get(task, 0) for e in task_run.evaluations)
        for task, task_run in run.tasks.items()
    }
    return ", ".join(f"{n} response{'s' * (n > 1)} of {task}" for task, n in counts.items() if n)


def read_verdicts(
    path: Path,
    notify: Notify = logger.warning,
    *,
    columns: Columns | None = None,
    requests: Path | None = None,
    reader: str = "any",
) -> Iterator[Verdict | BadRow]:
    """The path is a run, a log of Inspect's, a batch's output or a user's file of rows."""
    for row in _read(path, notify, columns or Columns(), checked_reader(reader), requests):
        yield _with_out_of_tokens(judge(row, reader)) if isinstance(row, Response) else row


def read_responses(path: Path, notify: Notify = logger.warning) -> Iterator[Response | BadRow]:
    for row in _read(path, notify, Columns(), "template"):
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


def _read(
    path: Path, notify: Notify, columns: Columns, reader: str, requests: Path | None = None
) -> Iterator[Response | Verdict | BadRow]:
    """A run comes judged, so that every command sees the same responses in it."""
    path = path.expanduser()
    if path.is_dir() and any(path.glob("*.eval")) and not any(path.rglob("samples_*.jsonl")):
        raise TcrError(f"{path} is a folder of Inspect's logs; name one of them")
    text, records = None, None
    if not (path.is_dir() or is_named_by_lm_eval(path)):
        text, records = _records(path, notify, columns, requests)
    if records is not None:
        return _row_responses(path, records, columns, notify)
    if columns != Columns() or requests:
        raise TcrError(
            f"{path} is read as a run of lm-eval, which names its own tasks and fields; leave out "
            "--task, --field and --requests"
        )
    return _run_verdicts(path, text, notify, reader)


def _records(
    path: Path, notify: Notify, columns: Columns, requests: Path | None
) -> tuple[str | None, Iterator[Record | BadRow] | None]:
    """The file's text, and its records unless it is lm-eval's. Its content tells its format."""
    data = read_bytes(path)  # Once only, since it may come from a pipe.
    text = None if inspect_logs.is_archive(path, data) else decoded(path, data)
    records: Iterator[Record | BadRow]
    if text is None:
        records = inspect_logs.read_archive(path, data, notify)
    elif inspect_logs.starts_as_json_log(text):
        records = inspect_logs.read_json_log(path, text, notify)
    else:
        try:
            records, preview = itertools.tee(
                split_records(path, text, [*columns.required.values()])
            )
        except ColumnError as error:
            raise TcrError(f"{error}. For other columns, give --task or --field.") from None
        first = next((record.fields for record in preview if isinstance(record, Record)), {})
        if is_results(first) or (isinstance(first.get("doc"), dict) and "resps" in first):
            return text, None
        if is_batch_line(first):
            asked = read_requests(requests.expanduser()) if requests else []
            return text, read_batch(itertools.chain(asked, records), notify)
        if inspect_logs.is_json_log(first):
            records = inspect_logs.read_json_log(path, text, notify)
    if requests:
        raise TcrError(f"--requests goes with a batch's output, and {path} is not one")
    return text, records


def _row_responses(
    path: Path, records: Iterable[Record | BadRow], columns: Columns, notify: Notify
) -> Iterator[Response | BadRow]:
    completer, parser, thinking = RowCompleter(columns), RowParser(), 0
    for record in map(completer.complete, columns.checked(records)):
        row = parser.parse(record)
        if isinstance(row, Response) and isinstance(record, Generation):
            row = replace(row, repeat=record.repeat, cut_off=record.cut_off)
        if isinstance(row, Response) and not row.cut_off:
            thinking += ends_in_thinking(row.text)
        yield row
    if thinking:
        notify(
            f"warning: {thinking} responses in {path} end inside their thinking, most likely at "
            "the token limit. If you removed their thinking, leave out the prompt field too."
        )


def _with_out_of_tokens(verdict: Verdict | BadRow) -> Verdict | BadRow:
    """To run on after the answer loses nothing."""
    if isinstance(verdict, BadRow) or verdict.response.cut_off is None:
        return verdict
    stated = verdict.answer is not None and verdict.status != "incomplete"
    answered = stated or verdict.answer_correct
    return replace(verdict, out_of_tokens=verdict.response.cut_off and not answered)


def _run_verdicts(
    path: Path, text: str | None, notify: Notify, reader: str
) -> Iterator[Verdict | BadRow]:
    (name,) = _run_names([path])
    run = pool_run(path, name, judge_all=True, text=text, reader=reader)
    if not run.tasks:
        raise TcrError(run.skipped[0])
    tell_of_doubtful_scores(run)
    for notice in (*run.notices, *(f"Skipped: {reason}" for reason in run.skipped)):
        notify(notice)
    task_runs = sorted(run.tasks.values(), key=lambda task_run: task_run.samples[0].place.path.name)
    return (sample.verdict for t in task_runs for sample in t.samples if sample.verdict)
