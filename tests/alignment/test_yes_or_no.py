from pathlib import Path

import pytest

from lm_eval_tcr.runs.judging import Response, find_task, judge
from lm_eval_tcr.storage.records import Place

QUESTION = "A coin is heads up. Al flips the coin. Is the coin still heads up?"
STEPS = "1. The coin starts heads up.\n2. Al flips the coin. (Coin becomes tails up.)\n\n"


def verdict(text, target=None, question=QUESTION):
    return judge(
        Response(Place(Path("rows"), 1), find_task("parity_nl"), question, text, target, None)
    )


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("No", "no"),
        ("**Yes.**", "yes"),
        ("Al turns it over. So the answer is no.", "no"),
        ("Answer: Yes", "yes"),
        ("\\boxed{\\text{No}}", "no"),
        ("No, the coin is not still heads up.", "no"),
        ("Yes, the coin is still heads up. Al turned it from heads to tails.", "yes"),
        ("No. Al flipped it once.", "no"),
        ("Al flips it.\n\nSo, no, it isn't.", "no"),
        ("Therefore, the coin is no longer heads up.", "no"),
        ("Therefore, the coin is tails up.", "no"),
        ("Therefore, there is no change and the coin is heads up.", "yes"),
        ("Does Al leave it?\nNo, he flips it.\n\nTherefore, the coin is heads up.", "yes"),
        ("<think>Yes, it is. The answer is yes.</think>No, it is tails up.", "no"),
        ("<think>Yes, it is. The answer is yes.", None),
        ("Al turned it. Is it still heads up? No.", "no"),
        ("Al turned it twice. Yes, it is still heads up.", "yes"),
        ("So no one knows.", None),
        ("The answer is yes or no.", None),
        (STEPS + "Therefore, the coin is tails up.", "no"),
        (STEPS + "Therefore, the coin is tails up.\n\nThat settles it. The answer is yes.", "yes"),
    ],
)
def test_a_reply_is_read_as_yes_or_no(text, answer):
    found = verdict(text)
    assert (found.answer, found.target, found.answer_correct) == (answer, "no", answer == "no")


def test_what_yes_means_follows_the_question():
    found = verdict("Yes", question=QUESTION.replace("still heads", "now tails"))
    assert (found.answer, found.target, found.answer_correct) == ("yes", "yes", True)


def test_the_reply_concludes_a_chain():
    assert verdict(STEPS + "So the answer is no.").status == "correct"
    assert verdict(STEPS + "So the answer is yes.").error.found == "yes"


@pytest.mark.parametrize("target", ["No", "tails"])
def test_a_target_may_be_a_reply_or_a_side(caplog, target):
    found = verdict("No", target)
    assert (found.answer_correct, found.answer_only, caplog.text) == (True, False, "")


def test_a_target_outranks_the_reading_of_a_reworded_question(caplog):
    found = verdict("No", "yes")
    assert (found.target, found.answer_correct, found.answer_only) == ("yes", False, True)
    assert "seems to ask for 'no'" in caplog.text


def test_a_negated_question_is_scored_on_its_target_alone():
    found = verdict("Yes, it shows no head.", "Yes", QUESTION.replace("still", "no longer"))
    assert (found.answer, found.answer_correct, found.answer_only) == ("yes", True, True)
