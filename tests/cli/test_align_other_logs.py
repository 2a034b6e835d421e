"""`tcr align` on other column names, on Inspect's logs and on OpenAI's batches."""
# ruff: noqa: F811  (the tests take the imported fixture `align`)

import json
import zipfile
from pathlib import Path

import pytest

from lm_eval_tcr.problems import get_family
from tests.cli.test_align import QUESTION, RIGHT, WRONG_SUM, align, row, sample, write  # noqa: F401

# Written by inspect_ai 0.3.298 with its mock model. Its members are compressed with Zstandard.
REAL_LOG = Path(__file__).with_name("inspect_mock_model.eval")


def brief(lines, *names):
    return [tuple(line[name] for name in names) for line in lines]


def test_other_names_and_one_task_in_a_table_and_in_nested_json(align, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text(f'Input;Completion\n17 + 48 - 25 =;"{WRONG_SUM}"\n', encoding="utf-8")
    nested = [{"task": "sums", "doc": {"Q": QUESTION}, "response": "1", "out": [WRONG_SUM]}]
    for source, question, response in ((table, "input", "Completion"), (nested, "doc.q", "out.0")):
        fields = ("--field", f"question={question}", "--field", f"response={response}")
        code, [line], _ = align(source, "--json", "--task", "moas", *fields)
        assert (code, line["task"], line["error"]["found"]) == (0, "moas", "66")
    assert "give --task or --field" in align(table)[2]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([row()], "--task maos", "Did you mean moas?"),
        ([row()], "--field completion=response", "OURS is one of task, question"),
        ([row()], "--field response", "must be OURS=THEIRS"),
        ([row()], "--field id=a --field id=b", "names id twice"),
        ([row()], "--task moas --field task=kind", "keep one"),
        ([row()] * 3, "--field target=gold", "no gold, here or in any row"),
        ([{"question": QUESTION, "response": RIGHT}] * 3, "", "give --task NAME"),
        ([row()], "--requests input.jsonl", "goes with a batch's output"),
        ([sample([RIGHT])], "--task moas", "names its own tasks"),
    ],
)
def test_a_wrong_option_is_one_error(align, rows, options, cause):
    code, out, messages = align(rows, *options.split())
    assert (code, out, messages.count("\n")) == (2, "", 1)
    assert cause in messages


def test_a_row_of_another_family_is_not_scored_as_the_given_task(align):
    code, lines, messages = align([row(), row(task="mdm", target="1")], "--json", "--task", "moas")
    assert (code, len(lines)) == (2, 1)
    assert "line 2: its task is mdm, but --task is moas" in messages


def test_a_log_that_inspect_wrote(align):
    code, lines, messages = align(REAL_LOG, "--json")
    epoch = [
        ("1", "moas", "40", "40", False),
        ("2", "llc", "av", "av", False),  # after a demonstration, and behind reasoning
        ("3", "parity_nl", None, "no", True),  # cut off in its reasoning
    ]
    assert brief(lines, "id", "task", "answer", "target", "out_of_tokens") == epoch * 2
    assert [line["repeat"] for line in lines] == [0, 0, 0, 1, 1, 1]
    assert lines[0]["error"]["found"] == "66"
    assert code == 2
    assert "sample 4, epoch 2: the sample failed" in messages


HEADER = {"version": 2, "status": "success", "eval": {"task": "pack/moas_3"}, "plan": {}}


def inspect_sample(content=RIGHT, **fields):
    output = {"choices": [{"message": {"role": "assistant", "content": content}}]}
    return {"id": 1, "epoch": 1, "input": QUESTION, "target": "40", "output": output} | fields


