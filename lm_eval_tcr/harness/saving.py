"""Sees that a run's results reach the disk. lm-eval only logs a failure to save them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import journal
from lm_eval_tcr.storage.paths import check_writable

if TYPE_CHECKING:
    from lm_eval.result_schema import EvalResults


def check_places(tracker: Any, cache: str | None) -> None:
    if output := getattr(tracker, "output_path", None):
        path = Path(output)
        check_writable(
            path.parent if path.suffix == ".json" else path, "--output_path", folder=True
        )
    if cache:
        check_writable(Path(f"{cache}_rank0.db"), "--use_cache", folder=False)


def name_folder(tracker: Any, model_args: Any, results: "EvalResults") -> None:
    """With no model among the arguments, lm-eval would make a name up."""
    from lm_eval.utils import sanitize_model_name

    about, name = tracker.general_config_tracker, results["config"].get("tcr", {}).get("pretrained")
    if name and about._get_model_name(model_args) is None:
        about.model_name, about.model_name_sanitized = name, sanitize_model_name(name)


def watch(tracker: Any, results: "EvalResults") -> None:
    """Makes a failed save an error, and keeps the journal until every file is seen to be whole."""
    kind, path = type(tracker), Path(tracker.output_path)
    journals, unsaved = journal.retain(), {None, *results.get("samples", ())}

    def written(name: str) -> Path:
        model = str(tracker.general_config_tracker.model_name_sanitized)
        folder = path.parent if path.suffix == ".json" else path / model
        return folder / name.format(date=getattr(tracker, "date_id", ""))

    def confirm(task: str | None, file: Path, is_whole: Callable[[bytes], Any]) -> None:
        try:
            saved = is_whole(file.read_bytes())
        except (OSError, ValueError):
            saved = False
        if not saved:
            raise _failure(file, results, bool(journals))
        unsaved.discard(task)
        if not unsaved:
            journal.release(journals)

    def save_results_aggregated(results: Any, samples: Any = None) -> None:
        kind.save_results_aggregated(tracker, results, samples)
        stem = path.stem if path.suffix == ".json" else "results"
        confirm(None, written(stem + "_{date}.json"), json.loads)

    def save_results_samples(task_name: str, samples: Any) -> None:
        kind.save_results_samples(tracker, task_name, samples)
        file = written(f"samples_{task_name}_{{date}}.jsonl")
        confirm(task_name, file, lambda data: data.count(b"\n") >= len(samples))

    tracker.save_results_aggregated = save_results_aggregated
    tracker.save_results_samples = save_results_samples


def _failure(file: Path, results: "EvalResults", journalled: bool) -> TcrError:
    from lm_eval.utils import make_table

    print(make_table(results))  # It may be all that is left of the run.
    kept = " The responses are kept in the journal, so none is decoded again." * journalled
    return TcrError(
        f"{file} could not be written whole. Is the disk full?\n"
        f"Make room or give another --output_path, and run the command again.{kept}"
    )
