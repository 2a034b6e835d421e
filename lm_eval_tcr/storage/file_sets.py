"""Replaces a set of files in a folder that may also hold files of the user's."""

import hashlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.formats import Versioned

MANIFEST = ".tcr-export.json"


class Manifest(Versioned):
    sha256: dict[str, str]  # of each file of the set, by name


def replace_files(folder: Path, files: dict[str, bytes], unlisted: Iterable[str] = ()) -> None:
    """Removes the last set's other files, but none that has been edited since.

    In a folder with no manifest, the last set is what matches the patterns in `unlisted`.
    """
    hashes = {name: _sha256(data) for name, data in files.items()}
    manifest = Manifest(sha256=hashes).to_bytes(indent=1)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # All is written before anything is touched, so a full disk leaves the last set whole.
        with tempfile.TemporaryDirectory(prefix=".", suffix=".part", dir=folder) as drafts:
            contents = {MANIFEST: manifest} | files
            for name, data in contents.items():
                Path(drafts, name).write_bytes(data)
            for path in _last_set(folder, unlisted):
                path.unlink()
            for name in contents:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise TcrError(f"{folder} can't be written: {error.strerror}.") from None


def _last_set(folder: Path, unlisted: Iterable[str]) -> list[Path]:
    present = [path for path in folder.iterdir() if path.is_file()]
    try:
        hashes = Manifest.read(folder / MANIFEST).sha256
    except TcrError:
        patterns = list(unlisted)
        return [path for path in present if any(map(path.match, patterns))]
    listed = (path for path in present if path.name in hashes)
    return [path for path in listed if hashes[path.name] == _sha256(path.read_bytes())]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
