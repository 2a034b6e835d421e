"""Users' classifiers against planted errors."""

import sys
from dataclasses import replace

import pytest

from lm_eval_tcr.alignment import align
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.testing import check_classifier
from tests.problems.test_packs import tcr


def first_error(problem, response):
    return align(problem, response).error


def blind_to_copies(problem, response):
    error = first_error(problem, response)
    return error and error.name.replace("local_result_copy", "local_calculation")


@pytest.mark.parametrize(
    "form", [lambda error: error, lambda error: error.name, lambda error: error.type]
)
def test_a_right_classifier_has_no_miss_however_it_names_types(form):
    report = check_classifier(lambda *case: (e := first_error(*case)) and form(e), "moas", 3)
    assert report.misses == ()
    assert len(report.confusion) == 8 and set(report.confusion.values()) == {3}


@pytest.mark.parametrize("reply", [None, 0, "no error\n"])
def test_the_ways_to_say_that_nothing_is_wrong(reply):
    assert check_classifier(lambda *_: reply, "llc", 1).confusion["no error", "no error"] == 1


def test_the_table_counts_each_confusion_and_leaves_out_the_shrinking():
    report = check_classifier(blind_to_copies, "objc", examples=4)
    assert report.confusion["local_result_copy", "local_calculation"] == 4
    assert len(report.trials) == 7 * 4
    row = report.table().splitlines()[4]
    assert " ".join(row.split()) == "3 local_result_copy . . . . 4 . . . . 0/4 0.0 (0.0 to 49.0)"


def test_a_miss_shrinks_to_the_fewest_hops_that_show_it():
    def short_sighted(problem, response):
        return first_error(problem, response) if problem.hops < 3 else None

    report = check_classifier(short_sighted, "llc", examples=2, max_hops=40)
    assert min(trial.problem.hops for trial in report.trials if not trial.passed) > 3
    assert [miss.problem.hops for miss in report.misses] == [3] * 5
    assert "Expected word_recall, but got no error" in str(report)


@pytest.mark.parametrize("moved", [{"hop": 99}, {"start": 0, "end": 1}])
def test_the_right_type_in_the_wrong_place_is_a_miss(moved):
    report = check_classifier(lambda *c: (e := first_error(*c)) and replace(e, **moved), "llc", 2)
    assert [miss.misplaced for miss in report.misses] == [True] * 5


@pytest.mark.parametrize(
    ("classify", "verdict"),
    [(lambda *_: True, "True"), (lambda *_: "Hm", "'Hm'"), (lambda *_: 1 / 0, "ZeroDivisionError")],
)
def test_a_stray_reply_or_a_crash_is_a_miss_of_every_kind(classify, verdict):
    report = check_classifier(classify, "llc", examples=1)
    assert [miss.verdict.startswith(verdict) for miss in report.misses] == [True] * 6


def test_the_command_prints_the_table_and_fails_on_a_miss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_judge.py").write_text("def judge(problem, response): return None\nx = 1")
    result = tcr("check", "llc", "--examples", "5", "--classifier", "my_judge:judge")
    assert result.exit_code == 1
    assert result.stdout.startswith("llc: FAILED, 5 of 30 verdicts right\n\nexpected")
    ours = tcr("check", "llc", "--examples", "5", "--classifier", "lm_eval_tcr.alignment:align")
    assert ours.exit_code == 0
    for name in ("my_judge", "my_judge:x", "my_judge:nothing", "nowhere:judge", "a b", ""):
        with pytest.raises(TcrError, match="module:function"):
            tcr("check", "llc", "--classifier", name)
