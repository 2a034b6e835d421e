"""Checks where output goes, before the work that makes it."""

import tempfile
from pathlib import Path

from lm_eval_tcr.errors import TcrError


def check_writable(path: Path, option: str, *, folder: bool) -> None:
    """Makes the folder, or the file's folder, and tries a write there. `option` gave the path."""
    try:
        if folder and path.exists() and not path.is_dir():
            raise TcrError(f"{option} {path} is a file. Name a folder.")
        if not folder and path.is_dir():
            raise TcrError(f"{option} {path} is a folder. Name a file.")
        place = path if folder else path.parent
        place.mkdir(parents=True, exist_ok=True)
        # Permission bits say nothing of root, of a read-only mount or of a full disk.
        with tempfile.TemporaryFile(dir=place, buffering=0) as trial:
            trial.write(b"\0")
    except OSError as error:
        cause = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise TcrError(f"{option} {path} can't be written ({cause}). Name another place.") from None
