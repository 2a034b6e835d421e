"""Judges a log of our tasks again, since lm-eval scores one repeat and keeps no error's place.

Scores under a user's filter, or of a task version with other problems, are taken from the log.
"""

from dataclasses import replace

from lm_eval_tcr.alignment.claims.reader import FALSE_EQUATION
from lm_eval_tcr.alignment.scores import scores_of, split_version
from lm_eval_tcr.alignment.thinking import ends_in_thinking, left_open, with_opening
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.judging import RowParser, Verdict, judge, read_question
from lm_eval_tcr.runs.logs.loading import Lines, SampleLog, logged_samples
from lm_eval_tcr.runs.logs.traces import Trace, trace_line
from lm_eval_tcr.runs.run import ANSWER, OUT_OF_TOKENS, Notify, Sample, hop_task
from lm_eval_tcr.storage.lm_eval_logs import UNFILTERED, SampleLine
from lm_eval_tcr.storage.records import BadRow, Record
from lm_eval_tcr.storage.traces import TraceLine


def logged_reader(log: SampleLog) -> str:
    """The one that scored the log, so that its numbers stay as they were published."""
    version = log.evaluation.results.versions.get(log.task)
    return "any" if version is None else split_version(version)[1]


def scored_samples(
    log: SampleLog,
    filter_name: str,
    trace: Trace | None,
    notify: Notify,
    *,
    judge_all: bool,
    reader: str,
) -> list[Sample]:
    """With `judge_all`, each response gets a verdict even where the logged scores would stand."""
    task, lines = log.task, log.lines[filter_name]
    logged = logged_samples(log, filter_name, notify)
    obstacle = _why_scores_stand(log, filter_name, logged)
    if obstacle and not judge_all:
        if any(sample.status for sample in logged):
            notify(f"{task} {obstacle}, so its scores are as logged, with no marks.")
        for sample in logged:
            sample.trace = trace_line(trace, task, sample)
            _settle_out_of_tokens(sample)
        return logged
    if obstacle:
        notify(
            f"{task} {obstacle}. Its raw responses are scored here, so the counts may differ from "
            "the log's scores, which tcr compare and tcr report use."
        )
    samples = _every_repeat(task, lines, logged, notify)
    for sample in samples:
        sample.trace = trace_line(trace, task, sample)
    # A log that counts this had its thinking marked as the run went.
    if not any(OUT_OF_TOKENS in line.extra_fields for _, line in lines):
        _mark_cut_off_thinking(log, samples, notify)
    elif log.evaluation.config.use_cache:
        _warn_of_an_older_cache(log, lines, samples, notify)
    parser, line_at = RowParser(), dict(lines)
    for sample in samples:
        _judge(sample, line_at[sample.place], parser, reader)
        # A score on part of a log would mislead. `tcr align` names each such line instead.
        if isinstance(sample.verdict, BadRow) and not judge_all:
            raise TcrError(str(sample.verdict))
        _settle_out_of_tokens(sample)
    if not obstacle:
        cause = "this release" if reader == logged_reader(log) else f"reader={reader}"
        _tell_of_changes(task, cause, logged, samples, notify)
    return samples


def why_unjudgeable(log: SampleLog) -> str | None:
    """None if some line names a task that this package can judge."""
    advice, parser = "only logs of lm_eval_tcr's tasks can be read", RowParser()
    names = (line.doc_fields.get("task") for lines in log.lines.values() for _, line in lines)
    for name in dict.fromkeys(name for name in names if isinstance(name, str)):
        try:
            parser.task(name)
            return None
        except TcrError as error:
            advice = str(error)
    return f"{log.path} is a log of {log.task}: {advice}"


def _why_scores_stand(log: SampleLog, filter_name: str, logged: list[Sample]) -> str | None:
    """Why judging again would not measure what the log measured, as the words after the task."""
    family, _ = hop_task(log.task) or (None, 0)
    if family is None and log.task != BIG_GSM:
        return "is no task of ours, or is not on TCR_TASK_PATH"
    if filter_name != UNFILTERED:
        return f"has the filter {filter_name}"
    if any(sample.text is None for sample in logged):
        return "has a response that is not text"
    if family is None:
        return None
    version = log.evaluation.results.versions.get(log.task, family.version)
    for sample, (_, line) in zip(logged, log.lines[filter_name], strict=True):
        problem = read_question(family, sample.question)
        # A version also changes with a comment in the family's files.
        if split_version(version)[0] != family.version and (
            problem is None or problem.solution != line.doc_fields.get("solution")
        ):
            return f"is of version {version}, which has other problems or solutions"
        if problem is None:
            return "has a question that can't be read back"
    return None


def _every_repeat(task: str, lines: Lines, logged: list[Sample], notify: Notify) -> list[Sample]:
    """As many for each problem. With several processes, lm-eval asks a last one again to pad."""
    counts = [len(line.texts) for _, line in lines]
    count = min(filter(None, counts), default=1)
    if max(counts) > count:
        notify(f"{task}: responses past a problem's first {count} are padding, and are left out.")
    samples = []
    for first, (_, line) in zip(logged, lines, strict=True):
        # Judging can't tell this score, and lm-eval logs it for the first repeat alone.
        kept = {name: value for name, value in first.scores.items() if name == OUT_OF_TOKENS}
        for repeat, text in enumerate(line.texts[:count] or [None] * count):
            samples.append(replace(first, repeat=repeat, text=text, scores={} if repeat else kept))
    return samples


