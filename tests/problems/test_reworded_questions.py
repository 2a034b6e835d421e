"""Questions in nearby words are read as the same problem, and other questions are refused."""

import shutil
from pathlib import Path

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from tests.problems.figures import BUILT_IN, figure

COIN = "A coin is heads up. mona flips the coin. Ivan Ilyich does not flip the coin. "
OWNED = "I have two yams, a cat, three heads of broccoli, and an apple. How many "
TAKE = "Take the last letters of each word in 'Mona Petrov' and join them"


@pytest.mark.parametrize(
    ("name", "question", "answer"),
    [
        ("moas", "42 - 90 + 84 =", "36"),
        ("moas", "Q: What is -42-90? Put the final answer in \\boxed{}.\nA:", "-132"),
        ("moas", "Work out this arithmetic problem: \\(1,000 - 1\\). Show your work!", "999"),
        ("mdm", "Solve this multiplication: 12 * 34. Give only the result.", "408"),
        ("mdm", "12x34", "408"),
        ("mdm", '12 * 34. The last line should be of the form "ANSWER: $ANSWER".', "408"),
        ("mdm", "What's the product of 12 and 34?", "408"),
        ("mdm", "Please multiply 12 by 34.", "408"),
        ("llc", TAKE + ".", "av"),
        ("llc", 'Concatenate the final letter of every word in "Think it, answer".', "ktr"),
        ("parity_nl", COIN + "Is it heads or tails? Think step by step.", "tails"),
        ("objc", "Li bought 2 pears. Bo got 1 plum. How many fruits are there in total?", "3"),
        ("objc", OWNED + "vegetables do I have?", "5"),
        ("objc", "Q: " + OWNED + "animals do I have?\nA: Let's think step by step.", "1"),
    ],
)
def test_nearby_words_are_read(name, question, answer):
    problem = get_family(name).read(question)
    assert (problem.answer, problem.question, problem.yes_means) == (answer, question, None)
    assert get_family(name).read(question, exact=True) is None


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_family_takes_an_instruction_but_no_further_operation(name):
    problem = figure(name)
    read = problem.family.read
    assert read(f"Solve this.\n{problem.question}\nExplain your answer.").facts == problem.facts
    for extra in ("Then double the answer.", "Give the last digit.", "Answer in base 9."):
        assert read(f"{problem.question} {extra}") is None
        assert read(f"{extra} {problem.question}") is None


@pytest.mark.parametrize(
    ("asked", "yes_means"),
    [("still heads up? Flip means reverse.", "heads"), ("now tails up?", "tails")],
)
def test_a_yes_or_no_question_keeps_what_it_asks(asked, yes_means):
    problem = get_family("parity_nl").read(COIN + "Is the coin " + asked)
    assert (problem.answer, problem.yes_means) == ("tails", yes_means)
    assert [turn["name"] for turn in problem.facts["turns"]] == ["mona", "Ivan Ilyich"]


