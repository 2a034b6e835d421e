"""Reads a file as text, in whichever encoding it was saved; and writes one whole."""

import codecs
import logging
import re
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from lm_eval_tcr.errors import TcrError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 500_000_000
STANDARD_INPUT = Path("-")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed; unpack it first",
    b"PAR1": "a Parquet file; export it as JSONL",
}


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    for magic, advice in _NOT_TEXT.items():
        if data.startswith(magic):
            raise TcrError(f"{path} is {advice}")
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _decode_damaged(path, data, encoding, error.start)
    return text.lstrip("\ufeff").rstrip("\x1a\x00")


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


def _read_bytes(path: Path) -> bytes:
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


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    start = data[:200]
    for zeros, encoding in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"


def _decode_damaged(path: Path, data: bytes, encoding: str, offset: int) -> str:
    text = data.decode(encoding, "replace")
    line = data[:offset].decode(encoding, "replace").count("\n") + 1
    # One sound multi-byte character shows that the file is UTF-8 with some damage.
    if encoding == "utf-8" and not re.search("[^\x00-\x7f\ufffd]", text):
        logger.warning("%s, line %d: not UTF-8, so the file is read as Windows-1252", path, line)
        return data.decode("cp1252", "replace")
    logger.warning("%s, line %d: damaged characters are read as U+FFFD", path, line)
    return text
