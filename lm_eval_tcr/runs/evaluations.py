"""Finds what lm-eval wrote in a RUN: for each evaluation, its results file and sample logs."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.text_files import read_text

DEPTH = 4
_DATE = r"(\d{4}-\d\d-\d\dT[\d.-]+)"
LOG_NAME = re.compile(rf"samples_(.+?)(?:_{_DATE})?\.jsonl")
_RESULTS_NAME = re.compile(rf"results\.json|.+_{_DATE}\.json")
_NEXT_ROW = re.compile(r"[^\s\ufeff]")
_SEEDS = ("random_seed", "numpy_seed", "torch_seed", "fewshot_seed")
# These change where a run's output goes, or how fast, and not what the model writes.
_INCIDENTAL = {
    *("seed", "data_seed", "num_problems", "trace", "journal", "device", "version", "generation"),
    *("batch_size", "max_batch_size", "drafts", "fast_linear", "branch_memory", "parallelize"),
    *("num_concurrent", "max_retries", "timeout", "cache_dir", "gpu_memory_utilization"),
    *("tensor_parallel_size", "data_parallel_size"),
    *("run", "responses", "tokens", "triggers", "changed"),
}
# These are recorded for every mode, but `base` and `dola` make no use of them.
_OF_CORRECTION = ("heads", "selector", "tau", "combine")
_SECRET = re.compile(r"(^|_)(token|key|password|secret|headers?)$")
_PROMPT_FORMAT = ("chat_template_sha", "system_instruction_sha", "fewshot_as_multiturn")


@dataclass
class Evaluation:
    """One call of `lm_eval`. `results` is empty if its file is missing."""

    results_file: Path | None = None
    logs: dict[str, Path] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.results_file or next(iter(self.logs.values()))

    @property
    def model_args(self) -> dict[str, Any]:
        return _arguments(self.get("config").get("model_args"))

    def get(self, *keys: str) -> dict[str, Any]:
        found: Any = self.results
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else {}

    def seeds(self, task: str) -> str:
        seeds = [self.get("config").get(name) for name in _SEEDS]
        seeds += [self.get("config", "tcr").get("seed"), self.model_args.get("seed")]
        seeds += [self.get("configs", task, "generation_kwargs").get("seed")]
        return repr([*seeds, self.get("configs", task, "metadata").get("data_seed")])

    def settings(self, task: str) -> dict[str, Any]:
        """All that is recorded of how the task was asked and answered, but seeds and secrets."""
        settings = {"model": self.get("config").get("model")} | self.model_args
        settings |= self.get("config", "tcr") | self.get("configs", task, "generation_kwargs")
        settings |= {name: self.results.get(name) or None for name in _PROMPT_FORMAT}
        settings |= {
            "dtype": self.get("config").get("model_dtype") or settings.get("dtype"),
            "model_sha": self.get("config").get("model_sha") or None,
            "num_fewshot": self.get("n-shot").get(task),
            "split": self.get("configs", task, "metadata").get("split"),
            "task version": self.get("versions").get(task),
        }
        plain = settings.get("mode") in ("base", "dola")
        hidden = _INCIDENTAL.union(_OF_CORRECTION if plain else ())
        return {
            name: value
            for name, value in settings.items()
            if value is not None and name not in hidden and not _is_secret(name)
        }


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and name not in ("think_end_token", "add_bos_token")


def _arguments(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        return dict(item.strip().split("=", 1) for item in given.split(",") if "=" in item)
    return given if isinstance(given, dict) else {}


def json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line. Statistics on part of a file would mislead, so damage stops it."""
    text, decoder, position, line, counted = read_text(path), json.JSONDecoder(), 0, 1, 0
    while found := _NEXT_ROW.search(text, position):
        position = found.start()
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            raise TcrError(
                f"{path}, line {line}: the JSON is cut off or damaged. If the run was stopped "
                "while it wrote, repeat it."
            ) from None
        yield line, row


def files_under(folder: Path, pattern: str) -> list[Path]:
    found = (path for depth in range(DEPTH) for path in folder.glob("*/" * depth + pattern))
    return sorted(path for path in found if path.is_file() and not path.name.startswith("."))


def find_evaluations(path: Path) -> list[Evaluation]:
    """Oldest first. A results file stands for its evaluation, and a sample log for its task."""
    # Given --output_path NAME.json, lm-eval writes NAME_DATE.json.
    dated = f"{glob.escape(path.stem)}_[0-9][0-9][0-9][0-9]-*.json"
    named = [path] if path.exists() or path.suffix != ".json" else list(path.parent.glob(dated))
    if not any(own.exists() for own in named):
        raise TcrError(f"{path} does not exist. Name the --output_path of an lm_eval run.")
    files = files_under(path, "*.json*") if path.is_dir() else sorted(path.parent.glob("*.json*"))
    found: dict[tuple[Path, str], Evaluation] = defaultdict(Evaluation)
    for file in files:
        if log := LOG_NAME.fullmatch(file.name):
            found[file.parent, log[2] or ""].logs[log[1]] = file
        elif results := _RESULTS_NAME.fullmatch(file.name):
            found[file.parent, results[1] or ""].results_file = file
    evaluations = [found[key] for key in sorted(found, key=lambda key: key[1])]
    if not path.is_dir():
        evaluations = [
            own for own in evaluations if {own.results_file, *own.logs.values()} & {*named}
        ]
    if not evaluations:
        raise TcrError(
            f"{path} {'holds' if path.is_dir() else 'is'} no results_DATE.json or "
            "samples_TASK_DATE.jsonl. lm_eval writes them when it finishes, given --output_path "
            "and --log_samples."
        )
    return evaluations


def load_results(evaluation: Evaluation, only: Path) -> None:
    """Reads the results file, and checks that no log is missing, unless `only` names one."""
    if evaluation.results_file:
        rows = [row for _, row in json_rows(evaluation.results_file)]
        if len(rows) != 1 or not isinstance(rows[0], dict) or "results" not in rows[0]:
            raise TcrError(
                f"{evaluation.results_file} is empty, or not lm-eval's results. Repeat the run."
            )
        evaluation.results = rows[0]
    if only in evaluation.logs.values():
        evaluation.logs = {task: log for task, log in evaluation.logs.items() if log == only}
    elif not evaluation.logs:
        raise TcrError(
            f"{evaluation.path} has no samples_*.jsonl beside it. Run lm_eval with --log_samples."
        )
    elif missing := set(evaluation.get("configs")) - set(evaluation.logs):
        raise TcrError(
            f"{evaluation.path} lists {min(missing)}, whose samples_*.jsonl is missing. The run "
            "may have been stopped while it wrote: repeat it, or name a single log."
        )
