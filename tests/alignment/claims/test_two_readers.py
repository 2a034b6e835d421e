"""Which reader speaks, what a family gets for free, and text that no model should write."""

import shutil
from pathlib import Path

import pytest

from lm_eval_tcr.alignment import align
from lm_eval_tcr.alignment.scores import scores_of, task_version
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.loading import load_family
from lm_eval_tcr.runs.judging import Response, find_task, judge
from lm_eval_tcr.storage.records import Place
from tests.alignment.claims.routes import ROUTES

SUM = get_family("moas").read("17 + 48 - 25 = ? Please think step-by-step.")
SLIP = "17 + 48 = 66, and 66 - 25 = 41. The answer is 41."


def test_the_template_speaks_first():
    assert align(SUM, SUM.solution).reader == "template"
    assert align(SUM, SUM.solution.replace("= 65", "= 66")).reader == "template"
    assert align(SUM, "The answer is 41.").reader is None
    assert align(SUM, SLIP, reader="template").status == "off_template"
    result = align(SUM, SLIP)
    error = result.error
    assert (result.reader, error.name, error.hop) == ("claims", "local_calculation", 2)
    assert (error.expected, error.found) == ("65", "66")
    scores = scores_of(SUM, result)
    assert (scores.pop("hops_right"), sum(scores.values())) == (1, 1)
    with pytest.raises(TcrError, match="any or template"):
        align(SUM, SLIP, reader="claims")


def test_a_right_solution_takes_back_a_slip_in_the_thinking():
    result = align(SUM, f"<think>{SLIP}</think>{SUM.solution}")
    assert (result.status, result.reader, result.retracted.found) == ("correct", "template", "66")


def test_a_slip_in_the_thinking_comes_before_its_copy():
    result = align(SUM, f"<think>{SLIP}</think>{SUM.solution.replace('= 65', '= 66')}")
    assert result.error.start == len("<think>17 + 48 = ")


def test_a_skipped_step_stays_an_error_though_the_answer_is_right():
    skipped = SUM.solution.replace("2. Add 48: 17 + 48 = 65.\n", "")
    assert align(SUM, skipped).error.name == "operation_recall"


def test_an_error_after_a_synonym_is_found():
    problem = next(p for p in get_family("objc").problems(3, 20) if " got " in p.question[:16])
    text = problem.solution.replace(" got ", " received ", 1).replace(
        f"= {problem.answer}.", "= 99."
    )
    assert align(problem, text, reader="template").error.found == "received"
    assert align(problem, text).error.found == "99"


@pytest.fixture
def pack(tmp_path):
    """MOAS under another name, and without its own checks."""
    for path in SUM.family.files:
        (tmp_path / path.parent.name).mkdir()
        shutil.copy(path, tmp_path / path.parent.name / f"sums{path.suffix}")
    return tmp_path


def test_a_family_gets_the_general_checks_for_free(pack):
    problem = load_family(pack, "sums").read(SUM.question)
    assert align(problem, SLIP).error.name == "local_calculation"
    assert align(problem, "48 - 25 = 23, 23 + 17 = 40. The answer is 40.").status == "correct"
    assert align(problem, "20 + 20 = 40. The answer is 40.").status == "off_template"


def test_its_own_checks_change_the_version_of_its_tasks_alone(pack):
    plain = load_family(pack, "sums")
    before = task_version(plain.version, plain, "any")
    Path(pack, "error_taxonomy", "sums.py").write_text("follows = None\n")
    family = load_family(pack, "sums")
    assert family.version == plain.version == task_version(family.version, family, "template")
    with pytest.raises(TcrError, match=r"sums\.py: it must define a function follow"):
        align(family.read(SUM.question), SLIP)
    shutil.copy(SUM.family.files.taxonomy.with_suffix(".py"), pack / "error_taxonomy" / "sums.py")
    assert task_version(family.version, family, "any") != before


@pytest.mark.parametrize("name", ROUTES)
def test_degenerate_text_is_no_error(name):
    problem = get_family(name).draw(3, 0)
    product = "*".join(["9" * 99] * 19)
    nested = "*".join([f"({product} + 1)"] * 9)
    for text in ("(" * 999, "1" * 5000, "1 / 0 = 2", "9^9^9^9 = 2", f"{nested} = 2", "exit() = 2"):
        assert align(problem, f"Well, {text}.").error is None


def test_a_product_of_many_factors_is_checked_though_no_solver_states_it():
    def verdict(text):
        return judge(
            Response(Place(Path(), 1), find_task("mdm"), "3 * 4 * 5 * 6 =", text, "360", None)
        )

    assert verdict("3 * 4 = 12, 12 * 5 = 60, 60 * 6 = 360. The answer is 360.").status == "correct"
    assert verdict("3 * 4 is 12. By 5, it is 60. By 6, 360. The answer is 360.").status == "correct"
    error = verdict("3 * 4 = 12, 12 * 5 = 65, 65 * 6 = 390. The answer is 390.").error
    assert (error.name, error.expected, error.found) == ("local_calculation", "60", "65")


def test_a_table_or_a_run_of_equals_signs_counts_as_steps():
    for working in ("| 48 | 65 |\n| 25 | 40 |", "17 + 48 - 25\n= 65 - 25\n= 40"):
        assert align(SUM, f"{working}\n\nThe answer is 40.").has_steps
