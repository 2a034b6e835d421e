"""`align`, `compare`, `report` and `fit --run` see one run, whatever its folder holds."""

import csv
import json
import math
import shutil

import pytest
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.runs.reading import read_responses, read_runs
from tests.reporting.written_runs import (
    add_trace,
    configure,
    edit_results,
    failing,
    only,
    undrawn,
    write_run,
)

TASK, LATER = "objc_3", "2099-01-01T00-00-00.000001"
OPENED = "<|Assistant|><think>\n"


@undrawn()
def tcr(*arguments):
    return CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)


def verdicts(path):
    return [json.loads(line) for line in tcr("align", path, "--json").stdout.splitlines()]


def comparison(first, second):
    return json.loads(tcr("compare", first, second, "--json").stdout)[TASK]


def commands(path):
    page = path.with_name("page.html")
    return [("align", path), ("compare", path, path), ("report", path, "--out", page)]


def assert_all_count(path, responses, right):
    aligned, compared = verdicts(path), comparison(path, path)
    assert (len(aligned), sum(row["answer_correct"] for row in aligned)) == (responses, right)
    assert (compared["responses"][0], compared["a"]) == (responses, right / responses)
    assert len(list(read_responses(path))) == responses


def assert_all_refuse(path, message):
    for command in commands(path):
        with pytest.raises(TcrError, match=message):
            tcr(*command)
    with pytest.raises(TcrError, match=message):
        list(read_responses(path))


def notices(path):
    return "\n".join(read_runs([path])[0].notices)


def edit_rows(folder, change):
    log = only(folder, "samples_*")
    rows = [json.loads(line) for line in log.read_bytes().splitlines()]
    for row in rows:
        change(row)
    log.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return rows


def add_later(folder, source, **config):
    """The evaluation in `source`, as if it had been run into `folder` afterwards."""
    results, log = only(source, "results_*"), only(source, "samples_*")
    data, place = json.loads(results.read_bytes()), only(folder, "results_*").parent
    data["config"].update(config)
    (place / f"results_{LATER}.json").write_text(json.dumps(data), "utf-8")
    return shutil.copy(log, place / f"samples_{TASK}_{LATER}.jsonl")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_run(root / "full", failing(range(14)))
    write_run(root / "limited", failing(range(14)), limit=5)
    return root


@pytest.fixture
def run(written, tmp_path):
    return shutil.copytree(written / "full", tmp_path / "run")


def test_a_full_run_and_then_a_limit_give_the_same_figures_everywhere(run, written, tmp_path):
    add_later(run, written / "limited")
    assert_all_count(run, 20, 6)
    assert "in place of 5 of the 20" in tcr("align", run).stderr
    tcr("report", run, "--out", tmp_path / "page.html", "--export", tmp_path / "files")
    (row,) = csv.DictReader((tmp_path / "files/accuracy.csv").read_text("utf-8").splitlines())
    assert (row["responses"], row["value"]) == ("20", "30")


def test_a_cut_log_is_refused(run):
    log = only(run, "samples_*")
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:8]))
    for path in (run, log):
        assert_all_refuse(path, "8 of 20 problems")
    only(run, "results_*").unlink()
    assert "the number of problems are unchecked" in tcr("align", log).stderr


@pytest.mark.parametrize("name", ["{} (1)", "{} copy", "{} - Copy", "samples_objc_3"])
def test_a_copy_of_a_log_is_not_counted(run, name):
    log = only(run, "samples_*")
    copy = shutil.copy(log, log.with_stem(name.format(log.stem)))
    assert_all_count(run, 20, 6)
    assert "left out" in tcr("align", run).stderr
    assert_all_count(copy, 20, 6)


def test_an_older_run_does_not_stand_in_for_a_missing_log(run, written):
    add_later(run, written / "full").unlink()
    assert_all_refuse(run, f"{LATER}.json has no samples")


TCR = {"mode": "tcr", "heads": "0:3+1:1", "selector": "random", "seed": 0, "version": "0.1.0"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"weights_sha256": "a"}, {"weights_sha256": "b"}),
        ({"model_sha": "a"}, {"model_sha": "b"}),
        ({"tcr": TCR | {"run": "a"}}, {"tcr": TCR | {"run": "b"}}),
        (
            {"tcr": TCR | {"run": "a"}},
            {"tcr": TCR | {"run": "b", "version": "0.2.0"}, "weights_sha256": "c"},
        ),
    ],
)
def test_other_weights_under_one_path_are_never_pooled(run, written, first, second):
    configure(run, **first)
    add_later(run, written / "limited", **second)
    assert_all_refuse(run, "different weights")


