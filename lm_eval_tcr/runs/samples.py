"""A response of a run, with the scores that lm-eval logged for it."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from lm_eval_tcr.alignment import FirstError
from lm_eval_tcr.alignment.scores import STATUS_METRICS
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, parse_task
from lm_eval_tcr.runs.evaluations import Evaluation
from lm_eval_tcr.runs.records import BadRow, Place
from lm_eval_tcr.runs.sample_logs import Row, SampleLog, doc_of
from lm_eval_tcr.runs.verdicts import Verdict

ANSWER, CHAIN, OUT_OF_TOKENS = "exact_match", "chain_correct", "out_of_tokens"
ERROR_PREFIX = "err_"
_NO_MATCH = "[invalid]"  # what lm-eval's regex filters give
# A log-likelihood is logged under the first, and --predict_only logs the second.
_NEVER_MEANS = ("perplexity", "bypass")


@dataclass
class Sample:
    """One response. Those with the same `problem` form a cluster."""

    place: Place
    problem: str
    doc_hash: str
    label: str
    repeat: int
    prompt: str
    prompt_hash: str
    question: str
    target: str
    text: str | None  # None where the model only scored given texts
    answer: str | None
    scores: dict[str, float]
    error: FirstError | None = None
    # The last hop at which it was seen to be right or wrong; one past the last for the ending.
    reach: int | None = None
    trace: Row | None = field(default=None, repr=False)
    verdict: Verdict | BadRow | None = field(default=None, repr=False)  # if it was scored again

    @property
    def status(self) -> str | None:
        if not set(STATUS_METRICS.values()) <= self.scores.keys():
            return None
        return next((s for s, name in STATUS_METRICS.items() if self.scores[name] >= 0.5), "error")

    @property
    def error_metric(self) -> str | None:
        named = (name for name, value in self.scores.items() if value >= 0.5)
        return next((name for name in named if name.startswith(ERROR_PREFIX)), None)

    @property
    def out_of_tokens(self) -> bool | None:
        """Whether it reached its token limit without stating an answer; None if nothing tells."""
        value = self.scores.get(OUT_OF_TOKENS, math.nan)
        return None if math.isnan(value) else value >= 0.5

    def settle_out_of_tokens(self) -> None:
        """The log's word holds, or else the trace's. To run on after the answer loses nothing."""
        if self.out_of_tokens is None and self.trace:
            finished = bool(self.verdict or self.status) and self.status != "incomplete"
            stated = finished and bool(self.answer) and not self.unanswered
            answered = stated or self.scores.get(ANSWER) == 1
            at_limit = self.trace.get("stop_reason") == "length"
            self.scores[OUT_OF_TOKENS] = float(at_limit and not answered)
        if isinstance(self.verdict, Verdict):
            self.verdict = replace(self.verdict, out_of_tokens=self.out_of_tokens)

    @property
    def unanswered(self) -> bool:
        return self.answer == _NO_MATCH


def hop_task(task: str) -> tuple[Family, int] | None:
    with suppress(TcrError):
        return parse_task(task)
    return None


def logged_samples(log: SampleLog, filter_name: str, notice: Callable[[str], None]) -> list[Sample]:
    """Each row's first response, with the scores that lm-eval averages."""
    logged = []
    copies: dict[str, list[Any]] = defaultdict(list)
    for place, row in log.filters[filter_name]:
        logged.append(own := _logged(place, row))
        # lm-eval counts a document that a data set holds twice as two problems.
        doc_ids, doc_id = copies[own.problem], row.get("doc_id", place)
        doc_ids += [doc_id] * (doc_id not in doc_ids)
        own.problem += f"/{doc_ids.index(doc_id) + 1}"
    for line in _keep_means(log.evaluation, log.task, filter_name, logged):
        notice(line)
    return logged


def _prompt(row: Row) -> str:
    """Empty where the back end was sent messages, or nothing is logged."""
    found = row.get("arguments")
    for _ in ("request", "argument"):
        parts = found.values() if isinstance(found, dict) else found
        found = next(iter(parts), None) if isinstance(found, dict | list) and parts else None
    return found if isinstance(found, str) else ""


def _logged(place: Place, row: Row) -> Sample:
    doc, doc_hash = row["doc"], str(row.get("doc_hash") or json.dumps(row["doc"], sort_keys=True))
    fields = doc_of(row)
    question = fields.get("question")
    ours = isinstance(question, str) and {"id", "task", "hops", "solution"} <= fields.keys()
    if not isinstance(question, str):
        question = json.dumps(doc, ensure_ascii=False, indent=1)
    first = row["resps"][0] if len(row["resps"]) == 1 else None
    text = first[0] if isinstance(first, list) and first and isinstance(first[0], str) else None
    filtered = row.get("filtered_resps")
    answer = filtered[0] if isinstance(filtered, list) and len(filtered) == 1 else None
    names = row["metrics"] if isinstance(row.get("metrics"), list) else row.keys() - {"doc_id"}
    values = {str(name): row.get(str(name)) for name in names}
    return Sample(
        place=place,
        # A problem of ours is its question, whichever seed drew it.
        problem=question if ours else doc_hash,
        doc_hash=doc_hash,
        label=str(fields["id"] if ours else row.get("doc_id")),
        repeat=0,
        prompt=_prompt(row),
        prompt_hash=f"{row.get('prompt_hash') or row.get('arguments')}/{row.get('target')}",
        question=question,
        target=str(row.get("target")),
        text=text,
        answer=answer if isinstance(answer, str) and answer != text else None,
        scores={k: float(v) for k, v in values.items() if isinstance(v, int | float)},
    )


def _keep_means(
    evaluation: Evaluation, task: str, name: str, logged: list[Sample]
) -> Iterator[str]:
    """Drops the metrics that lm-eval doesn't average, and tells of means that aren't its own."""
    listed = evaluation.get("configs", task).get("metric_list") or ()
    aggregations = {own.get("metric"): own.get("aggregation") for own in listed}
    for metric in list(logged[0].scores):
        values = list(filter(math.isfinite, (own.scores.get(metric, math.nan) for own in logged)))
        total = evaluation.get("results", task).get(f"{metric},{name}")
        differs = values and isinstance(total, int | float) and abs(fmean(values) - total) > 1e-6
        if metric in _NEVER_MEANS or (differs and aggregations.get(metric) not in (None, "mean")):
            for own in logged:
                own.scores.pop(metric, None)
        elif differs:
            yield (
                f"{task}: lm-eval reports {metric} as {total:.4g}, but its mean over problems, "
                f"which is used here, is {fmean(values):.4g}."
            )
