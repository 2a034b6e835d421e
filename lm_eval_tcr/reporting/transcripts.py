"""The transcript browser's data: a small index, and texts in chunks that open on demand."""

import base64
import gzip
import json
import math
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any

from lm_eval_tcr.reporting.run_views import all_tasks, type_title
from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.runs.pooling import Run
from lm_eval_tcr.runs.samples import CHAIN, Sample

CHUNK_ROWS = 50


@dataclass(frozen=True)
class Transcripts:
    index: dict[str, Any]
    chunks: list[str]


def transcripts_of(runs: list[Run], metric: str | None) -> Transcripts:
    """A row is one problem, with one response from each run that has it."""
    tasks, words, rows, texts = all_tasks(runs), {None: 0}, [], []

    def word(text: Any) -> int:
        return words.setdefault(text, len(words))

    def cell(own: Sample, name: str, sign: int) -> list[Any]:
        value, kind = own.scores.get(name, math.nan), own.error_metric
        merit = sign * value if math.isfinite(value) else None
        return [word(own.status), word(kind and type_title(kind)), merit, own.scores.get(CHAIN)]

    for number, task in enumerate(tasks):
        logs = [run.tasks.get(task) for run in runs]
        clusters = [log.by_problem() if log else {} for log in logs]
        # One metric for all the runs, or a "fixed" could compare two different things.
        log = next(filter(None, logs))
        name = metric if metric and metric in log.metrics else log.usual_metric
        for problem in dict.fromkeys(problem for own in clusters for problem in own):
            groups = [own.get(problem, []) for own in clusters]
            for turn, samples in enumerate(zip_longest(*groups)):
                rows.append([number, *(own and cell(own, name, log.sign(name)) for own in samples)])
                first = next(filter(None, samples))
                label = first.label + f", response {turn + 1}" * (max(map(len, groups)) > 1)
                about = map(printable, (label, first.question, first.target))
                texts.append([*about, *(own and _response(own, name) for own in samples)])
    index = {
        "runs": [printable(run.name) for run in runs],
        "tasks": list(map(printable, tasks)),
        "words": [text and printable(text) for text in words],
        "chunkRows": CHUNK_ROWS,
        "rows": rows,
    }
    chunks = (texts[start : start + CHUNK_ROWS] for start in range(0, len(texts), CHUNK_ROWS))
    packed = (gzip.compress(json.dumps(chunk).encode(), 6, mtime=0) for chunk in chunks)
    return Transcripts(index, [base64.b64encode(data).decode() for data in packed])


def _response(own: Sample, metric: str) -> dict[str, Any]:
    text, start, triggers = own.text or "", 0, own.trace["triggers"] if own.trace else []
    if own.trace:
        # The trace also holds the thinking, which comes before the scored text.
        whole = own.trace["text"]
        if text not in whole:  # Thinking that was cut off, behind the prompt's opening marker.
            text = whole
        start = 0 if whole.startswith(text) else whole.rindex(text)
        text = whole[: start + len(text)]
    span = (start + own.error.start, start + own.error.end) if own.error else None
    marks = [(t["offset"], t["offset"] + len(t["after"])) for t in triggers]
    error = asdict(own.error) if own.error else {}
    return {
        "pieces": None if own.text is None else _pieces(text, span, marks),
        "answer": own.answer and printable(own.answer[:200]),
        "score": printable(f"{metric}: {own.scores[metric]:.4g}") if metric in own.scores else None,
        "error": {name: printable(str(value)) for name, value in error.items()},
        "stop": own.trace and printable(str(own.trace.get("stop_reason"))),
        "triggers": [
            {
                "entropy": round(t["entropy"], 3),
                "changed": t["before_id"] != t["after_id"],
                **{name: printable(t[name]) for name in ("before", "after")},
                **{name: list(map(printable, t[name])) for name in ("heads", "votes")},
            }
            for t in triggers
        ],
    }


def _pieces(text: str, span: tuple[int, int] | None, marks: list[tuple[int, int]]) -> list[Any]:
    """[text, in the error, trigger or -1]. Cut here, since a browser counts in other units."""
    owner = {place: number for number, mark in enumerate(marks) for place in range(*mark)}
    ends = {0, len(text), *(span or ()), *(end for mark in marks for end in mark)}
    cuts = sorted(end for end in ends if 0 <= end <= len(text))
    pieces = []
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        if span == (start, start):
            pieces.append(["", 1, -1])
        if start < end:
            wrong = span is not None and span[0] <= start < span[1]
            pieces.append([printable(text[start:end]), int(wrong), owner.get(start, -1)])
    return pieces
