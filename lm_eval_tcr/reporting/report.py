"""Puts a report together from runs, inspections and fits."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting import inspections, run_views
from lm_eval_tcr.reporting.comparison_view import comparison_section
from lm_eval_tcr.reporting.sections import Cell, Notice, Section, Table
from lm_eval_tcr.reporting.transcripts import Transcripts, transcripts_of
from lm_eval_tcr.runs.comparison import compare
from lm_eval_tcr.runs.evaluations import files_under
from lm_eval_tcr.runs.pooling import Run, read_runs
from lm_eval_tcr.runs.samples import CHAIN

_SHOWN = (
    "model",
    "pretrained",
    "mode",
    "heads",
    "selector",
    "combine",
    "tau",
    "scales_tau",
    "scaled_families",
    "do_sample",
    "split",
)


def build_report(
    paths: Sequence[Path], metric: str | None, filter_name: str | None, any_prompt: bool
) -> tuple[list[Section], Transcripts | None]:
    paths = [path.expanduser() for path in paths]
    studies = [path for path in paths if inspections.has_heads(path)]
    of_runs = [p for p in paths if p not in studies or files_under(p, "samples_*.jsonl")]
    runs = read_runs(of_runs, filter_name)
    known = dict.fromkeys(m for run in runs for log in run.tasks.values() for m in log.metrics)
    if runs and metric is not None and metric not in known:
        raise TcrError(f"No task has the metric {metric}. Choose from: {', '.join(known)}.")
    studies += [file.parent for path in of_runs for file in files_under(path, inspections.FILE)]
    studies += [folder for run in runs for folder in _fits_of(run)]
    heads = list(map(inspections.head_section, {p.resolve(): p for p in studies}.values()))
    if not runs:
        return heads, None
    sections = [
        _overview(runs),
        run_views.accuracy_section(runs, metric),
        *(_compared(runs[0], run, metric, any_prompt) for run in runs[1:]),
        run_views.error_section(runs),
        run_views.hop_section(runs),
    ]
    return sections + heads, transcripts_of(runs, metric)


def _fits_of(run: Run) -> Iterator[Path]:
    """A fitted bundle's maps come along, where its work folder is still there."""
    for log in run.tasks.values():
        bundle = log.settings.get("bundle")
        if not isinstance(bundle, str) or not Path(bundle, "work", "locate.json").is_file():
            continue
        # Heads that the user gave say nothing of the bundle's.
        given = any("heads" in own.model_args for own in log.evaluations)
        ran, fitted = log.settings.get("heads"), inspections.fitted_heads(Path(bundle))
        if given or ran is None or fitted is None or ran == fitted:
            yield Path(bundle)
        else:
            run.notice(f"{bundle} has been fitted again since, so its head maps are left out.")


def _overview(runs: list[Run]) -> Section:
    def setting(run: Run, name: str) -> str | None:
        values = (log.settings[name] for log in run.tasks.values() if name in log.settings)
        return ", ".join(dict.fromkeys(map(str, values))) or None

    shown = [name for name in _SHOWN if any(setting(run, name) for run in runs)]
    rows: list[list[Cell]] = [[run.name, *(setting(run, name) for name in shown)] for run in runs]
    notices = [notice for run in runs for notice in run.notices]
    table = Table("runs", "The main settings.", ["run", *shown], rows)
    return Section("Runs", [table, *map(Notice, notices)])


def _compared(first: Run, second: Run, metric: str | None, any_prompt: bool) -> Section:
    """A pair that can't be compared must not cost the rest of the report."""
    try:
        comparisons = [compare(first, second, metric, any_prompt)]
    except TcrError as error:
        return Section(f"A = {first.name}, B = {second.name}", [Notice(str(error))])
    chains = [
        t for t in comparisons[0].tasks if all(CHAIN in r.tasks[t].metrics for r in (first, second))
    ]
    if metric is None and chains:
        pair = (Run(run.name, {t: run.tasks[t] for t in chains}) for run in (first, second))
        comparisons.append(compare(next(pair), next(pair), CHAIN, any_prompt))
    return comparison_section(comparisons)
