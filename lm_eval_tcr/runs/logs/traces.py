"""Finds an evaluation's trace, and each response's line in it."""

from pathlib import Path, PureWindowsPath

from lm_eval_tcr.alignment.thinking import left_open
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.logs.finding import DEPTH, Evaluation
from lm_eval_tcr.runs.run import Notify, Sample
from lm_eval_tcr.storage.formats import FormatError
from lm_eval_tcr.storage.records import json_values
from lm_eval_tcr.storage.traces import TraceLine

Trace = dict[tuple[str | None, str, int], TraceLine]  # by task, doc_hash and repeat


def find_trace(evaluation: Evaluation, notify: Notify) -> Trace | None:
    given = evaluation.config.model_args.get("trace")
    if not isinstance(given, str):
        return None
    # A folder may have been moved, and a later run may have written over its trace.
    name, fault = PureWindowsPath(given).name, "is not found"
    places = [folder / name for folder in list(evaluation.path.resolve().parents)[: DEPTH - 1]]
    for path in filter(Path.is_file, [*places, Path(given)]):
        try:
            lines = _read_lines(path)
            _check_same_run(evaluation, lines)
        except TcrError as error:
            fault = f"can't be used ({error})"
            continue
        return {(line.task, line.doc_hash, line.repeat): line for line in lines}
    notify(f"The trace {name} {fault}, so no intervention is shown.")
    return None


def trace_line(trace: Trace | None, task: str, sample: Sample) -> TraceLine | None:
    line = trace.get((task, sample.doc_hash, sample.repeat)) if trace else None
    if line is None or sample.text is None:
        return None
    # A log puts an opening marker before thinking that was cut off, and a trace doesn't.
    written = sample.text.removeprefix(left_open(sample.prompt) or "<think>")
    return line if written in line.text else None


def _read_lines(path: Path) -> list[TraceLine]:
    lines = []
    for number, value in json_values(path):
        try:
            lines.append(TraceLine.from_json(value))
        except FormatError as error:
            raise TcrError(f"line {number}: {error}") from None
    return lines


def _check_same_run(evaluation: Evaluation, lines: list[TraceLine]) -> None:
    recorded = evaluation.config.tcr
    counts = (len(lines), sum(len(line.triggers) for line in lines))
    same_counts = counts == (recorded.get("responses"), recorded.get("triggers"))
    same_hash = not recorded.get("run") or all(line.run == recorded["run"] for line in lines)
    # Responses that lm-eval's cache serves are in the trace, but not in the counts.
    if not same_hash or not (same_counts or evaluation.config.use_cache):
        raise TcrError("it is another run's")
