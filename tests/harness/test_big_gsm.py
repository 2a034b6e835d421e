import csv
import json

import datasets
import pytest

from lm_eval_tcr.errors import TcrError
from tests.harness.evaluation import Scripted, evaluate

RECORDS = [
    {"question": "Zoë has 3 pears;\nshe buys 4. How many?", "answer": "3+4=7\n#### 7", "index": 4},
    {"question": "How many grains?", "answer": "Double it.\n#### 9007199254740993.", "index": 5},
    {"question": "What is the balance?", "answer": "#### -1,200", "index": 6},
]
TARGETS = ["7", "9007199254740993", "-1200"]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def run(path, model=None, **arguments):
    model = model or Scripted(lambda doc: f"The answer is {doc['answer']}.")
    return evaluate(model, ["big_gsm"], {"big_gsm_file": str(path)}, **arguments)


def column(results, name):
    return [sample[name] for sample in results["samples"]["big_gsm"]]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "set.jsonl").write_text(jsonl(RECORDS), encoding="utf-8")
    return tmp_path / "set.jsonl"


def test_the_prompt_and_targets(path):
    results = run(path)
    assert column(results, "target") == TARGETS
    assert column(results, "arguments")[1][0][0] == (
        'Problem:\nHow many grains?\nReason step by step, and end with "The answer is N."'
        "\n\nAnswer:\n"
    )
    assert (results["versions"]["big_gsm"], results["n-shot"]["big_gsm"]) == ("1+claims2", 0)


def test_false_equations_are_counted_unless_the_reader_is_the_template(path):
    model = Scripted(lambda doc: f"3 + 4 = {7 + (doc['index'] == '5')}. The answer is 7.")
    assert column(run(path, model), "false_equation") == [0, 1, 0]
    released = evaluate(model, ["big_gsm"], {"big_gsm_file": str(path), "reader": "template"})
    assert released["versions"]["big_gsm"] == 1
    assert "false_equation" not in released["samples"]["big_gsm"][0]


@pytest.mark.parametrize(
    ("response", "scores"),
    [
        ("The answer is 7.00.", [1, 0, 0]),
        (r"So we get \boxed{9,007,199,254,740,993}", [0, 1, 0]),
        ("The answer is 9007199254740992.", [0, 0, 0]),  # the same number, as a float
        ("#### \u22121200", [0, 0, 1]),
        ("First, 3 + 4 = 7. Next, we", [0, 0, 0]),
    ],
)
def test_answers_are_compared_exactly(path, response, scores):
    assert column(run(path, Scripted(lambda doc: response)), "exact_match") == scores


def test_a_spreadsheets_file_and_the_hub_give_the_same_problems(path, tmp_path, monkeypatch):
    with (tmp_path / "set.csv").open("w", encoding="utf-16", newline="\r\n") as file:
        rows = [["Question", "Answer", "Index"], *(record.values() for record in RECORDS)]
        csv.writer(file, delimiter=";", lineterminator="\n").writerows(rows)

    def hub(name, split):
        assert (name, split) == ("LightChen2333/BigGSM", "test")
        return datasets.Dataset.from_list(RECORDS)

    monkeypatch.setattr(datasets, "load_dataset", hub)
    runs = [run(path), run(tmp_path / "set.csv"), evaluate(Scripted(str), ["big_gsm"])]
    assert column(runs[0], "doc") == column(runs[1], "doc") == column(runs[2], "doc")
    assert len({r["configs"]["big_gsm"]["metadata"]["data_sha256"] for r in runs}) == 1


def test_a_failed_download_shows_how_to_use_a_file(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(TcrError, match="big_gsm_file=PATH"):
        evaluate(Scripted(), ["big_gsm"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "How many?", "answer": "3 + 4 = 7"}', "must end in '#### N'"),
        ('{"question": "How many?", "answer": "#### 9.0072E+15"}', "must end in '#### N'"),
        ('{"question": "How many?", "answer": "#### 1,5"}', "must end in '#### N'"),
        ('{"answer": "#### 7"}', "question is missing"),
        ('{"question": "How ma', "not valid JSON"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(path, line, cause):
    path.write_text(jsonl(RECORDS) + line, encoding="utf-8")
    with pytest.raises(TcrError, match=f"line 4: .*{cause}"):
        run(path, "no-such-model")


def test_a_missing_file_an_empty_one_and_demonstrations_are_refused(path):
    with pytest.raises(TcrError, match="no demonstrations"):
        run(path, "no-such-model", num_fewshot=2)
    with pytest.raises(TcrError, match="cannot read"):
        run(path.with_name("other.jsonl"), "no-such-model")
    path.write_text("[]", encoding="utf-8")
    with pytest.raises(TcrError, match="holds no problems"):
        run(path, "no-such-model")
