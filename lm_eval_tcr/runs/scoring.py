"""Scores a log of our tasks again, since lm-eval scores one repeat and keeps no error's place."""

from collections.abc import Callable
from dataclasses import replace

from lm_eval_tcr.alignment.scores import scores_of
from lm_eval_tcr.alignment.thinking import ends_in_thinking, left_open, with_opening
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.records import BadRow, Record
from lm_eval_tcr.runs.rows import RowParser
from lm_eval_tcr.runs.sample_logs import UNFILTERED, Rows, SampleLog, doc_of
from lm_eval_tcr.runs.samples import ANSWER, OUT_OF_TOKENS, Sample, hop_task, logged_samples
from lm_eval_tcr.runs.traces import Trace, trace_row
from lm_eval_tcr.runs.verdicts import Verdict, judge, read_question

Notify = Callable[[str], None]


def why_foreign(log: SampleLog) -> str | None:
    """None if some row names a task that this package can score."""
    advice, parser = "only logs of lm_eval_tcr's tasks can be read", RowParser()
    named = (doc_of(row).get("task") for rows in log.filters.values() for _, row in rows)
    for name in dict.fromkeys(name for name in named if isinstance(name, str)):
        try:
            parser.task(name)
            return None
        except TcrError as error:
            advice = str(error)
    return f"{log.path} is a log of {log.task}: {advice}"


def scored_samples(
    log: SampleLog, filter_name: str, trace: Trace | None, notice: Notify, *, raw: bool
) -> list[Sample]:
    """With `raw`, each response gets a verdict even where the log's scores would stand."""
    task, rows = log.task, log.filters[filter_name]
    samples = logged = logged_samples(log, filter_name, notice)
    reason = _why_as_logged(log, filter_name, logged)
    if reason and raw:
        notice(
            f"{task} {reason}. Its raw responses are scored here, so the counts may differ from "
            "the log's scores, which tcr compare and tcr report use."
        )
    elif reason and any(own.status for own in logged):
        notice(f"{task} {reason}, so its scores are as logged, with no marks.")
    again = raw or not reason
    if again:
        samples = _repeats(task, rows, logged, notice)
    for own in samples:
        own.trace = trace_row(trace, task, own)
    if again:
        if not any(OUT_OF_TOKENS in row for _, row in rows):  # Else it was done as the run went.
            _mark_cut_off_thinking(log, samples, notice)
        _score(rows, samples)
        # A score on part of a log would mislead. `tcr align` names each such row instead.
        if not raw and (bad := [own.verdict for own in samples if isinstance(own.verdict, BadRow)]):
            raise TcrError(str(bad[0]))
    for own in samples:
        own.settle_out_of_tokens()
    if not reason:
        _tell_of_changes(task, logged, samples, notice)
    return samples


def _why_as_logged(log: SampleLog, filter_name: str, logged: list[Sample]) -> str | None:
    family, _ = hop_task(log.task) or (None, 0)
    if family is None and log.task != BIG_GSM:
        return "is no task of ours, or is not on TCR_TASK_PATH"
    if filter_name != UNFILTERED:
        return f"has the filter {filter_name}"
    if any(own.text is None for own in logged):
        return "has a response that is not text"
    if family is None:
        return None
    version = log.evaluation.get("versions").get(log.task, family.version)
    for own, (_, row) in zip(logged, log.filters[filter_name], strict=True):
        problem = read_question(family, own.question)
        # A version also changes with a comment in the family's files.
        if version != family.version and (
            problem is None or problem.solution != doc_of(row).get("solution")
        ):
            return f"is of version {version}, which has other problems or solutions"
        if problem is None:
            return "has a question that can't be read back"
    return None


