"""The folder of `tcr reproduce`: an lm-eval run for each method, task and seed."""

import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.text_files import write_whole

FORMAT = 1
RECORD = "cell.json"
# Which cells the tables are made of, and what they were asked with.
LAYOUT = "work/layout.json"
METHODS = (
    *("base", "dola", "rr", "sham", "random", "tcr", "ours", "random-gold", "tcr-gold"),
    *("lofit", "exp1", "exp2", "exp3"),
)


class Cell(NamedTuple):
    method: str
    task: str
    seed: int

    def __str__(self) -> str:
        return f"{self.method}/{self.task}/{self.seed}"

    def folder(self, out: Path) -> Path:
        return out / "runs" / str(self)


@dataclass(frozen=True)
class Timing:
    """Seconds of decoding, and the responses that they gave. A kill loses the times in hand."""

    responses: int = 0
    wall: float = 0.0
    processor: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Timing"]) -> "Timing":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


def read_stored(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise TcrError(f"{path} is damaged. Delete it, and it is computed again.") from None
    if version != FORMAT:
        raise TcrError(f"{path} has format {version!r}, and this release reads {FORMAT}. Upgrade.")
    return stored


def write_stored(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, (json.dumps({"format": FORMAT} | content, indent=1) + "\n").encode())


def finished_cells(out: Path) -> dict[Cell, dict[str, Any]]:
    """Each one's record. A cell that was moved or copied to another name doesn't count."""
    records = {}
    for path in sorted(out.glob(f"runs/*/*/*/{RECORD}")):
        record = read_stored(path)
        cell = Cell(record["method"], record["task"], record["seed"])
        if cell.folder(out) == path.parent:
            records[cell] = record
    return records
