"""Makes a `Run` of single verdicts, such as those of a user's file of rows."""

from collections.abc import Iterable

from lm_eval_tcr.alignment.scores import scores_of
from lm_eval_tcr.runs.judging import Verdict
from lm_eval_tcr.runs.run import ANSWER, OUT_OF_TOKENS, Run, Sample, TaskRun
from lm_eval_tcr.storage.lm_eval_logs import UNFILTERED
from lm_eval_tcr.storage.records import BadRow


def add_rows(run: Run, verdicts: Iterable[Verdict | BadRow], reader: str) -> None:
    """Each goes under its question's hop count, even where its row names only the family."""
    for verdict in verdicts:
        if isinstance(verdict, BadRow):
            run.skipped.append(str(verdict))
            continue
        task = verdict.problem.task if verdict.problem else verdict.task
        task_run = run.tasks.setdefault(
            task, TaskRun(UNFILTERED, [UNFILTERED], {}, {}, reader=reader)
        )
        task_run.samples.append(_sample(verdict))


def _sample(verdict: Verdict) -> Sample:
    response, problem = verdict.response, verdict.problem
    scores = {ANSWER: float(verdict.answer_correct)}
    if problem and verdict.alignment:
        scores = scores_of(problem, verdict.alignment)
    if verdict.out_of_tokens is not None:
        scores[OUT_OF_TOKENS] = float(verdict.out_of_tokens)
    return Sample(
        place=response.place,
        problem=response.question,
        doc_hash="",
        label=response.id or str(response.place.line),
        repeat=response.repeat,
        prompt="",
        prompt_hash="",
        question=response.question,
        target=verdict.target,
        text=response.text,
        answer=verdict.answer,
        scores=scores,
        error=verdict.error,
        verdict=verdict,
    )
