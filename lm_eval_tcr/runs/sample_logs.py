"""Reads an evaluation's sample logs, and refuses one that is not whole."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import Evaluation, json_rows, log_date
from lm_eval_tcr.runs.records import Place
from lm_eval_tcr.runs.rows import RowParser

UNFILTERED = "none"
Row = dict[str, Any]
Rows = list[tuple[Place, Row]]


@dataclass
class SampleLog:
    """One task's rows in one file, by filter and in the file's order."""

    evaluation: Evaluation
    path: Path
    task: str
    filters: dict[str, Rows] = field(default_factory=lambda: defaultdict(list))


def read_logs(evaluation: Evaluation) -> list[SampleLog]:
    if not evaluation.logs:
        raise TcrError(
            f"{evaluation.path} has no samples_*.jsonl beside it. Run lm_eval with --log_samples."
        )
    logs = [log for name in evaluation.logs for log in _read_file(evaluation, name)]
    missing = set(evaluation.get("configs")) - {log.task for log in logs}
    if missing and not evaluation.one_log:
        raise TcrError(
            f"{evaluation.path} lists {min(missing)}, whose samples_*.jsonl is missing. The run "
            "may have been stopped while it wrote: repeat it, or name a single log."
        )
    for log in logs:
        _check_whole(log)
    return logs


def _read_file(evaluation: Evaluation, name: str) -> list[SampleLog]:
    """A file that lm-eval did not name may hold any tasks, as when logs are joined."""
    path, parser = evaluation.logs[name], RowParser()
    renamed = not log_date(path) and name not in evaluation.get("configs")
    logs: dict[str, SampleLog] = {}
    seen = set()
    for place, row in _samples(path, evaluation.text):
        task, filter_name = name, str(row.get("filter", UNFILTERED))
        if renamed and isinstance(named := doc_of(row).get("task"), str):
            with suppress(TcrError):
                task = parser.task(named).name
        key = (task, filter_name, json.dumps([row.get("doc_id"), row["doc"], row["resps"]]))
        if "doc_id" not in row or key not in seen:
            seen.add(key)
            log = logs.setdefault(task, SampleLog(evaluation, path, task))
            log.filters[filter_name].append((place, row))
    return list(logs.values()) or [SampleLog(evaluation, path, name)]


def doc_of(row: Row) -> Row:
    return row["doc"] if isinstance(row["doc"], dict) else {}


def _samples(path: Path, text: str | None) -> Iterator[tuple[Place, Row]]:
    for line, value in json_rows(path, text):
        for item, row in enumerate(value if isinstance(value, list) else [value], 1):
            if isinstance(row, dict) and {"results", "configs"} <= row.keys():
                raise TcrError(
                    f"{path} holds lm-eval's totals under another name. Name its "
                    "samples_*.jsonl, which --log_samples writes, or their folder."
                )
            if not (isinstance(row, dict) and "doc" in row and isinstance(row.get("resps"), list)):
                raise TcrError(
                    f"{path}, line {line}: not one of lm-eval's samples, with doc and resps."
                )
            yield Place(path, line, item), row


def _check_whole(log: SampleLog) -> None:
    counts = [len(rows) for rows in log.filters.values()]
    stated = log.evaluation.get("n-samples", log.task).get("effective")
    wanted = max([*counts, stated if isinstance(stated, int) else 1])
    named = {key.partition(",")[2] for key in log.evaluation.get("results", log.task)} - {""}
    if (fewest := min(counts) if counts and named <= log.filters.keys() else 0) < wanted:
        raise TcrError(
            f"{log.path} is incomplete: it has {fewest} of {wanted} problems. If the run was "
            "stopped while it wrote, repeat it."
        )
