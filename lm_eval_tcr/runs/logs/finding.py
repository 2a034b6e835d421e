"""Finds what lm-eval wrote at a path: for each evaluation, its results file and sample logs."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.lm_eval_logs import ResultsFile, RunConfig

# How many levels of folders are searched.
DEPTH = 4
_DATE = r"\d{4}-\d\d-\d\dT[\d.-]*\d"
# What a browser or a file manager adds to the name of a copy.
_COPY = r"(?i: ?\(\d+\)| (?:- )?copy.*)"
_LOG_NAME = re.compile(rf"samples_(?P<task>.+?)(?:_(?P<date>{_DATE}).*|{_COPY}?)\.jsonl")
_RESULTS_NAME = re.compile(rf"(?:results|.+_(?P<date>{_DATE})){_COPY}?\.json")


@dataclass(eq=False)
class Evaluation:
    """The files of one call of lm-eval."""

    results_file: Path | None = None
    logs: dict[str, Path] = field(default_factory=dict)  # by task
    date: str = ""
    copies: list[Path] = field(default_factory=list)  # of its logs, which are not read
    single_log: bool = False  # the user named a log, so the others may be missing
    log_text: str | None = None  # of that log, if it is already read

    @property
    def path(self) -> Path:
        return self.results_file or next(iter(self.logs.values()))

    @cached_property
    def results(self) -> ResultsFile:
        """Empty if there is no results file."""
        return ResultsFile.read(self.results_file) if self.results_file else ResultsFile()

    @property
    def config(self) -> RunConfig:
        return self.results.config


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
    named = [path] if path.exists() or text is not None else _dated_files(path)
    if not named:
        raise TcrError(f"{path} does not exist. Name the --output_path of an lm_eval run.")
    # What was named goes first, so that it is never set aside as a copy.
    nearby = _grouped(dict.fromkeys([*named, *_originals_first(path.parent.glob("*.json*"))]))
    if evaluations := [evaluation for evaluation in nearby if evaluation.results_file in named]:
        return evaluations
    for evaluation in nearby:
        if logs := {task: log for task, log in evaluation.logs.items() if log == path}:
            return [replace(evaluation, logs=logs, copies=[], single_log=True, log_text=text)]
    return [Evaluation(logs={path.stem: path}, single_log=True, log_text=text)]


def files_under(folder: Path, pattern: str) -> list[Path]:
    paths = (path for depth in range(DEPTH) for path in folder.glob("*/" * depth + pattern))
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def is_named_by_lm_eval(path: Path) -> bool:
    """Whether the path is a log with lm-eval's date, or the --output_path of dated files."""
    return has_date(path) if path.exists() else bool(_dated_files(path))


def has_date(log: Path) -> bool:
    name = _LOG_NAME.fullmatch(log.name)
    return bool(name and name["date"])


def _dated_files(path: Path) -> list[Path]:
    """Given --output_path NAME.json, lm-eval writes NAME_DATE.json."""
    dated = f"{glob.escape(path.stem)}_[0-9][0-9][0-9][0-9]-*.json"
    return list(path.parent.glob(dated)) if path.suffix == ".json" else []


def _originals_first(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda file: (len(file.name), file))


def _grouped(files: Iterable[Path]) -> list[Evaluation]:
    """Of files with one task and date, the first is read and the others are its copies."""
    groups: dict[tuple[str, Path], Evaluation] = {}
    for file in files:
        log = _LOG_NAME.fullmatch(file.name)
        if name := log or _RESULTS_NAME.fullmatch(file.name):
            date = name["date"] or ""
            group = groups.setdefault((date, file.parent), Evaluation(date=date))
            if not log:
                group.results_file = group.results_file or file
            elif group.logs.setdefault(log["task"], file) != file:
                group.copies.append(file)
    evaluations = []
    for (date, folder), group in sorted(groups.items()):
        if date or group.results_file:
            evaluations.append(group)
            continue
        # Renamed logs belong to the folder's one results file, if that has no logs.
        dated = [other for (_, place), other in groups.items() if place == folder and other.date]
        if len(dated) == 1 and not dated[0].logs:
            dated[0].logs, dated[0].copies = group.logs, group.copies
        else:
            evaluations += [
                Evaluation(logs={task: log}, copies=group.copies)
                for task, log in group.logs.items()
            ]
    return evaluations
