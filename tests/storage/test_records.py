"""Files as people save them read like clean ones, and a broken record costs only itself."""

import csv
import io
import json
import random

import pandas as pd
import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage import records, text_files
from lm_eval_tcr.storage.records import BadRow, Record, read_records

COLUMNS = ("task", "question", "response")
ROWS = [
    {"task": "llc", "question": 'Take "caf\u00e9", then; go', "response": " 1. a\n2. b\u2019"},
    {"task": "mdm", "question": "1 * 2", "response": "2"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)


def table(delimiter=",", header=COLUMNS, end="\n"):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "rows.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(path, COLUMNS))

    return read


SAVED = {
    "jsonl": JSONL,
    "jsonl with crlf and blank lines": JSONL.replace("\n", "\r\n\r\n"),
    "jsonl with cr": JSONL.replace("\n", "\r"),
    "jsonl with a title and a comment": "[Run 3] answers\n" + JSONL + "# the end\n",
    "jsonl with capitals": JSONL.replace('"task"', '"Task "'),
    "array": ARRAY,
    "array on one line": json.dumps(ROWS),
    "array with a trailing comma": ARRAY.replace("}\n]", "},\n]"),
    "array in a code fence": f"```json\n{ARRAY}\n```\n",
    "csv": table(),
    "csv in a code fence": f"```csv\n{table()}```\n",
    "semicolons": "sep=;\n" + table(";"),
    "tabs": table("\t"),
    "crlf": table(end="\r\n"),
    "header case": table(header=("Task", " QUESTION", "Response ")),
    "title and empty rows": "Results, by task\n,,\n" + table() + ",,\n\n",
    "header twice": table() + "task,question,response\n",
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_saved_forms_read_alike(read, form, encoding):
    assert [record.fields for record in read(SAVED[form].encode(encoding))] == ROWS


def test_a_record_is_placed_at_its_first_line(read):
    assert [r.place.line for r in read("title\n\n" + table())] == [4, 6]
    assert [r.place.line for r in read(ARRAY)] == [2, 7]
    assert str(read(json.dumps(ROWS))[1].place).endswith("line 1, item 2")


def test_numbers_keep_every_digit(read):
    [record] = read('{"target": 12345678901234567.0, "id": %s}' % ("9" * 5000))
    assert record.fields == {"target": "12345678901234567.0", "id": "9" * 5000}


def test_text_is_kept_exactly(read):
    [record] = read("task,question,response\nllc,q,  a\u2028b \n")
    assert record.fields["response"] == "  a\u2028b "
    assert read('task,question,response\r\nllc,q,"c\r\nd"')[0].fields["response"] == "c\r\nd"


def outline(rows):
    return [(type(row), row.place.line) for row in rows]


@pytest.mark.parametrize(
    "line",
    ['{"task": "llc", "resp', '{"task":', "oops", "3", '{"task": "a", "Task": "b"}', "[" * 100_000],
    ids=range(6),
)
def test_a_broken_json_line_costs_only_itself(read, line):
    rows = read(JSONL + line + "\n" + JSONL)
    assert outline(rows) == [(Record, 1), (Record, 2), (BadRow, 3), (Record, 4), (Record, 5)]


def test_a_broken_item_of_an_array_costs_only_itself(read):
    assert outline(read(ARRAY.replace('"llc",', '"llc"'))) == [(BadRow, 2), (Record, 7)]


@pytest.mark.parametrize("line", ["llc,q", "llc,q,1,234", 'llc,q,"open', 'llc,"a "b" c",r'])
def test_a_broken_csv_row_costs_only_itself(read, line):
    rows = read(f'task,question,response\na,b,c\n{line}\nd,"e",f\n')
    assert outline(rows) == [(Record, 2), (BadRow, 3), (Record, 4)]


def test_a_broken_quote_says_how_much_it_swallowed(read):
    bad, good = read('task,question,response\nllc,q,"say "a"\nmore\nend"\na,b,c\n')
    assert "up to line 4" in bad.reason
    assert good.place.line == 5


def test_a_guessed_encoding_is_never_silent(read, caplog):
    """One damaged byte makes a UTF-8 file pass for Windows-1252, which garbles its accents."""
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        read(JSONL.encode(encoding))
    assert not caplog.text
    first, second = read(JSONL.encode().replace(b"1 * 2", b"1 \xd7 2"))
    assert second.fields["question"] == "1 \xd7 2"
    assert "caf\xc3\xa9" in first.fields["question"]
    assert "read as cp1252" in caplog.text and "damaged" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_a_response_that_looks_like_noise_is_read_as_it_was_written(read, encoding):
    rng = random.Random(0)
    for length in (1, 5, 50, 500) * 5:
        row = ROWS[1] | {"response": "".join(map(chr, rng.choices(range(0x3000), k=length)))}
        assert read(json.dumps(row, ensure_ascii=False).encode(encoding))[0].fields == row


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        ('{"task": "\u201d\u201d'.encode()[:-1], "cut off or damaged"),
        (b"some prose\n", "not JSONL"),
        (b"task,question,output\n", "line 1: the header has no column response"),
        (b"task,question,response,Response\n", "'response' twice"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, message):
    with pytest.raises(TcrError, match=message):
        read(content)


def test_limits_are_enforced(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_BROKEN_RECORDS", 3)
    with pytest.raises(TcrError, match="line 6: over 3 broken"):
        read(JSONL + "{\n" * 9)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(TcrError, match="over the limit"):
        read(JSONL)


@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
def test_a_whole_data_frame_gets_a_word_about_orient(read, orient):
    with pytest.raises(TcrError, match='orient="records"'):
        read(pd.DataFrame(ROWS).to_json(orient=orient))
    assert [row.fields for row in read(pd.DataFrame(ROWS).to_json(orient="records"))] == ROWS
