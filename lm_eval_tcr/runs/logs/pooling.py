"""Joins the evaluations at one path into a `Run`, task by task, so that seeds are pooled."""

from pathlib import Path

from lm_eval_tcr.alignment.thinking import ends_in_thinking
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.logs import settings
from lm_eval_tcr.runs.logs.finding import Evaluation, find_evaluations
from lm_eval_tcr.runs.logs.loading import SampleLog, load_logs
from lm_eval_tcr.runs.logs.rescoring import logged_reader, scored_samples, why_unjudgeable
from lm_eval_tcr.runs.logs.traces import find_trace
from lm_eval_tcr.runs.run import Run, Sample, TaskRun, task_order

# All tasks of a run are expected to share these.
_MODEL_SETTINGS = (
    *("model", "pretrained", "mode", "heads", "selector"),
    *("combine", "tau", "guided", "peft"),
)


def pool_run(
    path: Path,
    name: str,
    filter_name: str | None = None,
    *,
    judge_all: bool = False,
    text: str | None = None,
    reader: str | None = None,
) -> Run:
    """With `judge_all`, every response gets a verdict, and tasks that can have none are skipped.

    `text` is the file's content, if the caller has read it. `reader` overrides each log's own.
    """
    run = Run(name)
    pool = _Pool(run, path, filter_name, judge_all, reader)
    # Newest first, since a repeated evaluation replaces the one before it.
    evaluations = find_evaluations(path, text)[::-1]
    for evaluation in evaluations:
        try:
            logs = load_logs(evaluation)
        except TcrError as error:
            if evaluation is evaluations[0] or not evaluations[0].date:
                raise
            run.notify(f"An older evaluation is left out. {error}")
            continue
        pool.add(evaluation, logs)
    run.tasks = {task: run.tasks[task] for task in sorted(run.tasks, key=task_order)}
    _tell_of_mixed_models(run)
    return run


class _Pool:
    """Adds evaluations to a run, and counts no response twice."""

    def __init__(
        self, run: Run, path: Path, filter_name: str | None, judge_all: bool, reader: str | None
    ) -> None:
        self._run, self._path, self._filter, self._judge_all = run, path, filter_name, judge_all
        self._reader = reader
        self._counted: set[tuple[str, str, str]] = set()  # task, seeds and problem

    def add(self, evaluation: Evaluation, logs: list[SampleLog]) -> None:
        notify = self._run.notify
        if not evaluation.results_file:
            notify(
                "There is no results file, so settings, task versions and the number of problems "
                "are unchecked."
            )
        for copy in evaluation.copies:
            notify(f"{copy} is named as a copy of another log, and is left out.")
        trace = find_trace(evaluation, notify)
        for log in logs:
            if self._judge_all and (reason := why_unjudgeable(log)):
                self._run.skipped.append(reason)
                continue
            pooled = self._task_run(log)
            reader = self._reader or logged_reader(log)
            samples = scored_samples(
                log, pooled.filter, trace, notify, judge_all=self._judge_all, reader=reader
            )
            pooled.reader = reader if all(sample.verdict for sample in samples) else None
            if trace is not None and (untraced := sum(not sample.trace for sample in samples)):
                notify(f"The trace lacks {untraced} responses of {log.task}.")
            if new := self._not_yet_counted(log, samples, pooled):
                pooled.samples[:0] = new
                pooled.evaluations.append(evaluation)

    def _task_run(self, log: SampleLog) -> TaskRun:
        """Where the log's samples go. It must have the settings and the weights of those there."""
        task, evaluation, filters = log.task, log.evaluation, list(log.lines)
        chosen = self._filter if self._filter in filters else filters[0]
        if len(filters) > 1 and chosen != self._filter and not self._judge_all:
            self._run.notify(
                f"{task} has the filters {', '.join(filters)}. {chosen} is used; see --filter."
            )
        recorded = settings.settings_of(evaluation, task)
        directions = evaluation.results.higher_is_better.get(task, {})
        pooled = self._run.tasks.setdefault(task, TaskRun(chosen, filters, recorded, directions))
        together = [evaluation, *pooled.evaluations]
        differing = []
        if evaluation.results_file and any(newer.results_file for newer in pooled.evaluations):
            lines = settings.differences(recorded, pooled.settings, settings.unrecorded(together))
            differing = [line for line in lines if not line.startswith(settings.WEIGHT_HASHES)]
        differing += settings.differences({"filter": chosen}, {"filter": pooled.filter})
        conflict = settings.weights_conflict(together)
        if differing or conflict:
            what = f"settings ({differing[0]})" if differing else f"weights ({conflict})"
            raise TcrError(
                f"{self._path} holds several runs of {task}, with different {what}.\nName one "
                f"run's results file, such as {evaluation.path}, or give each its own folder."
            )
        pooled.settings = recorded | pooled.settings
        return pooled

    def _not_yet_counted(
        self, log: SampleLog, samples: list[Sample], pooled: TaskRun
    ) -> list[Sample]:
        """Leaves out the problems that a newer evaluation answered with the same seeds."""
        task, evaluation = log.task, log.evaluation
        seeds = settings.seeds_of(evaluation, task)
        new = [sample for sample in samples if (task, seeds, sample.problem) not in self._counted]
        self._counted.update((task, seeds, sample.problem) for sample in new)
        seeds_known = all(member.results_file for member in (evaluation, *pooled.evaluations))
        if pooled.evaluations and not seeds_known:
            new = self._new_problems(log, samples, pooled)
            if not evaluation.date:
                # A log that was renamed may be of any seed, so only its copy stands in for it.
                if not _contents(samples) <= _contents(pooled.samples):
                    return samples
                self._run.notify(
                    f"{log.path} repeats the responses of another log, and is left out."
                )
                return []
        if len(new) < len(samples):
            self._run.notify(
                f"{task} was run again with the same seeds. The newest responses count, in place "
                f"of {len(samples) - len(new)} of the {len(samples)} in {log.path}."
            )
        return new

    def _new_problems(self, log: SampleLog, samples: list[Sample], pooled: TaskRun) -> list[Sample]:
        """With no results file, all that ties two logs to one model is lm-eval's folder for it."""
        problems = {sample.problem for sample in pooled.samples}
        new = [sample for sample in samples if sample.problem not in problems]
        overlap = len(new) < len(samples)
        elsewhere = any(newer.path.parent != log.path.parent for newer in pooled.evaluations)
        any_results = any(member.results_file for member in (log.evaluation, *pooled.evaluations))
        if (elsewhere and (overlap or any_results)) or (log.evaluation.date and overlap and new):
            raise TcrError(
                f"{self._path} holds several logs of {log.task}, and no results file says whether "
                f"they are one model's or several runs. Name one, such as {log.path}."
            )
        return new


