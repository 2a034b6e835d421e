"""What a view shows, apart from where: a terminal, a page, or files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.runs.run import ANSWER, CHAIN, ERROR_PREFIX
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.lm_eval_logs import UNFILTERED
from lm_eval_tcr.storage.measurements import Measured

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell = str | int | float | Estimate | None
Rows = list[list[Cell]]
METRIC_TITLES = {ANSWER: "final answer right", CHAIN: "whole chain right"}


def type_title(metric: str) -> str:
    return metric.removeprefix(ERROR_PREFIX).replace("_", " ")


def metric_label(metric: str, filter_name: str) -> str:
    return metric if filter_name == UNFILTERED else f"{metric} ({filter_name})"


def estimate_of(mean: Measured | None, **style: Any) -> Estimate | None:
    return Estimate(mean.value, mean.ci, **style) if mean else None


def cell_text(cell: Cell) -> str:
    if cell is None:
        return "-"
    text = f"{cell:.3g}" if isinstance(cell, float) else str(cell)
    return " ".join(printable(text).split())


@dataclass(frozen=True)
class Table:
    name: str  # of its exported files
    caption: str
    header: list[str]
    rows: Rows
    notes: Sequence[str] = ()  # what its section says, for a file that stands alone

    @property
    def numeric(self) -> list[bool]:
        columns = range(len(self.header))
        return [not any(isinstance(row[i], str) for row in self.rows) for i in columns]


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    draw: Callable[[], "Figure"]


@dataclass(frozen=True)
class Notice:
    text: str


Block = str | Notice | Table | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