@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_json_log_with_attachments_and_samples_that_cannot_be_scored(align, tmp_path, sort_keys):
    hidden = {"type": "reasoning", "reasoning": "ENCRYPTED", "redacted": True, "summary": "Add."}
    content = [hidden, {"type": "text", "text": "attachment://ab"}]
    samples = [
        inspect_sample(content, attachments={"ab": WRONG_SUM}),
        inspect_sample(id=2, output={"choices": []}),
        inspect_sample(id=3, choices=["40", "41"], target="A"),
        inspect_sample(id=4, invalidation={"reason": "leaked"}),
        inspect_sample(input=None),
    ]
    path = tmp_path / "log.json"
    path.write_text(json.dumps(HEADER | {"samples": samples}, indent=2, sort_keys=sort_keys))
    _, [line], messages = align(path, "--json")
    start = len("<think>Add.</think>") + WRONG_SUM.index("66")
    assert (line["task"], line["error"]["start"], line["line"]) == ("moas_3", start, None)
    for cause in ("no output", "multiple choice", "invalid", "entry 5: not a sample"):
        assert cause in messages


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_stopped_run_gives_the_last_copy_of_each_sample(align, tmp_path):
    with zipfile.ZipFile(tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_journal/start.json", json.dumps({"version": 2, "eval": {"task": "x"}}))
        for text in (WRONG_SUM, RIGHT):
            archive.writestr("samples/a/b_epoch_1.json", json.dumps(inspect_sample(text)))
    code, lines, messages = align(tmp_path / "log.eval", "--json")
    assert (code, brief(lines, "task", "status")) == (0, [("moas", "correct")])
    assert "samples may be missing" in messages
    assert "name one of them" in align(tmp_path)[2]


def test_a_log_with_nothing_to_read_names_the_cause(align, tmp_path):
    real = REAL_LOG.read_bytes()
    at = zipfile.ZipFile(REAL_LOG).getinfo("samples/1_epoch_1.json").header_offset + 200
    for content, cause in (
        (real[:-100], "cut off or damaged"),
        (real[:at] + bytes(20) + real[at + 20 :], "cut off or damaged"),
        (json.dumps(HEADER).encode()[:-5], "cut off or damaged"),
        (json.dumps(HEADER).encode(), "holds no samples"),
        (json.dumps(HEADER | {"version": 3}).encode(), "format 3"),
    ):
        (tmp_path / "log").write_bytes(content)
        code, out, messages = align(tmp_path / "log")
        assert (code, out, messages.count("\n")) == (2, "", 1)
        assert cause in messages


def request(label, **body):
    return {"custom_id": label, "method": "POST", "url": "/v1/any", "body": body}


def result(label, status_code=200, **body):
    response = {"status_code": status_code, "request_id": "req", "body": body}
    return {"id": "batch_req", "custom_id": label, "response": response, "error": None}


def chat(label, *texts, **message):
    choices = [
        {"index": i, "message": {"content": text, **message}, "finish_reason": "stop"}
        for i, text in enumerate(texts)
    ]
    return result(label, choices=choices)


def user(text, kind="text"):
    return {"role": "user", "content": [{"type": kind, "text": text}]}


def test_a_batch_is_joined_to_its_requests_at_each_endpoint(align, tmp_path):
    few_shot = f"Problem:\n1 + 1 = ?\n\nAnswer:\n2\n\nProblem:\n{QUESTION}\n\nAnswer:\n"
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "It is 41."}]}
    said = {"type": "message", "content": [{"type": "output_text", "text": RIGHT}]}
    cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    echoed = [{"text": few_shot + RIGHT, "finish_reason": "length"}, {"text": "2 * 20 = ?41"}]
    requests = [
        request("cut", input=QUESTION),
        request("chat", messages=[user("1 + 1"), {"role": "assistant"}, user(QUESTION)]),
        request("responses", input=[user(QUESTION, "input_text")]),
        request("completions", prompt=[few_shot, "2 * 20 = ?"], echo=True),
        request("lost", input=QUESTION),
    ]
    results = [
        chat("chat", RIGHT, None, reasoning_content="The answer is 41."),
        result("completions", choices=echoed),
        result("responses", status="completed", output=[thought, said]),
        result("cut", output=[thought], **cut_off),
    ]
    options = ("--json", "--requests", str(write(tmp_path / "input.jsonl", requests)))
    code, lines, messages = align(results, *options)
    assert brief(lines, "id", "repeat", "task", "answer", "target", "out_of_tokens") == [
        ("chat", 0, "moas", "40", "40", False),
        ("chat", 1, "moas", None, "40", False),
        ("completions", 0, "moas", "40", "40", False),
        ("completions", 0, "mdm", "41", "40", None),
        ("responses", 0, "moas", "40", "40", False),
        ("cut", 0, "moas", None, "40", True),
    ]
    assert code == 0
    assert "1 requests have no result" in messages
    assert brief(align(requests + results, "--json")[1], "answer") == brief(lines, "answer")


def test_a_problems_id_stands_for_its_request(align):
    problems = get_family("llc").problems(3, 3, "train", 5)[::-1]
    code, lines, _ = align([chat(p.id, p.solution) for p in problems], "--json")
    assert code == 0
    assert brief(lines, "id", "task", "status") == [(p.id, "llc_3", "correct") for p in problems]


GOOD = [request("a", input=QUESTION), chat("a", RIGHT), request("b", input="What is love?")]
EXPIRED = {"custom_id": "b", "response": None, "error": {"code": "x", "message": "It expired."}}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (EXPIRED, "the request failed: 'It expired.'"),
        (result("b", 400, error={"message": "No such model."}), "No such model."),
        (result("b", 500), "failed: 500"),
        (result("b", status="cancelled", output=[]), "status 'cancelled'"),
        (result("b", data=[]), "holds no reply"),
        (result("b", choices=3), "not a batch's request or result"),
        (chat("a", RIGHT), "an earlier result"),
        (chat("c", RIGHT), "no request has the custom_id 'c'"),
        (chat("b", RIGHT), "no family can read the question"),
    ],
)
def test_a_failed_line_of_a_batch_costs_only_itself(align, bad, cause):
    code, lines, messages = align([*GOOD, bad], "--json")
    assert (code, brief(lines, "id", "status")) == (2, [("a", "correct")])
    assert "line 4: " in messages
    assert cause in messages


def test_half_of_a_batch_asks_for_the_other_half(align):
    for lines in ([GOOD[0]], [chat(str(n), RIGHT) for n in range(3)]):
        code, _, messages = align(lines)
        assert (code, messages.count("\n")) == (2, 1)
        assert "--requests" in messages
