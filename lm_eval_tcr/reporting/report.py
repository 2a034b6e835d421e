"""Puts a report together from runs, inspections and fits."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lm_eval_tcr.reporting import inspections
from lm_eval_tcr.reporting.run_view import run_sections
from lm_eval_tcr.reporting.sections import Section
from lm_eval_tcr.reporting.transcripts import Transcripts, transcripts_of
from lm_eval_tcr.runs.logs.finding import files_under
from lm_eval_tcr.runs.reading import read_runs
from lm_eval_tcr.runs.run import Run


def build_report(
    paths: Sequence[Path], metric: str | None, filter_name: str | None, any_prompt: bool
) -> tuple[list[Section], Transcripts | None]:
    paths = [path.expanduser() for path in paths]
    studies = [path for path in paths if inspections.has_heads(path)]
    of_runs = [p for p in paths if p not in studies or files_under(p, "samples_*.jsonl")]
    runs = read_runs(of_runs, filter_name)
    studies += [file.parent for path in of_runs for file in files_under(path, inspections.FILE)]
    studies += [folder for run in runs for folder in _fits_of(run)]
    heads = list(map(inspections.head_section, {p.resolve(): p for p in studies}.values()))
    if not runs:
        return heads, None
    return run_sections(runs, metric, any_prompt) + heads, transcripts_of(runs, metric)


def _fits_of(run: Run) -> Iterator[Path]:
    """A fitted bundle's maps come along, where its work folder is still there."""
    for log in run.tasks.values():
        bundle = log.settings.get("bundle")
        if not isinstance(bundle, str) or not Path(bundle, "work", "locate.json").is_file():
            continue
        # Heads that the user gave say nothing of the bundle's.
        given = any("heads" in e.config.model_args for e in log.evaluations)
        ran, fitted = log.settings.get("heads"), inspections.fitted_heads(Path(bundle))
        if given or ran is None or fitted is None or ran == fitted:
            yield Path(bundle)
        else:
            run.notify(f"{bundle} has been fitted again since, so its head maps are left out.")