@pytest.mark.parametrize(
    ("first", "second", "known"),
    [
        ({"weights_sha256": "a"}, {"weights_sha256": "a"}, True),
        ({"tcr": TCR | {"run": "a"}}, {"tcr": TCR | {"run": "a"}, "weights_sha256": "c"}, True),
        ({"tcr": TCR | {"run": "a"}}, {"tcr": TCR | {"run": "b", "seed": 1}}, False),
        ({}, {"weights_sha256": "a"}, False),
        ({"model_sha": ""}, {"model_sha": ""}, False),
    ],
)
def test_weights_that_cannot_be_known_are_pointed_out(run, written, first, second, known):
    configure(run, **first)
    add_later(run, written / "limited", **second)
    assert ("had the same weights" in notices(run)) is not known


@pytest.mark.parametrize(
    ("mode", "family", "listed"),
    [("tcr", "parity_nl", False), ("base", "objc", False), ("tcr", "objc", True)],
)
def test_a_new_key_is_a_difference_only_where_it_changed_the_run(run, mode, family, listed):
    new = shutil.copytree(run, run.with_name("new"))
    configure(run, tcr=TCR | {"mode": mode})
    added = {"mode": mode, "skip_basic": True, "skipped_heads": {family: "0:3"}}
    configure(new, tcr=TCR | added, weights_sha256="a")
    assert comparison(run, new)["settings"] == ["skipped_heads: None and 0:3"] * listed


HF_ARGUMENTS = {"max_length": 2048, "add_bos_token": True}


@pytest.mark.parametrize(
    "given", [HF_ARGUMENTS | {"dtype": "auto"}, "max_length=2048,add_bos_token=True", None]
)
def test_what_new_runs_also_record_is_no_difference(run, given):
    """The arguments are logged as a dict, as text, or not at all for a model given as an object."""
    configure(run, model_args=given, model_dtype="torch.float32", tcr=TCR | {"run": "a"})
    new = shutil.copytree(run, run.with_name("new"))
    recorded = TCR | HF_ARGUMENTS | {"dtype": "float32", "run": "a"}
    configure(new, tcr=recorded)
    assert comparison(run, new)["settings"] == []
    add_later(run, new)
    assert_all_count(run, 20, 6)
    longer = shutil.copytree(new, run.with_name("longer"))
    configure(longer, tcr=recorded | {"max_length": 4096})
    assert comparison(new, longer)["settings"] == ["max_length: 2048 and 4096"]


def test_other_weights_show_although_the_new_run_records_more(run, written):
    common = {"model_args": HF_ARGUMENTS, "model_dtype": "torch.float32"}
    configure(run, tcr=TCR | {"run": "a"}, **common)
    recorded = TCR | HF_ARGUMENTS | {"dtype": "float32", "run": "b"}
    add_later(run, written / "limited", tcr=recorded, **common)
    assert_all_refuse(run, "different weights")


@pytest.mark.parametrize("odd", [None, "text", 3, [1], {TASK: None}, {TASK: ["\ud800"]}])
def test_a_part_of_an_odd_shape_counts_as_missing(run, odd):
    parts = ("results", "configs", "n-samples", "higher_is_better", "config")
    edit_results(run, lambda results: results.update(dict.fromkeys(parts, odd)))
    edit_rows(run, lambda row: row.update(filtered_resps=odd, arguments=odd, **{"\xe9": odd}))
    assert_all_count(run, 20, 6)


def test_half_a_surrogate_pair_costs_neither_a_response_nor_its_trace(run):
    rows = edit_rows(run, lambda row: row.update(resps=[[row["resps"][0][0] + " \ud800"]]))
    lines = [{"doc_hash": row["doc_hash"], "text": row["resps"][0][0]} for row in rows]
    add_trace(run, [line | {"stop_reason": "eos"} for line in lines])
    (read,) = read_runs([run])
    assert all(sample.trace.text == sample.text for sample in read.tasks[TASK].samples)


def test_a_damaged_trace_is_named_and_left_out(run):
    add_trace(run, [line | {"triggers": [{}]} for line in think(run)])
    assert "can't be used (line 1: `triggers.0.position` is missing)" in notices(run)
    assert_all_count(run, 20, 3)


