"""Shares work among the processes of one launch. Each takes the next piece when it is free."""

import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from lm_eval_tcr.runs.cells import Cell

# Each piece reads the demonstrations anew, and ends on a batch that is not full.
SMALLEST_PIECE = 16
# A piece takes at most this much of a process's part of what is left, so that all end together.
_SHARE_OF_THE_REST = 2 / 3
T = TypeVar("T")


class Piece(NamedTuple):
    """Some of a cell's problems, and the seconds that each is expected to take."""

    cell: Cell
    problems: Sequence[int]
    seconds: float


def divided(pieces: list[Piece], processes: int, smallest: int = SMALLEST_PIECE) -> list[Piece]:
    """Whole cells at first, and smaller and smaller parts towards the end."""
    if processes == 1:
        return pieces
    left, parts = sum(len(own.problems) * own.seconds for own in pieces), []
    for cell, problems, seconds in pieces:
        while True:
            fair = math.ceil(_SHARE_OF_THE_REST * left / processes / seconds)
            size = max(smallest, fair)
            size = len(problems) if len(problems) - size < smallest else size
            parts.append(Piece(cell, problems[:size], seconds))
            left, problems = left - size * seconds, problems[size:]
            if not problems:
                break
    return parts


class Team:
    """Claims are made under a name that is new to each launch, so none outlives a kill."""

    def __init__(self, folder: Path) -> None:
        self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self.leads = os.environ.get("RANK", "0") == "0"
        self._folder = folder
        self._claims = folder

    def agreed(self, value: T) -> T:
        """The first process's value, once every process has come this far."""
        if self.processes == 1:
            return value
        values: list[Any] = [None] * self.processes
        torch.distributed.all_gather_object(values, value)
        return values[0]

    def share(self, items: Iterable[T]) -> Iterator[T]:
        """This process's part of the first one's items. It ends when all have been dealt with."""
        name, everything = self.agreed((uuid.uuid4().hex, list(items)))
        self._claims = self._folder / name
        yield from (item for index, item in enumerate(everything) if self.claim(str(index)))
        self.agreed(None)
        if self.leads:
            shutil.rmtree(self._claims, ignore_errors=True)

    def claim(self, name: str) -> bool:
        """True for only one process, while the items of one `share` are dealt with."""
        if self.processes > 1:
            try:
                (self._claims / name).mkdir(parents=True)
            except FileExistsError:
                return False
        return True
