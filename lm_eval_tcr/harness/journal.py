"""Finished responses, on disk as soon as they exist, so that a killed run can resume.

A journal is a folder for one model and its settings. Each process appends to a file of its own and
reads them all, so a run may resume with any number of processes.
"""

import atexit
import json
import logging
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.formats import VersionError
from lm_eval_tcr.storage.paths import check_writable
from lm_eval_tcr.storage.traces import JournalLine, Response

logger = logging.getLogger(__name__)

# Files of runs that this process has completed. They go at exit, once the results are saved.
_spent: set[Path] = set()


def journal_root(option: Any) -> Path | None:
    """The folder that the `journal` argument stands for, made and known to be writable."""
    if option is False:
        return None
    is_default = option is None or option is True
    root = _default_root() if is_default else Path(str(option)).expanduser()
    try:
        check_writable(root, "journal", folder=True)
    except TcrError:
        if not is_default:
            raise
        logger.warning(
            "A killed run can't resume, since %s is not writable. Pass journal=DIR.", root
        )
        return None
    return root


def _default_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "lm_eval_tcr" / "journal"


class Journal:
    def __init__(self, root: Path, identity: str) -> None:
        self.folder = root / identity
        self._temporary = root == _default_root()
        self._file = self.folder / f"{uuid.uuid4().hex}.jsonl"

    def read(self) -> dict[str, Response]:
        return {line.key: line.response for path in self._files() for line in _lines(path)}

    def add(self, key: str, response: Response) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(JournalLine(key=key, response=response).to_bytes())
        except OSError as error:
            raise TcrError(
                f"The journal in {self.folder} can't be written ({error.strerror}).\n"
                "Make room and run the command again: the responses that it holds are kept."
            ) from None

    def complete(self, keys: set[str]) -> None:
        """Lets go of the files that hold only these responses; another run's stay."""
        if self._temporary:
            for path in self._files():
                held = {line.key for line in _lines(path)}
                if held and held <= keys:
                    _spent.add(path)
            self._file = self.folder / f"{uuid.uuid4().hex}.jsonl"

    def _files(self) -> list[Path]:
        return sorted(set(self.folder.glob("*.jsonl")) - _spent)


def _lines(path: Path) -> list[JournalLine]:
    lines = []
    with suppress(FileNotFoundError):
        for text in path.read_bytes().splitlines():
            try:
                lines.append(JournalLine.from_json(json.loads(text)))
            except VersionError as error:
                raise TcrError(
                    f"The journal {path} can't be read: {error}. "
                    "Upgrade, or pass another journal=DIR."
                ) from None
            except ValueError:
                continue  # A kill can cut a line short. That response is written again.
    return lines


def retain() -> set[Path]:
    """Keeps the files of the runs completed so far, whose results may never be saved."""
    files = set(_spent)
    _spent.clear()
    return files


def release(files: set[Path]) -> None:
    _spent.update(files)


@atexit.register
def _remove_spent() -> None:
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return  # The program died of an exception, perhaps before it saved its results.
    for path in _spent:
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()
