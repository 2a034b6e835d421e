"""What a reading finds."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lm_eval_tcr.errors import TcrError

Status = Literal["correct", "error", "off_template", "incomplete"]
READERS = ("any", "template")  # what a user may ask for


def checked_reader(reader: object) -> str:
    if reader not in READERS:
        raise TcrError(f"reader is {reader!r:.40}; it must be {' or '.join(READERS)}.")
    return str(reader)


@dataclass(frozen=True)
class FirstError:
    """The first wrong value. `start` and `end` are a half-open span of the raw response.

    The span counts code points. `hop` is 0 before the first hop, and the last hop for a value in
    the conclusion or in MDM's additions. An early conclusion has the first hop that it leaves out,
    and an extra step the last hop plus 1; their span is that conclusion or step. The span of a
    step's wrong variant starts where the variants part. `hop` is None on a route that lacks the
    solver's hops, and `type` in a task that has no family. `expected` is empty if nothing is due.

    `source` says where else a misremembered value occurs. `element` is the wrong or missing one in
    a list, by its position from 1, or in a mapping, by its key.
    """

    type: int | None
    name: str
    hop: int | None
    start: int
    end: int
    expected: str
    found: str
    source: str | None = field(default=None, compare=False)
    element: int | str | None = field(default=None, compare=False)


class Verdict(NamedTuple):
    """The outcome if the text ended here. Its offsets count from the start of the text at hand."""

    status: Status
    error: FirstError | None = None
    doomed: bool = False
    slot: str | None = None
    answer: str | None = None  # from a conclusion in other words than the template's
    reach: int = 0  # how far the reading had to look
    steps: int = 0  # of the trace, that were read and found right
