import re

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import SPLITS, get_family, parse_task
from lm_eval_tcr.problems.prompts import chat_messages, plain_prompt
from tests.problems.figures import BUILT_IN, FIGURES, figure


def questions(*arguments):
    return [problem.question for problem in get_family("moas").problems(*arguments)]


def test_a_problem_depends_on_its_id_alone():
    few, many = (
        get_family("objc").problems(5, 3, "train", 7),
        get_family("objc").problems(5, 9, "train", 7),
    )
    assert few == many[:3]
    assert few[2].id == "objc_5/train/7/2"


def test_splits_share_no_question_even_where_problems_are_few():
    splits = [set(questions(1, 100, split, seed)) for seed, split in enumerate(SPLITS)]
    assert sum(map(len, splits)) == len(set().union(*splits)) == 99


def test_neighbouring_seeds_share_no_problem():
    assert not set(questions(10, 50, "test", 0)) & set(questions(10, 50, "test", 1))


def test_too_few_distinct_problems_are_reported_and_not_repeated(caplog):
    found = [problem.question for problem in get_family("clf").problems(1, 100)]
    assert len(found) == len(set(found)) == 3
    assert "clf_1 has only 3 distinct problems in its test split, not the 100" in caplog.text


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("parity_nl_0", "1 to 1,000 hops, not 0"),
        ("parity_nl_-3", "not -3"),
        ("llc_1001", "1 to 1,000 hops"),
        ("mdm_21", "1 to 20 hops"),
        ("parity_10", "no task family 'parity'; choose from"),
        ("moas", "needs a hop count, as in moas_10"),
    ],
)
def test_bad_task_names(task, message):
    with pytest.raises(TcrError, match=message):
        parse_task(task)


@pytest.mark.parametrize(
    "arguments", [(5, -1), (5, 10**7), (5, "3"), (5, 1, "dev"), (5, 1, "test", 0.5), (True,)]
)
def test_bad_arguments(arguments):
    with pytest.raises(TcrError):
        questions(*arguments)


def test_prompts():
    demos = get_family("llc").demonstrations(1)
    assert demos == get_family("llc").demonstrations(4)[:1]
    question, solution = demos[0].question, demos[0].solution
    assert plain_prompt(demos, "Q") == (
        f"Problem:\n{question}\n\nAnswer:\n{solution}\n\nProblem:\nQ\n\nAnswer:\n"
    )
    turns = [(turn["role"], turn["content"]) for turn in chat_messages(demos, "Q")]
    assert turns == [("user", question), ("assistant", solution), ("user", "Q")]


@pytest.mark.parametrize("name", BUILT_IN)
def test_budget_holds_a_solution_split_digit_by_digit(name):
    family = get_family(name)
    for hops in (1, family.hop_counts[-1]):
        longest = max(
            len(re.findall(r"[a-z]+|\S|\n| (?=\d)", family.draw(hops, seed).solution.lower()))
            for seed in range(100, 120)
        )
        assert 1.1 * longest < family.token_budget(hops) < 1.7 * longest + 50


@pytest.mark.parametrize(
    ("name", "question", "answer"),
    [
        (
            "parity_nl",
            "The coin is initially tails up. Then Zoë O'Neil-Li flips. Then mary jane "
            "doesn\u2019t flip. Is the coin finally heads up or tails up?",
            "heads",
        ),
        (
            "mdm",
            "Problem:\n\n$1,204 \u00d7 12 = ?$ Please think step-by-step.\n\nAnswer:\n",
            "14448",
        ),
        ("moas", "17 \u2013 48 \u2212 3 = ? Please think step-by-step.", "-34"),
        ("moas", "-5-1200+0 = ? Please think step-by-step.", "-1205"),
        (
            "llc",
            "Take the last letters of the words in \u201cÉlan and don't Concatenate\u201d "
            "and concatenate them.",
            "ndte",
        ),
        (
            "objc",
            "Mary Ann went and got 1 star fruit. Li found 120 kiwis.\r\n\r\nHow many fruit items "
            "are mentioned above? Please think step-by-step to answer the question.",
            "121",
        ),
        ("clf", FIGURES["clf"]["question"].replace("d1/", "my-folder.2/"), "4"),
        ("nums", FIGURES["nums"]["question"].replace("[1, 2, 3,", "[100,200,3,"), "5"),
    ],
)
def test_reading_back_takes_any_names_words_and_numbers(name, question, answer):
    assert get_family(name).read(question).answer == answer


def test_a_name_of_two_words_is_kept_whole():
    question = FIGURES["objc"]["question"].replace("Gregory", "Mary Ann")
    sentence = get_family("objc").read(question).facts["sentences"][1]
    assert sentence == {"name": "Mary Ann", "verb": "picked up", "count": 6, "fruit": "watermelons"}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("nums", "[1, 2, 3,", "[2, 3,"),
        ("nums", "<= endTime", "< endTime"),
        ("moas", "+ 48", "* 48"),
        ("moas", "48", "4.8"),
        ("mdm", "3589", "1" * 21),
        ("mdm", "3589", "-3589"),
        ("parity_nl", "Daniel flips", "Daniel flips twice"),
        ("parity_nl", "Daniel flips", "Daniel never flips"),
        ("clf", "max(0,", "max(1,"),
        ("llc", "last", "first"),
    ],
)
def test_another_question_is_not_read_as_ours(name, old, new):
    assert get_family(name).read(figure(name).question.replace(old, new)) is None