@pytest.mark.parametrize(
    ("name", "question"),
    [
        *(("moas", q) for q in ("4 - 9 * 2", "4 - (9 + 2)", "-(4 - 9)", "4 - 9!", ".4 - 9")),
        *(("moas", q) for q in ("4 - 9 = 5", "4 - 9 + x", "|4 - 9|", "4 - 9%", "a + 4", "4 - 9.5")),
        ("moas", "What is the absolute value of 4 - 9?"),
        ("moas", "What is the final number in 4 - 9?"),
        ("moas", "Is the answer to 4 - 9 an integer?"),
        ("moas", "Solve this\u20144 - 9"),
        ("mdm", "12 * 34 * 5"),
        ("mdm", "12 ** 3"),
        ("mdm", "What is 12 and 34?"),
        ("mdm", "Estimate 12 * 34."),
        ("llc", TAKE.replace("last", "first")),
        ("llc", TAKE.replace("last", "second last")),
        ("llc", TAKE.replace("last", "last two")),
        ("llc", TAKE + " in reverse order."),
        ("llc", "Take the last letters of the words in Mona Petrov backwards and join them."),
        ("llc", TAKE + " with ','."),
        ("parity_nl", COIN.replace("mona", "Twice Mona") + "Is the coin heads up?"),
        ("parity_nl", COIN + "Is the coin not heads up?"),
        ("parity_nl", COIN + "Is the coin no longer heads up?"),
        ("parity_nl", COIN + "Is the coin still tails up?"),
        ("parity_nl", COIN + "Was the coin heads up?"),
        ("parity_nl", COIN + "Is the coin heads up? Flip means toss."),
        *(
            ("parity_nl", COIN.replace("mona flips the coin", turn) + "Is it heads up?")
            for turn in ("mona never flips it", "Nobody flips it", "If Al flips", "Al flips twice")
        ),
        ("objc", "Li bought 2 pears. Li ate 1 pear. How many fruits are there?"),
        ("objc", "Li bought 2 pears. Li got 1 chair. How many fruits are there?"),
        ("objc", OWNED.replace("cat", "leek") + "vegetables do I have?"),
        ("objc", OWNED.replace("two", "no") + "vegetables do I have?"),
        ("objc", OWNED + "objects do I have?"),
        ("objc", "Li got 3 pears. " + OWNED + "vegetables do I have?"),
        ("objc", OWNED + "kinds of vegetables do I have?"),
    ],
)
def test_another_question_is_refused(name, question):
    assert get_family(name).read(question) is None


def test_another_starting_side_is_read_rightly():
    question = COIN.replace("heads", "tails") + "Is the coin still tails up?"
    problem = get_family("parity_nl").read(question)
    assert (problem.answer, problem.yes_means) == ("heads", "tails")


WORDING = """{% macro briefly(owners, meetings, asked) %}
{% for o in owners %}{{ o.name }} {{ either("holds|owns") }} a {{ o.item }}. {% endfor %}
{% for m in meetings %}{{ m.first }} and {{ m.second }} {{ m.action }}. {% endfor %}
What has {{ asked }}?{% endmacro %}"""
SWAP = "Al owns a kite. Bo holds a cup. Al and Bo swap. What has Al?"


def swaps(folder, monkeypatch, wording=None):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "swaps", folder)
    if wording:
        (folder / "templates" / "swaps.questions.jinja").write_text(wording, encoding="utf-8")
    monkeypatch.setenv("TCR_TASK_PATH", str(folder))
    return get_family("swaps")


def test_a_users_family_adds_a_wording_and_keeps_its_version(tmp_path, monkeypatch):
    before = swaps(tmp_path / "before", monkeypatch)
    after = swaps(tmp_path / "after", monkeypatch, WORDING)
    assert (before.read(SWAP), after.read(SWAP).answer) == (None, "cup")
    assert before.version == after.version


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("{{ asked }}", "he", "must print asked"), ("asked)", "asked, answer)", "choice.. of two")],
)
def test_a_faulty_wording_names_its_file(tmp_path, monkeypatch, old, new, cause):
    with pytest.raises(TcrError, match=rf"swaps\.questions\.jinja.*{cause}"):
        swaps(tmp_path / "pack", monkeypatch, WORDING.replace(old, new)).read(SWAP)


FLIPS = "The coin is initially heads up. Then {} flips. Is the coin finally heads up or tails up?"
FRUIT = (
    "{}. How many fruit items are mentioned above? "
    "Please think step-by-step to answer the question."
)


@pytest.mark.parametrize(
    ("name", "wording", "read", "refused"),
    [
        ("parity_nl", FLIPS, ["Mary Ann", "nora"], ["mary never", "Nobody", "Al Or Bo"]),
        (
            "objc",
            FRUIT,
            ["Li received 3 kiwis", "Li got 3 blueberries", "Li got 1 ripe tomato"],
            ["Li ate 3 chairs", "Li got 3 chairs", "Li gave away 3 pears", "Li never got 3 pears"],
        ),
    ],
)
def test_words_that_fit_a_slot_but_change_the_question_are_refused(name, wording, read, refused):
    family = get_family(name)
    for words in (*read, *refused):
        for question in (wording.format(words), "Solve this. " + wording.format(words)):
            assert (family.read(question) is None) == (words in refused), question