def _contents(samples: list[Sample]) -> set[tuple[str, str]]:
    return {
        (sample.problem, repr(sample.scores) if sample.text is None else sample.text)
        for sample in samples
    }


def _tell_of_mixed_models(run: Run) -> None:
    task_runs = run.tasks.values()
    models = [{name: t.settings.get(name) for name in _MODEL_SETTINGS} for t in task_runs]
    evaluations = dict.fromkeys(evaluation for t in task_runs for evaluation in t.evaluations)
    if mixed := [line for model in models for line in settings.differences(models[0], model)]:
        run.notify(f"Its tasks were run with different settings ({mixed[0]}).")
    elif conflict := settings.weights_conflict(list(evaluations)):
        run.notify(f"warning: its tasks were run with different weights ({conflict}).")


def tell_of_doubtful_scores(run: Run, option: str = "--gen_kwargs") -> None:
    """Call it once all of a run's seeds are pooled. `option` is what sets the token limit."""
    fix = (
        f"Raise the limit with {option} max_gen_toks=N. A model that thinks needs a larger "
        "budget, or the model argument enable_thinking=False."
    )
    for task, task_run in run.tasks.items():
        samples = task_run.samples
        if not settings.weights_known(task_run.evaluations):
            run.notify(
                f"{task} is pooled from {len(task_run.evaluations)} evaluations, and nothing "
                "recorded shows that they had the same weights. If the model changed between "
                "them, give each its own folder."
            )
        recorded = [sample.out_of_tokens for sample in samples if sample.out_of_tokens is not None]
        if any(recorded):
            which = " for which it is recorded" if len(recorded) < len(samples) else ""
            run.notify(
                f"warning: {task}: {sum(recorded)} of {len(recorded)} responses{which} ran out of "
                f"tokens before an answer, which lowers the score. {fix}"
            )
        unknown = (s.text for s in samples if s.out_of_tokens is None and s.text)
        if thinking := sum(map(ends_in_thinking, unknown)):
            run.notify(
                f"warning: {task}: {thinking} of {len(samples)} responses end inside their "
                f"thinking, most likely at the token limit, and have no answer. {fix}"
            )
