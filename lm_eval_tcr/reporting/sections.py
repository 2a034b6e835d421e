"""What a view shows, apart from where: a terminal, a page, or files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
    folded: bool = False  # on a page, however short it is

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


@dataclass(frozen=True)
class Finding:
    """A sentence of a page's opening, with a link to where on the page it is shown."""

    text: str
    link: str = ""
    address: str = ""


@dataclass(frozen=True)
class Fold:
    """Blocks that a page shows on demand. Elsewhere they stand like any others."""

    title: str
    blocks: "Sequence[Block]"
    is_open: bool = False


Block = str | Notice | Finding | Table | Chart | Fold


def unfolded(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from unfolded(block.blocks) if isinstance(block, Fold) else [block]


def folded_if_many(notes: Sequence[Block], subject: str) -> list[Block]:
    return [Fold(f"{len(notes)} notes on {subject}", notes)] if len(notes) > 3 else [*notes]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]
