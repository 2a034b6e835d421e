"""The cells of `tcr reproduce`: an lm-eval run for each method, task and seed."""

from pathlib import Path
from typing import NamedTuple

from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.storage.reproductions import CELL_FILE, CellRecord

# In the order of the tables' rows.
METHODS = (
    *("base", "dola", "rr", "sham", "random", "tcr", "ours", "focus", "random-gold", "tcr-gold"),
    *("lofit", "exp1", "exp2", "exp3"),
)


class Cell(NamedTuple):
    method: str
    task: str
    seed: int

    def __str__(self) -> str:
        return f"{self.method}/{self.task}/{self.seed}"

    @property
    def family(self) -> str:
        return family_name(self.task)

    def folder(self, out: Path) -> Path:
        return out / "runs" / str(self)


Records = dict[Cell, CellRecord]


def finished_cells(out: Path) -> Records:
    """A cell that was moved or copied to another name doesn't count."""
    records = {}
    for path in sorted(out.glob(f"runs/*/*/*/{CELL_FILE}")):
        record = CellRecord.read(path)
        cell = Cell(record.method, record.task, record.seed)
        if cell.folder(out) == path.parent:
            records[cell] = record
    return records