def test_responses_that_ran_out_of_tokens_are_counted_apart(run, written):
    def record(row):
        number = row["doc_id"]
        row["out_of_tokens"] = math.nan if number >= 10 else float(number < 3)
        row["metrics"].append("out_of_tokens")
        if number < 3:
            row["resps"] = [[row["resps"][0][0][:60]]]

    edit_rows(run, record)
    told = [row["out_of_tokens"] for row in verdicts(run)]
    assert told == [True] * 3 + [False] * 7 + [None] * 10
    assert "out of tokens before an answer: 3" in tcr("align", run).stdout
    assert comparison(run, run)["out_of_tokens"]["a"] == pytest.approx(0.3)
    assert "ran out of tokens before an answer, in %" in tcr("compare", run, run).stdout
    for command in commands(run):
        warning = tcr(*command).stderr
        assert "3 of 10 responses for which it is recorded ran out" in warning
        assert "max_gen_toks" in warning
    assert "ran out" not in notices(written / "full")


def think(folder, marked=False, metric=False):
    """Each prompt opens the thinking. Problems 14 to 16 have the right answer but never close it.

    Gives the rows of a trace. With `metric` the log is as this release writes it.
    """

    def change(row):
        row["arguments"]["gen_args_0"]["arg_0"] += OPENED
        text, cut = row["resps"][0][0], 14 <= row["doc_id"] < 17
        row["written"] = text if cut else f"Hm.</think>{text}"
        row["resps"] = [["<think>" * (cut and marked) + row["written"]]]
        row["metrics"] = [name for name in row["metrics"] if name != "out_of_tokens"]
        row.pop("out_of_tokens", None)
        if metric:
            row["metrics"].append("out_of_tokens")
            row["out_of_tokens"] = float(cut)

    return [
        {"doc_hash": row["doc_hash"], "text": row["written"]}
        | {"stop_reason": "eos" if "</think>" in row["written"] else "length"}
        for row in edit_rows(folder, change)
    ]


def remove_thinking(row):
    row["resps"] = [[row["resps"][0][0].rpartition("</think>")[2]]]


def test_thinking_that_the_prompt_opened_and_that_was_cut_off_is_no_answer(run):
    think(run)
    assert_all_count(run, 20, 3)
    assert "3 of 20 responses end inside their thinking" in notices(run)


@pytest.mark.parametrize("new", [False, True])
def test_a_trace_still_joins_thinking_that_was_cut_off(run, new):
    add_trace(run, think(run, marked=new, metric=new))
    (read,) = read_runs([run])
    assert all(sample.trace for sample in read.tasks[TASK].samples)
    assert "3 of 20 responses ran out of tokens" in tcr(*commands(run)[2]).stderr
    assert_all_count(run, 20, 3)


def test_thinking_that_the_back_end_removed_is_not_taken_for_cut_off(run):
    trace = think(run)
    edit_rows(run, remove_thinking)
    configure(run, model_args={"think_end_token": "</think>"})
    assert_all_count(run, 20, 6)
    assert "can't be told from an answer" in notices(run)
    add_trace(run, trace, think_end_token="</think>")
    assert_all_count(run, 20, 3)


def test_a_log_that_counts_tokens_was_marked_as_it_ran(run):
    think(run, marked=True, metric=True)
    edit_rows(run, remove_thinking)
    assert_all_count(run, 20, 3)


def test_a_log_that_an_older_cache_filled_is_warned_of(run):
    think(run, metric=True)
    configure(run, use_cache="old")
    assert "may come from a cache" not in notices(run)
    edit_rows(run, lambda row: row.update(out_of_tokens=float("nan")))
    assert f"20 responses of {TASK} may come from a cache" in notices(run)


def test_only_its_own_seed_makes_a_run_of_tcr_hf_another_draw(run, written):
    configure(run, tcr=TCR, torch_seed=1)
    add_later(run, written / "full", tcr=TCR, torch_seed=2)
    assert "run again with the same seeds" in notices(run)
    assert_all_count(run, 20, 6)


def test_a_guided_response_has_no_thinking_to_close(run):
    think(run)
    edit_rows(run, remove_thinking)
    configure(run, tcr={"guided": True})
    assert_all_count(run, 20, 6)


def test_rows_may_give_their_prompt(run, tmp_path):
    doc = json.loads(only(run, "samples_*").read_bytes().splitlines()[0])["doc"]
    path, solution = tmp_path / "rows.csv", doc["solution"]
    pairs = [("", solution), (OPENED, solution), (OPENED, f"Hm.</think>{solution}")]
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(TASK, doc["question"], *pair) for pair in pairs]
        csv.writer(file).writerows([("task", "question", "prompt", "response"), *rows])
    assert [row["answer_correct"] for row in verdicts(path)] == [True, False, True]
    assert "warning: 1 responses" in tcr("align", path).stderr
