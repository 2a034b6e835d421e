"""A queue from which each process of a launch takes the next piece of work when it is free.

`StageRunner` deals its units out in turn, which suits many of one size. Cells are few and differ
widely in cost, so that would leave processes idle. On a machine with no GPU, set OMP_NUM_THREADS to
the cores that each process may use.
"""

import math
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from lm_eval_tcr.runs.cells import Cell
from lm_eval_tcr.runtime.distributed import process_count, process_rank

# Each piece prefills the demonstrations anew, and ends on a batch that is not full.
_SMALLEST_PIECE = 16
# A piece takes at most this much of a process's part of what is left, so that all end together.
_LARGEST_FRACTION = 2 / 3
T = TypeVar("T")


class Piece(NamedTuple):
    """Some of a cell's problems, and the seconds that each is expected to take."""

    cell: Cell
    problems: Sequence[int]
    seconds_each: float

    @property
    def seconds(self) -> float:
        return len(self.problems) * self.seconds_each


def split_up(pieces: list[Piece], processes: int, smallest: int = 0) -> list[Piece]:
    """Whole cells at first, and smaller and smaller parts towards the end."""
    if processes == 1:
        return pieces
    smallest = max(smallest, _SMALLEST_PIECE)
    seconds_left, parts = sum(piece.seconds for piece in pieces), []
    for cell, problems, seconds_each in pieces:
        while True:
            fair_size = math.ceil(_LARGEST_FRACTION * seconds_left / processes / seconds_each)
            size = max(smallest, fair_size)
            if len(problems) - size < smallest:
                size = len(problems)
            parts.append(Piece(cell, problems[:size], seconds_each))
            seconds_left, problems = seconds_left - parts[-1].seconds, problems[size:]
            if not problems:
                break
    return parts


def broadcast(value: T) -> T:
    """The first process's value, once every process has come this far."""
    if process_count() == 1:
        return value
    values: list[Any] = [None] * process_count()
    torch.distributed.all_gather_object(values, value)
    return values[0]


class WorkQueue:
    """A lock is a folder, under a name that is new to each `take`, so none outlives a kill."""

    def __init__(self, folder: Path) -> None:
        self._folder = self._locks = folder

    def take(self, items: Iterable[T]) -> Iterator[T]:
        """Those of the first process's items that fall to this one. It ends when all are done."""
        name, queued = broadcast((uuid.uuid4().hex, list(items)))
        self._locks = self._folder / name
        yield from (item for index, item in enumerate(queued) if self.try_lock(str(index)))
        broadcast(None)  # Waits for the others.
        if process_rank() == 0:
            shutil.rmtree(self._locks, ignore_errors=True)

    def try_lock(self, name: str) -> bool:
        """True for only one process in the course of one `take`."""
        if process_count() > 1:
            try:
                (self._locks / name).mkdir(parents=True)
            except FileExistsError:
                return False
        return True
