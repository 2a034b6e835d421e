"""`tcr align`, from a file to what is printed."""

import json
import os
import subprocess
import sys

import pytest

from lm_eval_tcr.cli.main import main
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runs import judging

QUESTION = "17 + 48 - 25 = ? Please think step-by-step."
RIGHT = (
    "1. Start with 17.\n2. Add 48: 17 + 48 = 65.\n3. Subtract 25: 65 - 25 = 40.\n\n"
    "So, the final answer is 40."
)
WRONG_SUM = RIGHT.replace("= 65", "= 66")
WRONG_START = RIGHT.replace("with 17", "with 71")
TCR = [sys.executable, "-c", "from lm_eval_tcr.cli.main import main; main()", "align"]


def row(response=RIGHT, **fields):
    return {"task": "moas", "question": QUESTION, "response": response} | fields


def sample(texts, doc_id=0, filter_name="none", **doc):
    doc = {"id": f"p{doc_id}", "task": "moas_3", "question": QUESTION, "answer": "40"} | doc
    return {
        "doc_id": doc_id,
        "doc": doc,
        "target": doc["answer"],
        "resps": [texts],
        "filtered_resps": ["[invalid]"],
        "filter": filter_name,
    }


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(r) + "\n" for r in rows), encoding="utf-8")
    return path


def log_name(task, day=1):
    return f"samples_{task}_2026-01-0{day}T10-00-00.000001.jsonl"


