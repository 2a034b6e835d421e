"""Finds what lm-eval wrote in a RUN: for each evaluation, its results file and sample logs."""

import glob
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.text_files import read_text

DEPTH = 4
_DATE = r"\d{4}-\d\d-\d\dT[\d.-]*\d"
# What a browser or a file manager adds to the name of a copy.
_COPY = r"(?i: ?\(\d+\)| (?:- )?copy.*)"
_LOG_NAME = re.compile(rf"samples_(?P<task>.+?)(?:_(?P<date>{_DATE}).*|{_COPY}?)\.jsonl")
_RESULTS_NAME = re.compile(rf"(?:results|.+_(?P<date>{_DATE})){_COPY}?\.json")
_NEXT_ROW = re.compile(r"[^\s\ufeff]")
_SEEDS = ("random_seed", "numpy_seed", "torch_seed", "fewshot_seed")
WEIGHTS = "weights_sha256"
# Of the weights. Not every run records these, so one that lacks a hash conflicts with none.
HASHES = (WEIGHTS, "model_sha", "peft_sha", "delta_sha")
# What config.tcr holds besides settings.
COUNTS = ("run", "generation", "responses", "tokens", "triggers", "changed", "out_of_tokens")
# These change where a run's output goes, or how fast, and not what the model writes.
INCIDENTAL = {
    *("seed", "data_seed", "num_problems", "trace", "journal", "device", "version"),
    *("batch_size", "max_batch_size", "drafts", "fast_linear", "branch_memory", "parallelize"),
    *("num_concurrent", "max_retries", "timeout", "cache_dir", "gpu_memory_utilization"),
    *("tensor_parallel_size", "data_parallel_size"),
    *COUNTS,
}
# These are recorded for every mode, but `base` and `dola` make no use of them.
_OF_CORRECTION = ("heads", "skipped_heads", "selector", "tau", "combine")
_SECRET = re.compile(r"(^|_)(token|key|password|secret|headers?)$")
_PROMPT_FORMAT = ("chat_template_sha", "system_instruction_sha", "fewshot_as_multiturn")


@dataclass(eq=False)
class Evaluation:
    """One call of `lm_eval`. `results` is empty if its file is missing."""

    results_file: Path | None = None
    logs: dict[str, Path] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    date: str = ""
    copies: list[Path] = field(default_factory=list)  # of its logs, which are not read
    one_log: bool = False  # the user named a log, so the others may be missing
    text: str | None = None  # of that log, if it is already read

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
        settings |= {name: self.get("config").get(name) or None for name in HASHES}
        settings |= {
            "dtype": self.get("config").get("model_dtype") or settings.get("dtype"),
            "num_fewshot": self.get("n-shot").get(task),
            "split": self.get("configs", task, "metadata").get("split"),
            "task version": self.get("versions").get(task),
        }
        # What skip_basic did to this task counts, and not whether it was given.
        skipped = self.get("config", "tcr", "skipped_heads").get(task.rpartition("_")[0])
        settings |= {"skip_basic": None, "skipped_heads": skipped}
        plain = settings.get("mode") in ("base", "dola")
        hidden = INCIDENTAL.union(_OF_CORRECTION if plain else ())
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


def json_rows(path: Path, text: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each value with its line. Statistics on part of a file would mislead, so damage stops it."""
    text = read_text(path) if text is None else text
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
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


def is_named_by_lm_eval(path: Path) -> bool:
    """Whether the path's name has lm-eval's date, or is the --output_path of files that do."""
    if not path.exists():
        return bool(_dated_twins(path))
    return bool(log_date(path))


def log_date(log: Path) -> str | None:
    name = _LOG_NAME.fullmatch(log.name)
    return name["date"] if name else None


def _dated_twins(path: Path) -> list[Path]:
    """Given --output_path NAME.json, lm-eval writes NAME_DATE.json."""
    dated = f"{glob.escape(path.stem)}_[0-9][0-9][0-9][0-9]-*.json"
    return list(path.parent.glob(dated)) if path.suffix == ".json" else []


def find_evaluations(path: Path, text: str | None = None) -> list[Evaluation]:
    """Oldest first. A results file stands for its evaluation, and a sample log for its task.

    `text` is the content of a file that the caller has read, such as standard input.
    """
    if path.is_dir():
        if evaluations := _grouped(_originals_first(files_under(path, "*.json*"))):
            return evaluations
        raise TcrError(
            f"{path} holds no results_DATE.json or samples_TASK_DATE.jsonl. lm_eval writes them "
            "when it finishes, given --output_path and --log_samples."
        )
    named = [path] if path.exists() or text is not None else _dated_twins(path)
    if not named:
        raise TcrError(f"{path} does not exist. Name the --output_path of an lm_eval run.")
    # What was named goes first, so that it is never set aside as a copy.
    beside = _grouped(list(dict.fromkeys([*named, *_originals_first(path.parent.glob("*.json*"))])))
    if evaluations := [own for own in beside if own.results_file in named]:
        return evaluations
    found = next((own for own in beside if path in own.logs.values()), Evaluation())
    name = next((name for name, log in found.logs.items() if log == path), path.stem)
    return [replace(found, logs={name: path}, copies=[], one_log=True, text=text)]


def _originals_first(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda file: (len(file.name), file))


def _grouped(files: list[Path]) -> list[Evaluation]:
    """Of files with one task and date, the first is read and the others are its copies."""
    found: dict[tuple[Path, str], Evaluation] = {}
    for file in files:
        log = _LOG_NAME.fullmatch(file.name)
        if name := log or _RESULTS_NAME.fullmatch(file.name):
            date = name["date"] or ""
            own = found.setdefault((file.parent, date), Evaluation(date=date))
            if not log:
                own.results_file = own.results_file or file
            elif own.logs.setdefault(log["task"], file) != file:
                own.copies.append(file)
    evaluations = []
    for (folder, date), own in sorted(found.items(), key=lambda item: item[0][::-1]):
        if date or own.results_file:
            evaluations.append(own)
            continue
        # Renamed logs belong to the folder's one results file if that has lost its own.
        dated = [other for (place, _), other in found.items() if place == folder and other.date]
        if len(dated) == 1 and not dated[0].logs:
            dated[0].logs, dated[0].copies = own.logs, own.copies
        else:
            evaluations += [
                Evaluation(logs={k: log}, copies=own.copies) for k, log in own.logs.items()
            ]
    return evaluations


def load_results(evaluation: Evaluation) -> None:
    if evaluation.results_file:
        rows = [row for _, row in json_rows(evaluation.results_file)]
        if len(rows) != 1 or not isinstance(rows[0], dict) or "results" not in rows[0]:
            raise TcrError(
                f"{evaluation.results_file} is empty, or not lm-eval's results. Repeat the run."
            )
        evaluation.results = rows[0]
