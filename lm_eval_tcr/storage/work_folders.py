"""The `work/` folder of a command's `--out`: its results so far, one small unit a file.

A file appears whole or not at all, so a command that is killed loses one unit at most. The record,
`work/<command>.json`, holds the settings that all units were made with. Its version is that of the
whole folder.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.formats import FormatError, Stored, Versioned
from lm_eval_tcr.storage.text_files import write_whole

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class WorkRecord(Versioned):
    settings: dict[str, Any]
    # The model's. The first release recorded none.
    config: dict[str, Any] | None = None


class WorkFolder:
    """A unit's name is its path below `work/`, without the ending."""

    def __init__(self, out: str | os.PathLike[str], command: str) -> None:
        self.out, self.command = Path(out).expanduser(), command
        self.path = self.out / "work"

    def check_out(self) -> None:
        """The command must replace nobody else's files, and join no other command's work."""
        if self.out.exists() and not self.out.is_dir():
            raise TcrError(f"{self.out} is a file. Give --out a new or empty folder.")
        present = {*self.out.glob("[!.]*"), *self.path.glob("*.json")} - {self.path}
        if present and not self.is_started:
            raise TcrError(
                f"{self.out} holds other files than tcr {self.command}'s. "
                "Give --out a new or empty folder."
            )

    @property
    def is_started(self) -> bool:
        return self.has(self.command)

    def record(self) -> WorkRecord:
        try:
            return WorkRecord.from_json(self.read(self.command, object))
        except FormatError:
            raise TcrError(
                f"{self.path} is not a work folder of format {WorkRecord.VERSION}, which this "
                "release reads. Upgrade, or give another folder."
            ) from None

    def file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def tensor_file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        return self.file(name).exists()

    def read(self, name: str, shape: type[T]) -> T:
        """`shape` is the type that the unit must have, such as `list[Trajectory]`."""
        try:
            return _adapter(shape).validate_python(json.loads(self.file(name).read_bytes()))
        except (OSError, ValueError):
            raise damaged(self.file(name)) from None

    def write(self, name: str, data: Any) -> None:
        """`data` is JSON, in which stored models and dataclasses may stand."""
        write_whole(self.file(name), json.dumps(data, default=_as_json).encode())


def damaged(path: Path, to_delete: Path | None = None) -> TcrError:
    return TcrError(f"{path} is damaged. Delete {to_delete or 'it'}, and it is computed again.")


def _as_json(value: Any) -> dict[str, Any]:
    return value.to_json() if isinstance(value, Stored) else asdict(value)
