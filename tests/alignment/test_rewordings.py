"""A right step put another way is never an error, and a wrong one that looks like it still is."""

import pytest

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.problems import get_family
from tests.alignment.by_template import align
from tests.problems.figures import figure

QUESTIONS = {
    "moas": "70 - 69 - 48 + 57 = ? Please think step-by-step.",
    "mdm": "107 * 902 = ? please think step-by-step.",
    "clf": figure("clf").question.replace("['d1/'", "['../', 'd1/'", 1),
}
PARTS = "214 + 0 + 96300"
AT_THE_FLOOR = "folder_depth = max(0, folder_depth - 1) = max(0, -1) = 0."


def edited(name, old, new):
    problem = get_family(name).read(QUESTIONS[name]) if name in QUESTIONS else figure(name)
    assert old in problem.solution
    return problem, problem.solution.replace(old, new, 1)


RIGHT = [
    ("nums", "0 + 1 = 1", "1 + 0 = 1"),
    ("nums", "0 + 1 = 1", "0 -> 1"),
    ("nums", "**count**: 4.", "**count**: 0 + 4 = 4."),
    ("moas", "70 - 69 =", "-69 + 70 ="),
    ("moas", "-47 + 57", "57 - 47"),
    ("moas", "with 70", "with 0 and add 70"),
    (
        "mdm",
        "107 by 2 (units place of 902)**\n\\[107 * 2",
        "2 by 107 (units place of 902)**\n\\[2 * 107",
    ),
    ("mdm", PARTS, "96,300 + 0 + 214"),
    ("mdm", PARTS, "214 + 96300"),
    ("mdm", "\\[96300", "\\[963 -> 96,300"),
    ("clf", AT_THE_FLOOR, "No change."),
    ("clf", AT_THE_FLOOR, "folder_depth = 0. (no change)"),
    ("clf", "Operation 'd2/'", "Operation 1 ('d2/')"),
    ("objc", "Alessia got", "Alessia has"),
    ("objc", "6 watermelons", "6 fruit items"),
    ("llc", "of 'sound'", "of it"),
    ("llc", "is 'nd'", "is updated"),
    ("llc", "is 'nd'", "is 'n' followed by 'd'"),
    ("clf", "Operation 'd2/'", "Operation 3"),
    ("moas", "70 - 69 = 1", "70 - 60 = 10, 10 - 9 = 1"),
    ("nums", "0 + 1 = 1", "0 plus one"),
]


@pytest.mark.parametrize(("name", "old", "new"), RIGHT)
def test_a_right_step_is_no_error_whole_or_in_pieces(name, old, new):
    problem, response = edited(name, old, new)
    result, reader = align(problem, response), Reader(problem)
    assert result.status in ("correct", "off_template") and result.answer_correct
    for at in range(0, len(response), 5):
        reader = reader.feed(response[at : at + 5])
    assert reader.status == result.status


@pytest.mark.parametrize(
    ("name", "old", "new", "found"),
    [
        ("nums", "1 + 1 = 2", "1 + 0 = 1", "1 + 0 = 1"),
        ("moas", "70 - 69 =", "69 - 70 =", "69"),
        ("moas", "-47 + 57", "47 + 57", "47"),
        ("mdm", PARTS, "96300 + 215", "96300"),
        ("mdm", PARTS, "214 + 214 + 0 + 96300", "214"),
        ("mdm", "\\[96300", "\\[963 -> 9630", "963"),
        (
            "clf",
            "folder_depth = max(0, folder_depth - 1) = max(0, 1) = 1.",
            "No change.",
            "No change",
        ),
        ("clf", AT_THE_FLOOR, "folder_depth = 1. (no change)", "1. (no change)"),
        ("llc", "of 'sound'", "of 'it'", "it"),
    ],
)
def test_a_wrong_step_in_such_words_is_found(name, old, new, found):
    assert align(*edited(name, old, new)).error.found == found


@pytest.mark.parametrize("frame", ["%s", "So, the final answer is %s."])
@pytest.mark.parametrize(("box", "answer"), [("1, 230", "1230"), ("1, 230, 000", "1230000")])
def test_a_box_holds_one_number(frame, box, answer):
    assert align(figure("moas"), frame % f"\\boxed{{{box}}}").answer == answer


def test_a_list_in_a_box_is_not_read_as_its_first_item():
    assert align(figure("moas"), "\\boxed{18, 2}").answer is None


@pytest.mark.parametrize("response", ["Certainly! 1", "Sure. 2.", "Okay! 0"])
def test_a_number_after_a_greeting_is_no_step(response):
    assert align(figure("moas"), response).status == "off_template"
