"""Reads an evaluation's sample logs, and gives their samples with the scores that were logged."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.judging import RowParser
from lm_eval_tcr.runs.logs.finding import Evaluation, has_date
from lm_eval_tcr.runs.run import Notify, Sample
from lm_eval_tcr.storage.lm_eval_logs import SampleLine, read_sample_lines
from lm_eval_tcr.storage.records import Place

# A log-likelihood is logged under the first, and --predict_only logs the second.
_NEVER_AVERAGED = ("perplexity", "bypass")
Lines = list[tuple[Place, SampleLine]]


@dataclass
class SampleLog:
    """One task's lines in one file, by filter and in the file's order."""

    evaluation: Evaluation
    path: Path
    task: str
    lines: dict[str, Lines] = field(default_factory=lambda: defaultdict(list))


def load_logs(evaluation: Evaluation) -> list[SampleLog]:
    """A score on part of a run would mislead, so a log that is missing or cut is an error."""
    listed = set(evaluation.results.configs)
    if not evaluation.logs:
        raise TcrError(
            f"{evaluation.path} has no samples_*.jsonl beside it. Run lm_eval with --log_samples."
        )
    logs = [log for name in evaluation.logs for log in _load_file(evaluation, name)]
    if (missing := listed - {log.task for log in logs}) and not evaluation.single_log:
        raise TcrError(
            f"{evaluation.path} lists {min(missing)}, whose samples_*.jsonl is missing. The run "
            "may have been stopped while it wrote: repeat it, or name a single log."
        )
    for log in logs:
        _check_whole(log)
    return logs


def _load_file(evaluation: Evaluation, name: str) -> list[SampleLog]:
    """A file that lm-eval did not name may hold any tasks, as when logs are joined."""
    path, parser = evaluation.logs[name], RowParser()
    is_renamed = not has_date(path) and name not in evaluation.results.configs
    logs: dict[str, SampleLog] = {}
    seen = set()
    for place, line in read_sample_lines(path, evaluation.log_text):
        task = name
        if is_renamed and isinstance(stated := line.doc_fields.get("task"), str):
            with suppress(TcrError):
                task = parser.task(stated).name
        key = (task, line.filter, json.dumps([line.doc_id, line.doc, line.resps]))
        if line.doc_id is None or key not in seen:
            seen.add(key)
            log = logs.setdefault(task, SampleLog(evaluation, path, task))
            log.lines[line.filter].append((place, line))
    return list(logs.values()) or [SampleLog(evaluation, path, name)]


def _check_whole(log: SampleLog) -> None:
    results = log.evaluation.results
    filters = {key.partition(",")[2] for key in results.totals.get(log.task, ())} - {""}
    counts = [len(log.lines.get(name, ())) for name in filters.union(log.lines)] or [0]
    stated = results.problem_counts.get(log.task)
    expected = max(*counts, (stated and stated.effective) or 1)
    if min(counts) < expected:
        raise TcrError(
            f"{log.path} is incomplete: it has {min(counts)} of {expected} problems. If the run "
            "was stopped while it wrote, repeat it."
        )


def logged_samples(log: SampleLog, filter_name: str, notify: Notify) -> list[Sample]:
    """Each line's first response, with the scores that lm-eval averages."""
    samples = []
    doc_ids: dict[str, list[Any]] = defaultdict(list)
    for place, line in log.lines[filter_name]:
        sample = _sample(place, line)
        # lm-eval counts a document that a data set holds twice as two problems.
        copies, doc_id = doc_ids[sample.problem], place if line.doc_id is None else line.doc_id
        if doc_id not in copies:
            copies.append(doc_id)
        sample.problem += f"/{copies.index(doc_id) + 1}"
        samples.append(sample)
    _keep_averaged_scores(log, filter_name, samples, notify)
    return samples


def _sample(place: Place, line: SampleLine) -> Sample:
    doc, doc_hash = line.doc_fields, str(line.doc_hash or json.dumps(line.doc, sort_keys=True))
    question = doc.get("question")
    is_hop_problem = isinstance(question, str) and {"id", "task", "hops", "solution"} <= doc.keys()
    if not isinstance(question, str):
        question = json.dumps(line.doc, ensure_ascii=False, indent=1)
    text = next(iter(line.texts), None)
    answer = line.filtered_resps[0] if len(line.filtered_resps) == 1 else None
    return Sample(
        place=place,
        # A hop problem is known by its question, whichever seed drew it.
        problem=question if is_hop_problem else doc_hash,
        doc_hash=doc_hash,
        label=str(doc["id"] if is_hop_problem else line.doc_id),
        repeat=0,
        prompt=line.prompt,
        prompt_hash=f"{line.prompt_hash or line.arguments}/{line.target}",
        question=question,
        target=str(line.target),
        text=text,
        answer=answer if isinstance(answer, str) and answer != text else None,
        scores=line.scores,
    )


def _keep_averaged_scores(
    log: SampleLog, filter_name: str, samples: list[Sample], notify: Notify
) -> None:
    """Drops the metrics that lm-eval doesn't average, and tells where its mean is not ours."""
    results = log.evaluation.results
    listed = results.task_config(log.task).metric_list
    aggregations = {entry.get("metric"): entry.get("aggregation") for entry in listed}
    for metric in list(samples[0].scores):
        scores = (sample.scores.get(metric, math.nan) for sample in samples)
        values = list(filter(math.isfinite, scores))
        total = results.totals.get(log.task, {}).get(f"{metric},{filter_name}")
        differs = values and isinstance(total, int | float) and abs(fmean(values) - total) > 1e-6
        is_mean = aggregations.get(metric) in (None, "mean")
        if metric in _NEVER_AVERAGED or (differs and not is_mean):
            for sample in samples:
                sample.scores.pop(metric, None)
        elif differs:
            notify(
                f"{log.task}: lm-eval reports {metric} as {total:.4g}, but its mean over problems, "
                f"which is used here, is {fmean(values):.4g}."
            )
