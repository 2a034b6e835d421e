"""Settings of difficulty, from the metadata to the ids and to what reads a run."""

import json

import pytest

from lm_eval_tcr import measure_horizons, read_horizons
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family, parse_task
from tests.harness.evaluation import Scripted, command, evaluate
from tests.problems.test_packs import tcr

ONE = {"num_problems": 1}


def test_a_difficulty_has_one_name_and_its_own_demonstrations():
    base = get_family("variable_chain")
    hard = base.with_difficulty(distractors=20, digits=3)
    assert hard.name == "variable_chain_digits3_distractors20"
    assert parse_task("variable_chain_distractors20_digits3_4") == (hard, 4)
    assert get_family("variable_chain_digits2") is base is hard.base
    assert [len(demo.facts["statements"]) for demo in hard.demonstrations(2)] == [23, 24]
    (problem,) = hard.problems(4, 1)
    assert problem.id == "variable_chain_digits3_distractors20_4/test/0/0"
    assert (len(problem.facts["statements"]), len(str(problem.facts["start"]))) == (24, 3)
    assert base.read(problem.question).task == problem.task


@pytest.mark.parametrize(
    ("task", "metadata"),
    [
        ("shuffled_objects_2", {"people": 3}),
        ("shuffled_objects_2", {"people": "3"}),
        ("shuffled_objects_people3_2", {}),
        ("shuffled_objects_people3_2..2", {"people": 3}),
        ({"task": "shuffled_objects_2", "metadata": {"people": 3}}, {}),
    ],
)
def test_the_metadata_and_the_name_select_the_same_task(task, metadata):
    model, name = Scripted(), "shuffled_objects_people3_2"
    results = evaluate(model, [task, "moas_3"], ONE | metadata)
    (problem,) = get_family("shuffled_objects_people3").problems(2, 1)
    assert problem.row() in [request.doc for request in model.requests]
    assert results["results"][name]["chain_correct,none"] == 1
    assert results["configs"][name]["metadata"]["people"] == 3


@pytest.mark.parametrize(
    ("task", "metadata", "arguments", "fault"),
    [
        ("shuffled_objects_2", {"people": 21}, {}, "from 3 to 20"),
        ("shuffled_objects_2", {"people": 3.5}, {}, "whole number"),
        ("shuffled_objects_2", {"peple": 3}, {}, "Write people"),
        ("shuffled_objects_2", {"persons": 3}, {}, r"takes people \(3 to 20\)"),
        ("shuffled_objects_2", {"digits": 3}, {}, "digits changes none"),
        ("shuffled_objects_2", {"difficulty": {"people": 3}}, {}, "takes people"),
        ("shuffled_objects_people4_2", {"people": 3}, {}, "Keep one"),
        ("shuffled_objects_people2_2", {}, {}, "from 3 to 20"),
        ("shuffled_objects_persons3_2", {}, {}, "no setting 'persons'"),
        ("shuffled_objects_2", {"people": 3}, {"model_args": "people=3"}, "model's arguments"),
        ("shuffled_objects_2", {"people": 3}, {"samples": {"shuffled_objects_2": [0]}}, "called"),
    ],
)
def test_a_bad_setting_is_refused_before_any_request(task, metadata, arguments, fault):
    model = Scripted()
    with pytest.raises(TcrError, match=fault):
        evaluate(model, [task], ONE | metadata, **arguments)
    assert not model.requests


def test_a_setting_that_the_papers_families_lack_gets_a_warning(caplog):
    evaluate(Scripted(), ["moas_3"], ONE | {"digits": 3})
    assert "moas takes no setting of difficulty" in caplog.text


def test_runs_of_two_difficulties_are_never_pooled_or_paired(tmp_path, monkeypatch):
    for out, people in [("a", 3), ("b", 4), ("both", 3), ("both", 4)]:
        arguments = ["--model", "dummy", "--model_args", "max_length=4096", "--log_samples"]
        arguments += ["--tasks", "shuffled_objects_2", "--output_path", tmp_path / out]
        assert (
            command(monkeypatch, *arguments, "--metadata", f"people={people},num_problems=2") == 0
        )
    with pytest.raises(TcrError, match="share no task"):
        tcr("compare", str(tmp_path / "a"), str(tmp_path / "b"))
    names = ["shuffled_objects_people3", "shuffled_objects_people4"]
    assert [horizon.family for horizon in read_horizons(tmp_path / "both")] == names
    lines = tcr("align", str(tmp_path / "a"), "--json").stdout.splitlines()
    assert json.loads(lines[1])["id"] == "shuffled_objects_people3_2/test/0/1"


def test_rows_count_under_the_difficulty_that_their_questions_show(tmp_path):
    names = ["graph_path", "graph_path_distractors3"]
    problems = [get_family(name).draw(2, 0) for name in names]
    rows = [
        {"task": "graph_path", "question": p.question, "response": p.solution} for p in problems
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert [horizon.family for horizon in read_horizons(tmp_path / "rows.json")] == names
    lines = tcr("align", str(tmp_path / "rows.json"), "--json").stdout.splitlines()
    assert [json.loads(line)["task"] for line in lines] == names


def test_a_search_resumes_each_difficulty_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval_tcr.reporting.exports.rendered", lambda *_: {"pdf": b""})
    asked = []
    for name in ("graph_path_distractors3", "graph_path_distractors4", "graph_path_distractors3"):
        model = Scripted()
        horizons = measure_horizons(model, f"{name}_2..3", tmp_path / "out", budget=3000)
        asked.append({request.doc["task"].rpartition("_")[0] for request in model.requests})
    assert asked == [{"graph_path_distractors3"}, {"graph_path_distractors4"}, set()]
    assert len(horizons) == 2