def _repeats(task: str, rows: Rows, logged: list[Sample], notice: Notify) -> list[Sample]:
    """As many for each problem. With several processes, lm-eval asks a last one again to pad."""
    given = [row["resps"][0] if len(row["resps"]) == 1 else None for _, row in rows]
    texts = [own if isinstance(own, list) else [] for own in given]
    count = min(filter(None, map(len, texts)), default=1)
    if any(len(own) > count for own in texts):
        notice(f"{task}: responses past a problem's first {count} are padding, and are left out.")
    return [
        replace(
            first,
            repeat=repeat,
            text=text if isinstance(text, str) else None,
            scores={k: v for k, v in first.scores.items() if k == OUT_OF_TOKENS and not repeat},
        )
        for first, own in zip(logged, texts, strict=True)
        for repeat, text in enumerate(own[:count] or [None] * count)
    ]


def _mark_cut_off_thinking(log: SampleLog, samples: list[Sample], notice: Notify) -> None:
    """Where the prompt opened the thinking, a response that never closes it has no answer."""
    if log.evaluation.get("config", "tcr").get("guided"):  # Its template leaves no room to think.
        return
    end_token = log.evaluation.model_args.get("think_end_token")
    opened = [own for own in samples if own.text is not None and left_open(own.prompt)]
    if end_token is not None:
        # The back end removed finished thinking, so only a trace can tell which did finish.
        if unknown := sum(not own.trace for own in opened):
            notice(
                f"warning: {log.task} ran with think_end_token and no trace, so in {unknown} "
                "responses thinking that was cut off can't be told from an answer. Repeat the run."
            )
        opened = [own for own in opened if own.trace and not _has_token(own.trace, end_token)]
    for own in opened:
        own.text = with_opening(own.prompt, own.text or "")
    if end_token is None and opened and all(ends_in_thinking(own.text or "") for own in opened):
        notice(
            f"warning: no response of {log.task} closes the thinking that its prompt opened, so "
            "none has an answer. If the back end removed the closing marker, repeat the run."
        )


def _has_token(trace_row: dict[str, object], token: object) -> bool:
    tokens = trace_row.get("tokens")
    in_tokens = isinstance(tokens, list) and str(token) in map(str, tokens)
    return in_tokens or (not str(token).isdigit() and str(token) in str(trace_row["text"]))


def _score(rows: Rows, samples: list[Sample]) -> None:
    parser, repeats = RowParser(), len(samples) // len(rows)
    for index, own in enumerate(samples):
        place, row = rows[index // repeats]
        doc = doc_of(row)
        target, label = row.get("target", doc.get("answer")), doc.get("id", row.get("doc_id"))
        fields = {"task": doc.get("task"), "question": doc.get("question"), "response": own.text}
        fields |= {k: str(v) for k, v in (("target", target), ("id", label)) if v is not None}
        response = parser.parse(Record(place, fields), own.repeat)
        own.verdict = response if isinstance(response, BadRow) else judge(response)
        if isinstance(own.verdict, Verdict):
            _take(own, own.verdict)


def _take(sample: Sample, verdict: Verdict) -> None:
    sample.answer, sample.error = verdict.answer, verdict.error
    problem, found = verdict.problem, verdict.alignment
    if problem is None or found is None:
        sample.scores = {ANSWER: float(verdict.answer_correct)} | sample.scores
        return
    sample.scores = scores_of(problem.family, found) | sample.scores
    sample.reach = found.hops_right or None
    if found.error and found.hops_right < problem.hops:
        sample.reach = found.error.hop
    elif found.error or found.status == "correct":
        sample.reach = problem.hops + 1


def _tell_of_changes(
    task: str, logged: list[Sample], samples: list[Sample], notice: Notify
) -> None:
    repeats = len(samples) // len(logged)
    changed = sum(
        any(
            abs(again.scores.get(name, 0) - value) > 0
            for name, value in first.scores.items()
            if name != OUT_OF_TOKENS
        )
        for first, again in zip(logged, samples[::repeats], strict=True)
    )
    if changed:
        notice(f"{task}: this release scores {changed} responses otherwise than the log does.")
    if repeats > 1:
        notice(f"{task}: all {repeats} repeats count here, while lm-eval's table has the first.")