def _mark_cut_off_thinking(log: SampleLog, samples: list[Sample], notify: Notify) -> None:
    """Where the prompt opened the thinking, a response that never closes it has no answer."""
    config = log.evaluation.config
    if config.tcr.get("guided"):  # Its template leaves no room to think.
        return
    end_token = config.model_args.get("think_end_token")
    opened = [sample for sample in samples if sample.text is not None and left_open(sample.prompt)]
    if end_token is not None:
        # The back end removed finished thinking, so only a trace can tell which did finish.
        if untraced := sum(not sample.trace for sample in opened):
            notify(
                f"warning: {log.task} ran with think_end_token and no trace, so in {untraced} "
                "responses thinking that was cut off can't be told from an answer. Repeat the run."
            )
        opened = [s for s in opened if s.trace and not _has_token(s.trace, str(end_token))]
    for sample in opened:
        sample.text = with_opening(sample.prompt, sample.text or "")
    if end_token is None and opened and all(ends_in_thinking(s.text or "") for s in opened):
        notify(
            f"warning: no response of {log.task} closes the thinking that its prompt opened, so "
            "none has an answer. If the back end removed the closing marker, repeat the run."
        )


def _warn_of_an_older_cache(
    log: SampleLog, lines: Lines, samples: list[Sample], notify: Notify
) -> None:
    """Such a cache holds bare text, and so leaves `out_of_tokens` without a value."""
    thinks = "think_end_token" in log.evaluation.config.model_args
    thinks = thinks or any(left_open(sample.prompt) for sample in samples)
    unknown = sum(line.extra_fields.get(OUT_OF_TOKENS) not in (0, 1) for _, line in lines)
    if thinks and unknown:
        notify(
            f"warning: {unknown} responses of {log.task} may come from a cache that doesn't record "
            "whether their thinking ended, so cut-off thinking may count as an answer. Repeat the "
            "run with a new --use_cache."
        )


def _has_token(line: TraceLine, token: str) -> bool:
    """`token` is an id or a text."""
    return token in map(str, line.tokens) if token.isdigit() else token in line.text


def _judge(sample: Sample, line: SampleLine, parser: RowParser, reader: str) -> None:
    doc = line.doc_fields
    row = {"task": doc.get("task"), "question": doc.get("question"), "response": sample.text}
    target = doc.get("answer") if line.target is None else line.target
    for name, value in (("target", target), ("id", doc.get("id", line.doc_id))):
        row[name] = None if value is None else str(value)
    response = parser.parse(Record(sample.place, row), sample.repeat)
    if not isinstance(response, BadRow):
        response = replace(response, prompt=sample.prompt)
    verdict = sample.verdict = response if isinstance(response, BadRow) else judge(response, reader)
    if isinstance(verdict, BadRow):
        return
    sample.answer, sample.error = verdict.answer, verdict.error
    problem, alignment = verdict.problem, verdict.alignment
    sample.retracted = alignment.retracted if alignment else None
    if problem is None or alignment is None:
        sample.scores = {ANSWER: float(verdict.answer_correct)} | sample.scores
        if alignment and verdict.task == BIG_GSM:
            sample.scores[FALSE_EQUATION] = float(alignment.error is not None)
        return
    sample.scores = scores_of(problem, alignment) | sample.scores
    if alignment.reader == "claims":  # Its route may lack our hops.
        sample.last_hop = alignment.hops_right or None
    elif alignment.error and alignment.hops_right < problem.hops:
        sample.last_hop = alignment.error.hop
    elif alignment.error or alignment.status == "correct":
        sample.last_hop = problem.hops + 1
    else:
        sample.last_hop = alignment.hops_right or None


def _settle_out_of_tokens(sample: Sample) -> None:
    """The log's word holds, or else the trace's. To run on after the answer loses nothing."""
    if sample.out_of_tokens is None and sample.trace:
        finished = bool(sample.verdict or sample.status) and sample.status != "incomplete"
        stated = finished and bool(sample.answer) and not sample.unanswered
        answered = stated or sample.scores.get(ANSWER) == 1
        sample.scores[OUT_OF_TOKENS] = float(sample.trace.stop_reason == "length" and not answered)
    if isinstance(sample.verdict, Verdict):
        sample.verdict = replace(sample.verdict, out_of_tokens=sample.out_of_tokens)


def _tell_of_changes(
    task: str, cause: str, logged: list[Sample], samples: list[Sample], notify: Notify
) -> None:
    repeats = len(samples) // len(logged)
    changed = sum(
        any(
            abs(judged.scores.get(name, 0) - value) > 0
            for name, value in first.scores.items()
            if name != OUT_OF_TOKENS
        )
        for first, judged in zip(logged, samples[::repeats], strict=True)
    )
    if changed:
        notify(f"{task}: {cause} scores {changed} responses otherwise than the log does.")
    if repeats > 1:
        notify(f"{task}: all {repeats} repeats count here, while lm-eval's table has the first.")
