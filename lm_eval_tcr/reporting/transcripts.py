"""The data of the page's transcript browser: a small index, and texts that open on demand.

`page_parts/browser.js` reads it. Rows are lists and not objects, to keep the page small.
"""

import base64
import gzip
import json
import math
from dataclasses import asdict
from itertools import zip_longest
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from lm_eval_tcr.alignment import FirstError
from lm_eval_tcr.reporting.sections import type_title
from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.runs.run import CHAIN, Run, Sample, hop_task, tasks_of

CHUNK_ROWS = 50
Span = tuple[int, int]
# A part of a response: its text, 1 if it is in the error, and its trigger's number or -1.
Piece = tuple[str, int, int]
Printable = Annotated[str, BeforeValidator(printable)]


class Transcripts(BaseModel):
    """Its dump is the index.

    A row there has its number in `tasks`, its problem's id, its turn among that problem's responses
    (0 if it is the only one), and a cell for each run, with numbers in `words` and scores.
    """

    runs: list[Printable]
    tasks: list[Printable]
    families: list[Printable | None]  # of each task
    words: list[Printable | None]
    rows: list[list[Any]]
    has_turns: bool = Field(exclude=True)
    has_triggers: bool = Field(exclude=True)
    chunk_rows: int = Field(default=CHUNK_ROWS, serialization_alias="chunkRows")
    chunks: list[str] = Field(exclude=True)


class _Trigger(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    entropy: Annotated[float, AfterValidator(lambda nats: round(nats, 3))]
    changed: bool
    before: Printable
    after: Printable
    heads: list[Printable]
    votes: list[Printable]


class _Response(BaseModel):
    pieces: list[Piece] | None
    answer: Printable | None
    score: Printable | None
    error: dict[str, Printable]
    retracted: dict[str, Printable]
    stop: Printable | None
    focus: Printable | None
    stood_aside: bool
    triggers: list[_Trigger]


def transcripts_of(runs: list[Run], metric: str | None) -> Transcripts:
    """A row is one problem, with one response from each run that has it."""
    tasks, words, rows, texts = tasks_of(runs), {None: 0}, [], []

    def word_number(text: Any) -> int:
        return words.setdefault(text, len(words))

    def cell(sample: Sample, name: str, sign: int) -> list[Any]:
        value, error = sample.scores.get(name, math.nan), sample.error_metric
        merit = sign * value if math.isfinite(value) else None
        status, error_type = word_number(sample.status), word_number(error and type_title(error))
        reader = word_number(sample.reader or ("neither" if sample.verdict else None))
        return [status, error_type, reader, merit, sample.scores.get(CHAIN)]

    for number, task in enumerate(tasks):
        task_runs = [run.tasks.get(task) for run in runs]
        groups = [task_run.by_problem() if task_run else {} for task_run in task_runs]
        # One metric for all the runs, or a "fixed" could compare two different things.
        leading = next(filter(None, task_runs))
        name = leading.main_metric(metric)
        for problem in dict.fromkeys(problem for group in groups for problem in group):
            turns = list(zip_longest(*(group.get(problem, []) for group in groups)))
            for turn, samples in enumerate(turns, 1):
                first = next(filter(None, samples))
                label = first.label if first.label.startswith(task) else f"{task}/{first.label}"
                cells = (s and cell(s, name, leading.sign(name)) for s in samples)
                rows.append([number, printable(label), turn * (len(turns) > 1), *cells])
                heading = map(printable, (first.question, first.target))
                texts.append([*heading, *(s and _response(s, name) for s in samples)])
    traces = (s.trace for run in runs for task_run in run.tasks.values() for s in task_run.samples)
    return Transcripts(
        runs=[run.name for run in runs],
        tasks=tasks,
        families=[parsed[0].name if (parsed := hop_task(task)) else None for task in tasks],
        words=list(words),
        rows=rows,
        has_turns=any(row[2] for row in rows),
        has_triggers=any(trace and trace.triggers for trace in traces),
        chunks=[_packed(texts[at : at + CHUNK_ROWS]) for at in range(0, len(texts), CHUNK_ROWS)],
    )


def _packed(rows: list[list[Any]]) -> str:
    data = json.dumps(rows, default=_Response.model_dump).encode()
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def _response(sample: Sample, metric: str) -> _Response:
    text, start, trace, error = sample.text or "", 0, sample.trace, sample.error
    triggers = trace.triggers if trace else []
    if trace:
        # The trace also holds the thinking, which comes before the scored text.
        if text not in trace.text:  # Thinking that was cut off, behind the prompt's opening marker.
            text = trace.text
        start = 0 if trace.text.startswith(text) else trace.text.rindex(text)
        text = trace.text[: start + len(text)]
    span = (start + error.start, start + error.end) if error else None
    marks = [(trigger.offset, trigger.offset + len(trigger.after)) for trigger in triggers]
    score = sample.scores.get(metric)
    return _Response(
        pieces=None if sample.text is None else _pieces(text, span, marks),
        answer=sample.answer and sample.answer[:200],
        score=None if score is None else f"{metric}: {score:.4g}",
        error=_fields(error),
        retracted=_fields(sample.retracted),
        stop=trace.stop_reason if trace else None,
        focus=str(trace.focus) if trace and trace.focus else None,
        stood_aside=bool(trace and trace.focus and trace.focus.stood_aside),
        triggers=list(map(_Trigger.model_validate, triggers)),
    )


def _fields(error: FirstError | None) -> dict[str, str]:
    fields = asdict(error) if error else {}
    return {name: str(value) for name, value in fields.items() if value is not None}


def _pieces(text: str, span: Span | None, marks: list[Span]) -> list[Piece]:
    """The text is cut here, since a browser counts its characters in other units."""
    trigger_at = {place: number for number, mark in enumerate(marks) for place in range(*mark)}
    ends = {0, len(text), *(span or ()), *(end for mark in marks for end in mark)}
    cuts = sorted(end for end in ends if 0 <= end <= len(text))
    pieces = []
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        if span == (start, start):
            pieces.append(("", 1, -1))
        if start < end:
            wrong = span is not None and span[0] <= start < span[1]
            pieces.append((printable(text[start:end]), int(wrong), trigger_at.get(start, -1)))
    return pieces
