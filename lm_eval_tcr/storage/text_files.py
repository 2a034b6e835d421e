"""Reads a file as text, in whichever encoding it was saved; and writes one whole."""

import logging
import math
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from lm_eval_tcr.errors import TcrError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 500_000_000
STANDARD_INPUT = Path("-")

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it first",
    b"PAR1": "a Parquet file; export it as JSONL",
}


def read_text(path: Path) -> str:
    return decoded(path, read_bytes(path))


def decoded(path: Path, data: bytes) -> str:
    for magic, advice in _NOT_TEXT.items():
        if data.startswith(magic):
            raise TcrError(f"{path} is {advice}")
    # A model's text can look like noise in any encoding. So of those that fit the whole file, the
    # choice goes by its first bytes alone, which are a header or a JSON key.
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=24,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise TcrError(f"{path} is not text, or is cut off or damaged; save it again as UTF-8")
    if match.encoding != "utf_8" and not match.bom:
        logger.warning(
            "%s is not plain UTF-8, so it is read as %s. If it is UTF-8 that is cut off or "
            "damaged, its other characters are misread too: save it again.",
            *(path, match.encoding),
        )
    return str(match).lstrip("\ufeff").rstrip("\x1a\x00")


def write_whole(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise TcrError(f"{path} can't be written: {error.strerror}.") from None


def read_bytes(path: Path) -> bytes:
    too_large = TcrError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB; split it")
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        elif path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        else:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise TcrError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    return data