@pytest.fixture
def align(tmp_path, capsys, caplog, monkeypatch):
    """Runs the command on a path or on rows; gives its exit status, output and messages."""

    def align(source, *options):
        path = write(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        monkeypatch.setattr(sys, "argv", ["tcr", "align", str(path), *options])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        shown = [json.loads(line) for line in out.splitlines()] if "--json" in options else out
        return stop.value.code, shown, err + caplog.text

    return align


def test_json_has_a_line_for_each_row(align):
    code, lines, _ = align([row(), row(WRONG_SUM), row(RIGHT[:30]), row("Forty.")], "--json")
    assert code == 0
    assert [(r["status"], r["answer"], r["target"], r["answer_correct"]) for r in lines] == [
        ("correct", "40", "40", True),
        ("error", "40", "40", True),
        ("incomplete", None, "40", False),
        ("off_template", "40", "40", True),
    ]
    start = WRONG_SUM.index("66")
    assert lines[0]["error"] is None
    assert lines[1]["error"] == {
        "source": None,
        "element": None,
        "type": 5,
        "name": get_family("moas").error_types[4].name,
        "hop": 2,
        "start": start,
        "end": start + 2,
        "expected": "65",
        "found": "66",
    }


@pytest.mark.parametrize("name", ["parity_nl", "mdm", "llc", "moas", "clf", "objc", "nums"])
def test_every_family_reads_its_solutions(align, name):
    problem = get_family(name).draw(4, 0)
    _, [line], messages = align([problem.row() | {"response": problem.solution}], "--json")
    assert (line["status"], line["answer"], line["id"]) == ("correct", problem.answer, problem.id)
    assert not messages


def test_an_unreadable_question_is_scored_on_its_target(align):
    rows = [
        row("It is \\boxed{1,204}.", question="How many?", target=1204),
        row("The answer is tails.", task="Parity-NL", question="Which?", target="Heads up"),
        row("#### 9007199254740992", task="big_gsm", target=9007199254740993),
    ]
    _, lines, messages = align(rows, "--json")
    assert "parity_nl: 1 scored on the answer alone" in messages
    assert [(r["answer"], r["target"], r["answer_correct"]) for r in lines] == [
        ("1204", "1204", True),
        ("tails", "heads", False),
        ("9007199254740992", "9007199254740993", False),
    ]
    assert {(r["status"], r["error"], r["answer_only"]) for r in lines} == {
        ("off_template", None, True)
    }


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row(task="maos"), "no task family 'maos'"),
        (row(task="moas_0"), "not 0"),
        (row(None), "no response"),
        (row(["a"]), "response must be text"),
        (row("x" * 301), "over the limit of 300"),
        (row(question="How many?"), "add a target"),
        (row(question="How many?", target="1.17E+15"), "write all its digits"),
        (row(question="How many?", target="1.000"), "write all its digits"),
        (row(task="parity_nl", target="yes"), "heads or tails"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_scored(align, monkeypatch, bad, cause):
    monkeypatch.setattr(judging, "MAX_CHARACTERS", 300)
    code, lines, messages = align([row(), bad, row()], "--json")
    assert code == 2
    assert [line["line"] for line in lines] == [1, 3]
    assert "line 2: " in messages
    assert cause in messages


def test_the_question_outranks_a_target_or_hop_count_with_a_warning(align):
    _, [line], messages = align([row(task="moas_9", target="41")], "--json")
    assert (line["task"], line["target"], line["answer_correct"]) == ("moas_3", "40", True)
    assert "the target is '41'" in messages
    assert "not moas_9" in messages


def test_an_error_is_marked_in_its_line(align):
    _, out, _ = align([row(WRONG_SUM)])
    assert (
        "    1. Start with 17.\n"
        "    2. Add 48: 17 + 48 = 66.\n"
        "                         ^^\n"
        "    expected 65, found 66\n"
    ) in out


@pytest.mark.parametrize(("starts", "keys"), [(3, ["1", "5"]), (2, ["5"])])
def test_key_types_have_thirty_percent_of_the_errors(align, starts, keys):
    _, out, _ = align([row(WRONG_START)] * starts + [row(WRONG_SUM)] * 7 + [row()] * 9, "--summary")
    assert [line.split()[0] for line in out.splitlines() if line.strip().endswith("key")] == keys
    assert f"9 correct, {starts + 7} error" in out
    assert "expected" not in out


def test_colour_in_a_terminal_and_a_response_stays_text(align, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _ = align([row("[/red] :smile: \x1b[2J\n" + WRONG_START)])
    assert "\x1b[1;31m71\x1b[0m" in out
    assert "[/red] :smile: \\x1b[2J" in out


def test_a_log_counts_each_raw_response_once(align):
    samples = [
        sample(texts, doc_id, filter_name)
        for filter_name in ("first", "majority")
        # The second problem was asked again to give two processes equal work.
        for doc_id, texts in enumerate([[RIGHT, WRONG_SUM], [RIGHT, RIGHT, RIGHT, RIGHT]])
    ]
    code, lines, _ = align(samples, "--json")
    assert code == 0
    assert [(r["id"], r["repeat"], r["status"]) for r in lines] == [
        ("p0", 0, "correct"),
        ("p0", 1, "error"),
        ("p1", 0, "correct"),
        ("p1", 1, "correct"),
    ]


FOREIGN = {"doc_id": 0, "doc": {"question": "2 + 2?"}, "target": "4", "resps": [["4"]]}


def test_a_folder_gives_the_newest_log_of_each_of_our_tasks(align, tmp_path):
    run = tmp_path / "out" / "model"
    write(run / log_name("moas_3", 1), [sample([WRONG_SUM])])
    write(run / log_name("moas_3", 2), [sample([RIGHT])])
    write(run / log_name("big_gsm"), [sample(["#### 40"], task="big_gsm")])
    write(run / log_name("gsm8k"), [FOREIGN])
    code, lines, messages = align(run.parent, "--json")
    assert code == 0
    assert [(r["task"], r["status"], r["answer_correct"]) for r in lines] == [
        ("big_gsm", "off_template", True),
        ("moas_3", "correct", True),
    ]
    assert log_name("moas_3", 1) in messages
    assert "a log of gsm8k" in messages


def test_an_undated_log_is_read_beside_a_dated_one(align, tmp_path):
    write(tmp_path / "run" / log_name("moas_3"), [sample([RIGHT])])
    write(tmp_path / "run" / "samples_moas_3.jsonl", [sample([WRONG_SUM])])
    code, lines, messages = align(tmp_path / "run", "--json")
    assert (code, sorted(line["status"] for line in lines)) == (0, ["correct", "error"])
    assert "Skipped" not in messages


def test_folders_that_lm_eval_named_at_random_are_one_run_if_of_one_model(align, tmp_path):
    def write_run(name, day, text, model):
        log = write(tmp_path / "run" / name / log_name("moas_3", day), [sample([text])])
        results = {"results": {}, "config": {"model_args": {}, "tcr": {"pretrained": model}}}
        write(log.with_name(log.stem.replace("samples_moas_3", "results") + ".json"), [results])

    write_run("zzzzzzzz", 1, WRONG_SUM, "default")
    write_run("aaaaaaaa", 2, RIGHT, "default")
    code, lines, messages = align(tmp_path / "run", "--json")
    assert (code, [line["status"] for line in lines]) == (0, ["correct"])
    assert "zzzzzzzz" in messages
    write_run("bbbbbbbb", 3, RIGHT, "another")
    assert "several runs" in align(tmp_path / "run")[2]


def test_paths_that_hold_nothing_to_score_name_the_cause(align, tmp_path):
    for model in ("a", "b"):
        write(tmp_path / "two" / model / log_name("moas_3"), [sample([RIGHT])])
    (tmp_path / "empty").mkdir()
    causes = {
        tmp_path / "missing.csv": "cannot read",
        tmp_path / "empty": "--log_samples",
        tmp_path / "two": "several runs",
        write(tmp_path / "other" / log_name("gsm8k"), [FOREIGN] * 3).parent: "a log of gsm8k",
        write(tmp_path / "results.json", [{"results": {}, "configs": {}}]): "samples_*.jsonl",
        write(tmp_path / "none.json", [[]]): "has no rows",
    }
    for path, cause in causes.items():
        code, out, messages = align(path)
        assert (code, out, messages.count("\n")) == (2, "", 1)
        assert cause in messages


def test_it_survives_an_ascii_console_and_imports_no_model_code():
    text = json.dumps(row("\u4e09 \ud800\n" + WRONG_START)).encode()
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*TCR, "-"], input=text, capture_output=True, env=environment, check=True)
    assert b"\\u4e09 \\ud800" in done.stdout
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"typer" in imported
    assert not imported & {b"torch", b"lm_eval", b"transformers", b"sympy"}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as another error")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*TCR, "-", *options], **pipes) as process:
        process.stdout.close()
        process.stdin.write(json.dumps(row(WRONG_SUM)).encode())
        process.stdin.close()
        assert process.stderr.read() == b""


def test_the_second_reader_is_named_and_can_be_turned_off(align):
    slip = row("17 + 48 = 66, and 66 - 25 = 41. The answer is 41.")
    mended = row("17 + 48 = 66. Wait, 17 + 48 = 65, and 65 - 25 = 40. The answer is 40.")
    product = row("2 * 3 = 7, 7 * 4 = 28", task="mdm", question="2 * 3 * 4 = ?", target="24")
    rows = [row(), slip, mended, product, row("40")]
    _, lines, _ = align(rows, "--json")
    assert [line["reader"] for line in lines] == ["template", "claims", "claims", "claims", None]
    assert [line["error"] and line["error"]["found"] for line in lines[1:4]] == ["66", None, "7"]
    assert (lines[2]["retracted"]["found"], lines[3]["error"]["hop"]) == ("66", None)
    _, lines, _ = align(rows, "--json", "--reader", "template")
    assert [line["status"] for line in lines[1:]] == ["off_template"] * 4
    assert "mdm: type 4, local_calculation (by its claims)" in align(rows)[1]
