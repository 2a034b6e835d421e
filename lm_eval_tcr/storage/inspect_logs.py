"""Logs of Inspect, the UK AI Security Institute's framework, in its .eval and .json formats."""

import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm_eval_tcr.errors import TcrError, first_fault
from lm_eval_tcr.storage.chat import Generation, Message, question_in
from lm_eval_tcr.storage.formats import Stored
from lm_eval_tcr.storage.records import BadRow, Place
from lm_eval_tcr.storage.text_files import MAX_FILE_BYTES

_VERSION = 2
_HEADERS = ("header.json", "_journal/start.json")  # a run that was stopped has only the second
_ZSTANDARD = 93  # a zip compression method
_JSON_START = re.compile(r'\s*\{\s*"version":\s*\d+,\s*"status":\s*"\w+",\s*"eval":')
_ATTACHMENT = re.compile(r"(?:attachment|tc)://(\w+)")


class _Spec(Stored):
    task: str


class _Header(Stored):
    version: int = _VERSION
    status: str = "started"
    eval: _Spec
    samples: list[Any] | None = None


class _Choice(Stored):
    message: Message
    stop_reason: str = "unknown"


class _Output(Stored):
    choices: tuple[_Choice, ...] = ()


class _Error(Stored):
    message: str


class _Sample(Stored):
    id: str
    epoch: int
    input: list[Message] | str
    target: list[str] | str = ""
    choices: list[str] | None = None
    output: _Output = _Output()
    metadata: dict[str, Any] | None = None
    error: _Error | None = None
    invalidation: Any = None


def is_archive(path: Path, data: bytes) -> bool:
    """A workbook is a zip archive too. A log's first member is its header."""
    named = path.suffix == ".eval" or any(name.encode() in data[:100] for name in _HEADERS)
    return named and data.startswith(b"PK")


def starts_as_json_log(text: str) -> bool:
    """Inspect fixes the order of these fields, so even a log that is cut off shows them."""
    return _JSON_START.match(text) is not None


def is_json_log(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("eval"), dict) and {"version", "status", "plan"} <= fields.keys()


def read_json_log(
    path: Path, text: str, notify: Callable[[str], None]
) -> Iterator[Generation | BadRow]:
    header = _header(path, _parsed(path, text), notify)
    return _generations(path, header, header.samples or [])


def read_archive(
    path: Path, data: bytes, notify: Callable[[str], None]
) -> Iterator[Generation | BadRow]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise _damaged(path) from None
    # Of two members with one name, the later replaces the earlier.
    members = {member.filename: member for member in archive.infolist()}

    def read(name: str) -> Any:
        if members[name].file_size > MAX_FILE_BYTES:
            raise TcrError(f"{path} holds a sample over the limit of {MAX_FILE_BYTES // 10**6} MB")
        try:
            return _parsed(path, _unpacked(archive, data, members[name]))
        except (zipfile.BadZipFile, zlib.error, struct.error, OSError, RuntimeError, EOFError):
            raise _damaged(path) from None

    if not (name := next((name for name in _HEADERS if name in members), None)):
        raise TcrError(f"{path} is a zip archive, but no log of Inspect's: it has no header.json")
    if any(name.endswith("/skeleton.json") for name in members):
        raise TcrError(f"{path} stores samples in chunks; give the log that it was converted from")
    samples = (read(name) for name in members if re.fullmatch(r"samples/.+\.json", name, re.S))
    return _generations(path, _header(path, read(name), notify), samples)


def _damaged(path: Path) -> TcrError:
    return TcrError(f"{path} is a log of Inspect's that is cut off or damaged; copy it again")


def _unpacked(archive: zipfile.ZipFile, data: bytes, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type != _ZSTANDARD:
        return archive.read(member)
    import pyarrow  # zipfile knows Zstandard only from Python 3.14

    # The member's header has 30 bytes, and ends in the lengths of the two fields that follow it.
    start = member.header_offset + 30
    start += sum(struct.unpack_from("<HH", data, start - 4))
    packed = pyarrow.BufferReader(data[start : start + member.compress_size])
    content: bytes = pyarrow.CompressedInputStream(packed, "zstd").read(member.file_size)
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile
    return content


def _parsed(path: Path, content: str | bytes) -> Any:
    try:
        return json.loads(content, parse_int=str, parse_float=str)  # as in any row
    except (ValueError, RecursionError):
        raise _damaged(path) from None


def _header(path: Path, fields: Any, notify: Callable[[str], None]) -> _Header:
    try:
        header = _Header.model_validate(fields)
    except ValidationError as error:
        raise TcrError(f"{path} is no whole log of Inspect's: {first_fault(error)}") from None
    if header.version > _VERSION:
        raise TcrError(f"{path} has Inspect's format {header.version}; this reads up to {_VERSION}")
    if header.status != "success":
        notify(f"warning: {path} has the status {header.status!r}, so samples may be missing.")
    return header


def _generations(
    path: Path, header: _Header, samples: Iterable[Any]
) -> Iterator[Generation | BadRow]:
    number = 0
    for number, fields in enumerate(samples, 1):
        place = Place(path, 0, name=f"entry {number}")
        try:
            sample = _Sample.model_validate(_with_attachments(fields))
            place = Place(path, 0, name=f"sample {sample.id}, epoch {sample.epoch}")
            yield from _replies(place, header, sample, fields)
        except ValidationError as error:
            yield BadRow(place, f"not a sample of Inspect's: {first_fault(error)}")
        except TcrError as error:
            yield BadRow(place, str(error))
    if not number:
        raise TcrError(f"{path} holds no samples; run Inspect without --no-log-samples")


def _with_attachments(fields: Any) -> Any:
    """Inspect may store a text once, and refer to it by its hash."""
    if not isinstance(fields, dict) or not isinstance(stored := fields.get("attachments"), dict):
        return fields

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [resolved(item) for item in value]
        reference = _ATTACHMENT.fullmatch(value) if isinstance(value, str) else None
        return stored.get(reference[1], value) if reference else value

    return fields | {name: resolved(fields[name]) for name in ("input", "output") if name in fields}


def _replies(
    place: Place, header: _Header, sample: _Sample, fields: dict[str, Any]
) -> Iterator[Generation]:
    if sample.error:
        raise TcrError(f"the sample failed: {sample.error.message!r:.200}")
    if sample.invalidation:
        raise TcrError("the sample is marked as invalid")
    if sample.choices:
        raise TcrError("the sample is multiple choice, so its answer is only a label")
    if not (choices := sample.output.choices):
        raise TcrError("the sample has no output")
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    row = fields | {
        "task": (sample.metadata or {}).get("task") or header.eval.task.rpartition("/")[2],
        "question": question_in(sample.input),
        "target": targets[0] if len(targets) == 1 else None,
    }
    for index, choice in enumerate(choices):
        stop = choice.stop_reason
        cut_off = None if stop == "unknown" else stop in ("max_tokens", "model_length")
        response = {"response": choice.message.response(cut_off)}
        yield Generation(place, row | response, (sample.epoch - 1) * len(choices) + index, cut_off)
