"""Splits JSONL, a JSON array or CSV into records. A broken record costs only itself."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.text_files import MAX_FILE_BYTES, read_text

# Finding the next record after broken syntax can cost a pass over the file.
MAX_BROKEN_RECORDS = 1000
HEADER_WITHIN_LINES = 20

_AS_PANDAS = 'as pandas does with to_json(orient="records")'
_DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_JSON_START = re.compile(r"(?:\A|[\r\n])[ \t]*(?:\{|\[\s*[{\]\[\"\d])")
_BETWEEN_OBJECTS = re.compile(r"[\s,\]\ufeff]*")
_NEXT_OBJECT = re.compile(r"[\r\n][ \t]*(?=\{)|\Z")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")


class ColumnError(TcrError):
    """A table lacks a column, or has no header that shows it to be a table."""


class Place(NamedTuple):
    path: Path
    line: int  # where the record starts
    item: int = 1  # among the records on that line
    name: str = ""  # in place of both, where a file has no lines to speak of; `line` is then 0

    def __str__(self) -> str:
        if self.name:
            return f"{self.path}, {self.name}"
        return f"{self.path}, line {self.line}" + (f", item {self.item}" if self.item > 1 else "")


@dataclass(frozen=True)
class Record:
    place: Place
    fields: dict[str, Any]  # names in lower case; numbers as they were written


@dataclass(frozen=True)
class BadRow:
    place: Place
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


def json_values(path: Path, text: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each value of a file that a program wrote, with its line. Here any damage is an error."""
    text = read_text(path) if text is None else text
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
    while start := _NEXT_VALUE.search(text, position):
        position = start.start()
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            raise TcrError(
                f"{path}, line {line}: the JSON is cut off or damaged. If the run was stopped "
                "while it wrote, repeat it."
            ) from None
        yield line, value


def read_records(path: Path, columns: Sequence[str]) -> Iterator[Record | BadRow]:
    return split_records(path, read_text(path), columns)


def split_records(path: Path, text: str, columns: Sequence[str]) -> Iterator[Record | BadRow]:
    """The records of a file, whose content tells its format. A table must have `columns`."""
    if not text.strip():
        raise TcrError(f"{path} is empty")
    first_lines = _LINE.findall(text[:100_000])[:HEADER_WITHIN_LINES]
    for index, line in enumerate(first_lines):
        if _JSON_START.match("".join(first_lines[index:])):
            records = _json_records(path, text, sum(map(len, first_lines[:index])))
            return _unless_a_data_frame(records, columns)
        for delimiter in _DELIMITERS:
            header = next(_cells([line], delimiter, spaced=True, strict=False))
            names = [_name(cell) for cell in header]
            if len(set(columns) & set(names)) >= 2:
                _check_header(Place(path, index + 1), names, columns)
                lines = _LINE.findall(text)
                return _table_records(path, lines, index + 1, names, columns, delimiter)
    raise ColumnError(
        f"{path} is not JSONL, a JSON array, or CSV whose header names {', '.join(columns)}"
    )


def _name(key: str) -> str:
    return key.strip().strip("\ufeff\u200b\"'").lower()


def _repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            return name
        seen.add(name)
    return None


def _too_broken(place: Place) -> TcrError:
    return TcrError(f"{place}: over {MAX_BROKEN_RECORDS:,} broken records; export the file again")


