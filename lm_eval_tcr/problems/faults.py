"""Errors that point at a file of a task pack."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from lm_eval_tcr.errors import TcrError


class PackError(TcrError):
    """A fault in a family's files. The message starts with the file."""


def _line(frame: FrameType, line: int) -> int:
    """A template runs as Python code, whose lines are not those of its file."""
    template = frame.f_globals.get("__jinja_template__")
    return template.get_corresponding_lineno(line) if template else line


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Report whatever goes wrong inside as a fault of `path`, with its line where known."""
    try:
        yield
    except PackError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [_line(frame, at) for frame, at in frames if frame.f_code.co_filename == str(path)]
        line = getattr(error, "lineno", None) or (lines[-1] if lines else None)
        where = f"{path}, line {line}" if line else str(path)
        label = "" if isinstance(error, TcrError) else f"{type(error).__name__}: "
        raise PackError(f"{where}: {label}{' '.join(str(error).split())}") from error
