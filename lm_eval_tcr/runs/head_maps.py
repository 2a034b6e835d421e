"""Reads the folders that hold head maps: those of `tcr inspect` and `tcr fit`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.logs.finding import files_under
from lm_eval_tcr.runs.reading import read_runs
from lm_eval_tcr.runs.run import Run
from lm_eval_tcr.storage.bundles import BundleFile, ModelShape
from lm_eval_tcr.storage.fits import ScannedModel
from lm_eval_tcr.storage.inspections import InspectionFile
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.storage.work_folders import WorkFolder

_BUNDLE = "bundle.json"


@dataclass(frozen=True)
class FitScans:
    model: ModelShape
    roles: dict[str, HeadRoles]  # by "FAMILY/ERROR TYPE"


HeadMaps = InspectionFile | FitScans


def read_runs_and_head_maps(
    paths: Sequence[Path], filter_name: str | None = None, reader: str | None = None
) -> tuple[list[Run], list[HeadMaps]]:
    """Besides the folders named, inspections inside a run and the fits of its bundles count."""
    paths = [path.expanduser() for path in paths]
    folders = [path for path in paths if _is_inspection(path) or _is_fit(path)]
    run_paths = [p for p in paths if p not in folders or files_under(p, "samples_*.jsonl")]
    runs = read_runs(run_paths, filter_name, reader)
    folders += [file.parent for p in run_paths for file in files_under(p, InspectionFile.NAME)]
    folders += [folder for run in runs for folder in _fits_behind(run)]
    distinct = {folder.resolve(): folder for folder in folders}
    return runs, [read_head_maps(folder) for folder in distinct.values()]


def read_head_maps(folder: Path) -> HeadMaps:
    if _is_inspection(folder):
        return InspectionFile.read(_required(folder / InspectionFile.NAME, "inspect"))
    work = WorkFolder(folder, "fit")
    check_has_scans(work)
    _required(work.file("locate"), "fit")
    if (folder / _BUNDLE).is_file():
        model = BundleFile.read(folder / _BUNDLE).model
    else:
        _required(work.file("model"), "fit")
        model = work.read("model", ScannedModel).model
    return FitScans(model, work.read("locate", dict[str, HeadRoles]))


def check_has_scans(fit: WorkFolder) -> None:
    if fit.is_started and fit.record().settings.get("bundle"):
        raise TcrError(
            f"The fit in {fit.out} only added focus, and scanned no heads. Leave it out."
        )


def _is_inspection(folder: Path) -> bool:
    return (folder / InspectionFile.NAME).is_file() or WorkFolder(folder, "inspect").is_started


def _is_fit(folder: Path) -> bool:
    return (folder / _BUNDLE).is_file() or WorkFolder(folder, "fit").is_started


def _required(path: Path, command: str) -> Path:
    if not path.is_file():
        raise TcrError(
            f"{path} is missing, so there are no head maps. "
            f"If its tcr {command} was stopped, repeat that command."
        )
    return path


def _fits_behind(run: Run) -> Iterator[Path]:
    """The folders of the run's fitted bundles, where their scans are still there."""
    for task_run in run.tasks.values():
        bundle, heads = task_run.settings.get("bundle"), task_run.settings.get("heads")
        if not isinstance(bundle, str) or not Path(bundle, "work", "locate.json").is_file():
            continue
        # Heads that the user gave say nothing of the bundle's.
        given = any("heads" in evaluation.config.model_args for evaluation in task_run.evaluations)
        file = Path(bundle, _BUNDLE)
        if not given and heads and file.is_file() and heads != BundleFile.read(file).heads:
            run.notify(f"{bundle} has been fitted again since, so its head maps are left out.")
        else:
            yield Path(bundle)