class _Object(dict[str, Any]):
    """A JSON object that remembers its keys, since a plain one hides a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.names = [_name(key) for key, _ in pairs]


def _json_records(path: Path, text: str, position: int) -> Iterator[Record | BadRow]:
    # Numbers stay text: a float would round a 17-digit target.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_Object)
    position = _skip(text, position)
    position += text.startswith("[", position)
    newline = "\n" if "\n" in text else "\r"
    place, counted, broken = Place(path, 1, 0), 0, 0
    while (position := _skip(text, position)) < len(text):
        lines = text.count(newline, counted, position)
        place = Place(path, place.line + lines, 1 if lines else place.item + 1)
        counted = position
        if text.startswith(("#", "//", "```"), position):
            position = _end_of(_REST_OF_LINE.match(text, position))
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            if (broken := broken + 1) > MAX_BROKEN_RECORDS:
                raise _too_broken(place) from None
            reason = getattr(error, "msg", "nested too deeply").removesuffix(" at")
            extent = ", so the rest of the line is skipped" if place.item > 1 else ""
            yield BadRow(place, f"not valid JSON ({reason.removesuffix(' starting')}){extent}")
            position = _resume(text, position)
            continue
        if not isinstance(value, _Object):
            yield BadRow(place, f"not a JSON object; write each row as {{...}}, {_AS_PANDAS}")
        elif name := _repeated(value.names):
            yield BadRow(place, f"the field {name!r:.60} is there twice; keep one")
        else:
            yield Record(place, dict(zip(value.names, value.values(), strict=False)))


def _unless_a_data_frame(
    records: Iterator[Record | BadRow], columns: Sequence[str]
) -> Iterator[Record | BadRow]:
    """pandas writes a whole table as one JSON value, in all of its forms but "records"."""
    opening = list(itertools.islice(records, 2))
    if len(opening) == 1 and isinstance(only := opening[0], Record):
        fields, wanted = only.fields, set(columns)
        by_column = sum(isinstance(fields.get(name), dict | list) for name in wanted) >= 2
        by_index = bool(fields) and all(
            isinstance(row, _Object) and len(wanted & set(row.names)) >= 2
            for row in fields.values()
        )
        if by_column or by_index or ("data" in fields and fields.keys() & {"columns", "schema"}):
            raise TcrError(
                f"{only.place.path} holds a whole table in one JSON object. Write one for each "
                f"row, {_AS_PANDAS}."
            )
    yield from itertools.chain(opening, records)


def _resume(text: str, position: int) -> int:
    """Where to read on after a broken record: the next line, unless the record spans several."""
    end_of_line = _end_of(_REST_OF_LINE.match(text, position))
    if text[position:end_of_line].strip() != "{":
        return end_of_line
    return _end_of(_NEXT_OBJECT.search(text, position))


def _skip(text: str, position: int) -> int:
    return _end_of(_BETWEEN_OBJECTS.match(text, position))


def _end_of(match: re.Match[str] | None) -> int:
    assert match is not None  # each of these patterns can match nothing
    return match.end()


def _cells(lines: Iterable[str], delimiter: str, *, spaced: bool, strict: bool = True) -> Any:
    csv.field_size_limit(MAX_FILE_BYTES)
    # Python 3.10 refuses a NUL, which a model can write.
    lines = (line.replace("\0", "\ufffd") for line in lines)
    return csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=spaced)


def _check_header(place: Place, names: list[str], columns: Sequence[str]) -> None:
    if missing := [column for column in columns if column not in names]:
        raise ColumnError(f"{place}: the header has no column {missing[0]}; add or rename one")
    if name := _repeated(names):
        raise TcrError(f"{place}: the header has the column {name!r:.60} twice; keep one")


def _table_records(
    path: Path,
    lines: list[str],
    start: int,
    names: list[str],
    columns: Sequence[str],
    delimiter: str,
) -> Iterator[Record | BadRow]:
    width = max(index for index, name in enumerate(names) if name) + 1
    # A response's leading space counts in its spans, so it goes only if the header has one too.
    spaced = f"{delimiter} " in lines[start - 1]
    broken = 0
    # After a broken quote nothing marks where the row ends, until a whole row turns up.
    lost: Place | None = None
    while start < len(lines):
        place = Place(path, start + 1)
        remaining = (lines[index] for index in range(start, len(lines)))
        reader = _cells(remaining, delimiter, spaced=spaced)
        try:
            cells = next(reader)
        except csv.Error:
            if (broken := broken + 1) > MAX_BROKEN_RECORDS:
                raise _too_broken(place) from None
            start, lost = start + 1, lost or place
            continue
        start += reader.line_num
        if "".join(cells).strip() in ("", "```") or [_name(cell) for cell in cells] == names:
            continue
        needed = width - 1 if names[width - 1] not in columns else width
        if len(cells) >= needed and not "".join(cells[width:]).strip():
            if lost:
                yield _broken_quote(lost, place.line - 1)
                lost = None
            yield Record(place, dict(zip(names, cells, strict=False)))
        elif not lost:
            yield BadRow(
                place,
                f"{len(cells)} cells under {width} columns; put a cell in quotes if it holds "
                f"{delimiter!r} or a line break",
            )
    if lost:
        yield _broken_quote(lost, len(lines))


def _broken_quote(place: Place, last_line: int) -> BadRow:
    extent = f", so all up to line {last_line} is skipped" if last_line > place.line else ""
    return BadRow(place, f'a quote is unclosed or stray{extent}; inside a cell, write it as ""')
