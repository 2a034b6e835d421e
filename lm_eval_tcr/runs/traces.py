"""Finds a run's trace, once it is shown to be that run's own, and each response's row in it."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from lm_eval_tcr.alignment.thinking import left_open
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import DEPTH, Evaluation, json_rows
from lm_eval_tcr.runs.sample_logs import Row
from lm_eval_tcr.runs.samples import Sample

TRACE_FORMAT = 1
_TRIGGER_FIELDS = {
    "offset",
    "entropy",
    "heads",
    "votes",
    "before",
    "after",
    "before_id",
    "after_id",
}
Trace = dict[tuple[Any, ...], Row]  # by task, doc_hash and repeat


def read_trace(evaluation: Evaluation, notice: Callable[[str], None]) -> Trace | None:
    named = evaluation.model_args.get("trace")
    if not isinstance(named, str):
        return None
    # A folder may have been moved, and a later run may have written over its trace.
    name, fault = PureWindowsPath(named).name, "is not found"
    places = [folder / name for folder in list(evaluation.path.resolve().parents)[: DEPTH - 1]]
    for path in filter(Path.is_file, [*places, Path(named)]):
        try:
            rows = _rows(path)
            _check_owner(evaluation, rows)
        except TcrError as error:
            fault = f"can't be used ({error})"
            continue
        return {(row.get("task"), row.get("doc_hash"), row.get("repeat")): row for row in rows}
    notice(f"The trace {name} {fault}, so no intervention is shown.")
    return None


def trace_row(trace: Trace | None, task: str, sample: Sample) -> Row | None:
    row = trace.get((task, sample.doc_hash, sample.repeat)) if trace else None
    if row is None or sample.text is None:
        return None
    # A log puts an opening marker before thinking that was cut off, and a trace doesn't.
    written = sample.text.removeprefix(left_open(sample.prompt) or "<think>")
    return row if written in row["text"] else None


def _rows(path: Path) -> list[Row]:
    rows = []
    for line, row in json_rows(path):
        if not isinstance(row, dict) or row.get("format") != TRACE_FORMAT:
            raise TcrError(f"line {line} is not of format {TRACE_FORMAT}")
        triggers = row.get("triggers")
        if not (
            isinstance(row.get("text"), str)
            and isinstance(triggers, list)
            and all(isinstance(own, dict) and own.keys() >= _TRIGGER_FIELDS for own in triggers)
        ):
            raise TcrError(f"line {line} is damaged")
        rows.append(row)
    return rows


def _check_owner(evaluation: Evaluation, rows: list[Row]) -> None:
    counts = evaluation.get("config", "tcr")
    triggers = sum(len(row["triggers"]) for row in rows)
    counted = (counts.get("responses"), counts.get("triggers"))
    # Responses that lm-eval's cache serves are in the trace, but not in the counts.
    miscounted = not evaluation.get("config").get("use_cache") and counted != (len(rows), triggers)
    if miscounted or (counts.get("run") and any(row.get("run") != counts["run"] for row in rows)):
        raise TcrError("it is another run's")
