"""One evaluation's sample log, read into scored responses."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from statistics import fmean
from typing import Any

from lm_eval_tcr.alignment import FirstError, align
from lm_eval_tcr.alignment.scores import STATUS_METRICS, scores_of
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem, parse_task
from lm_eval_tcr.runs.evaluations import Evaluation, json_rows

UNFILTERED = "none"
ERROR_PREFIX = "err_"
_NO_MATCH = "[invalid]"  # what lm-eval's regex filters give
# A log-likelihood is logged under the first, and --predict_only logs the second.
_NEVER_MEANS = ("perplexity", "bypass")
_read_question = lru_cache(maxsize=4096)(Family.read)
Row = dict[str, Any]


@dataclass
class Sample:
    """One response. Those with the same `problem` form a cluster."""

    problem: str
    doc_hash: str
    label: str
    repeat: int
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
        """Only a trace knows. A chain of ours that runs on after its answer has lost nothing."""
        if not self.trace:
            return None
        answered = self.status is not None and bool(self.answer) and not self.unanswered
        return self.trace.get("stop_reason") == "length" and not answered

    @property
    def unanswered(self) -> bool:
        return self.answer == _NO_MATCH


def hop_task(task: str) -> tuple[Family, int] | None:
    with suppress(TcrError):
        return parse_task(task)
    return None


def read_log(evaluation: Evaluation, task: str) -> dict[str, list[Row]]:
    """The rows of each filter, in the log's order."""
    path, filters = evaluation.logs[task], defaultdict(list)
    for line, row in json_rows(path):
        if not (isinstance(row, dict) and "doc" in row and isinstance(row.get("resps"), list)):
            raise TcrError(
                f"{path}, line {line}: not one of lm-eval's samples, with doc and resps."
            )
        filters[str(row.get("filter", UNFILTERED))].append(row)
    counts = [len(rows) for rows in filters.values()]
    stated = evaluation.get("n-samples", task).get("effective")
    wanted = max([*counts, stated if isinstance(stated, int) else 1])
    named = {key.partition(",")[2] for key in evaluation.get("results", task)} - {""}
    if (fewest := min(counts) if counts and named <= filters.keys() else 0) < wanted:
        raise TcrError(
            f"{path} is incomplete: it has {fewest} of {wanted} problems. If the run was stopped "
            "while it wrote, repeat it."
        )
    return filters


def samples_of(
    evaluation: Evaluation, task: str, name: str, rows: list[Row], notice: Callable[[str], None]
) -> list[Sample]:
    """Under the filter `name`. Our tasks are scored anew, since lm-eval scores only one repeat."""
    logged = [_logged(row) for row in rows]
    copies: Counter[str] = Counter()
    for own in logged:
        # lm-eval counts a document that a data set holds twice as two problems.
        copies[own.problem] += 1
        own.problem += f"/{copies[own.problem]}"
    for line in _keep_means(evaluation, task, name, logged):
        notice(line)
    family, _ = hop_task(task) or (None, 0)
    if family is None and logged[0].status:
        notice(f"{task} is not on TCR_TASK_PATH, so its scores are as logged, with no marks.")
    if family is None or name != UNFILTERED or any(own.text is None for own in logged):
        return logged
    version = evaluation.get("versions").get(task, family.version)
    if version != family.version:
        notice(f"{task} is of version {version}, so its scores are as logged, with no marks.")
        return logged
    # With several processes, lm-eval pads the work by asking a last problem again.
    repeats = min(len(row["resps"][0]) for row in rows)
    samples, changed = [], 0
    for row, first in zip(rows, logged, strict=True):
        if (problem := _read_question(family, first.question)) is None:
            notice(f"{task}: a question can't be read back, so the scores are as logged.")
            return logged
        for repeat, text in enumerate(map(str, row["resps"][0][:repeats])):
            samples.append(_scored(problem, replace(first, repeat=repeat, text=text)))
        again = samples[-repeats].scores
        changed += any(abs(again.get(key, 0) - value) > 0 for key, value in first.scores.items())
    if changed:
        notice(f"{task}: this release scores {changed} responses otherwise than the log does.")
    if repeats > 1:
        notice(f"{task}: all {repeats} repeats count here, while lm-eval's table has the first.")
    return samples


def _scored(problem: Problem, sample: Sample) -> Sample:
    found = align(problem, sample.text or "")
    sample.answer, sample.error = found.answer, found.error
    sample.scores, sample.reach = scores_of(problem.family, found), found.hops_right or None
    if found.error and found.hops_right < problem.hops:
        sample.reach = found.error.hop
    elif found.error or found.status == "correct":
        sample.reach = problem.hops + 1
    return sample


def _logged(row: Row) -> Sample:
    doc, doc_hash = row["doc"], str(row.get("doc_hash") or json.dumps(row["doc"], sort_keys=True))
    fields = doc if isinstance(doc, dict) else {}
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
        # A problem of ours is its question, whichever seed drew it.
        problem=question if ours else doc_hash,
        doc_hash=doc_hash,
        label=str(fields["id"] if ours else row.get("doc_id")),
        repeat=0,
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
