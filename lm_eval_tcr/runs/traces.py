"""Joins a run's trace to its responses, once it is shown to be that run's own."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.evaluations import DEPTH, Evaluation, json_rows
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
Rows = list[dict[str, Any]]


def attach_trace(
    evaluation: Evaluation, tasks: dict[str, list[Sample]], notice: Callable[[str], None]
) -> None:
    named = evaluation.model_args.get("trace")
    if not isinstance(named, str):
        return
    # A folder may have been moved, and a later run may have written over its trace.
    name, fault = PureWindowsPath(named).name, "is not found"
    places = [folder / name for folder in list(evaluation.path.resolve().parents)[: DEPTH - 1]]
    for path in filter(Path.is_file, [*places, Path(named)]):
        try:
            pairs = _matched(evaluation, _rows(path), tasks)
        except TcrError as error:
            fault = f"can't be used ({error})"
            continue
        for sample, row in pairs:
            sample.trace = row
        if lacking := sum(map(len, tasks.values())) - len(pairs):
            notice(f"The trace {name} lacks {lacking} responses, which show no interventions.")
        return
    notice(f"The trace {name} {fault}, so no intervention is shown.")


def _rows(path: Path) -> Rows:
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


def _matched(
    evaluation: Evaluation, rows: Rows, tasks: dict[str, list[Sample]]
) -> list[tuple[Sample, dict[str, Any]]]:
    counts, pairs = evaluation.get("config", "tcr"), []
    triggers = sum(len(row["triggers"]) for row in rows)
    counted = (counts.get("responses"), counts.get("triggers"))
    # Responses that lm-eval's cache serves are in the trace, but not in the counts.
    miscounted = not evaluation.get("config").get("use_cache") and counted != (len(rows), triggers)
    if miscounted or (counts.get("run") and any(row.get("run") != counts["run"] for row in rows)):
        raise TcrError("it is another run's")
    by_request = {(row.get("task"), row.get("doc_hash"), row.get("repeat")): row for row in rows}
    for task, samples in tasks.items():
        for sample in samples:
            row = by_request.get((task, sample.doc_hash, sample.repeat))
            if row and sample.text is not None and sample.text in row["text"]:
                pairs.append((sample, row))
    return pairs
