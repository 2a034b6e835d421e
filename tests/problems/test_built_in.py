"""The seven families against the paper, and against oracles that share no code with them."""

import ast
import hashlib
import re
from collections import Counter

import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr.alignment import align
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.prompts import chat_messages, plain_prompt
from lm_eval_tcr.testing import problems
from tests.problems.figures import BUILT_IN, FIGURES, figure


def run_quoted_function(question, *arguments):
    scope = {"List": list}
    exec(question.split("```")[1], scope)
    return (scope.get("min_operations") or scope["solution"])(*arguments)


def coin(question):
    turned = question.count(" flips.") + ("initially tails" in question)
    return ("heads", "tails")[turned % 2]


def lists_in(question):
    return [
        ast.literal_eval(found) for found in re.findall(r"= (\[.*?\]|\d+(?=\. What))", question)
    ]


ORACLES = {
    "parity_nl": coin,
    "mdm": lambda q: sympy.Mul(*map(sympy.Integer, re.findall(r"\d+", q))),
    "moas": lambda q: sympy.Add(*map(sympy.Integer, re.findall(r"-?\d+", q.replace("- ", "-")))),
    "objc": lambda q: sympy.Add(*map(sympy.Integer, re.findall(r"\d+", q))),
    "llc": lambda q: "".join(re.findall(r"\w\b", q.split('"')[1])),
    "clf": lambda q: run_quoted_function(q, *lists_in(q)),
    "nums": lambda q: run_quoted_function(q, *lists_in(q)),
}


@pytest.mark.parametrize("name", BUILT_IN)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_solver_agrees_with_an_oracle_that_reads_the_question(name, data):
    problem = data.draw(problems(name, max_hops=50))
    assert problem.answer == str(ORACLES[name](problem.question))


@pytest.mark.parametrize(
    ("name", "hops", "answer"),
    [
        ("parity_nl", 10, "heads"),
        ("mdm", 4, "1170014"),
        ("llc", 10, "nddoberhdl"),
        ("moas", 10, "18"),
        ("clf", 10, "4"),
        ("objc", 10, "52"),
        ("nums", 10, "7"),
    ],
)
def test_figure_is_reproduced(name, hops, answer):
    problem, printed = figure(name), FIGURES[name]["solution"]
    assert (problem.hops, problem.answer) == (hops, answer)
    assert problem.family.question_macro(**problem.facts).strip() == FIGURES[name]["question"]
    # Figure 30 repeats the list in its opening line. The template follows Figure 35 there.
    expected = re.sub(r"(?<=given list logs) = \[.*\]", "", printed)
    assert problem.solution == expected.replace("\n\n1. ", "\n1. ")
    result = align(problem, printed)
    assert (result.status, result.answer, result.answer_correct) == ("correct", answer, True)


def test_splits_and_error_types_are_the_papers():
    table = {
        name: (family.hop_counts, family.paper_hops, [kind.number for kind in family.error_types])
        for name in BUILT_IN
        for family in [get_family(name)]
    }
    tens = (10, 20, 30, 40, 50)
    assert table == {
        "parity_nl": (tens, 50, [*range(1, 9)]),
        "mdm": ((2, 3, 4, 5, 6), 6, [*range(1, 10)]),
        "llc": ((2, 4, 6, 8, 10), 6, [*range(1, 6)]),
        "moas": (tens, 50, [*range(1, 8)]),
        "clf": ((10, 20, 30), 30, [*range(1, 7)]),
        "objc": (tens, 30, [*range(1, 7)]),
        "nums": ((5, 10, 15, 20), 10, [*range(1, 9)]),
    }


def test_the_coins_answers_are_balanced():
    answers = Counter(problem.answer for problem in get_family("parity_nl").problems(10))
    assert answers == {"heads": 50, "tails": 50}


@pytest.mark.parametrize(("name", "hops", "most"), [("clf", 10, 0.2), ("nums", 5, 0.23)])
def test_answers_do_not_pile_up(name, hops, most):
    answers = Counter(problem.answer for problem in get_family(name).problems(hops, 400))
    assert max(answers.values()) / 400 < most


@pytest.mark.parametrize(("name", "items"), [("parity_nl", "turns"), ("objc", "sentences")])
def test_five_people_share_a_problem(name, items):
    problem = get_family(name).problems(50, 1)[0]
    assert len({item["name"] for item in problem.facts[items]}) == 5


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_digit_follows_a_blank_line(name):
    """transformers 5 cuts that otherwise than SmolLM2 was trained on, which derails the model."""
    family = get_family(name)
    prompt = plain_prompt(family.demonstrations(4), family.draw(5, 0).question)
    assert not re.search(r"\s\s\d", prompt)


PINNED = {
    "clf": ("c427d43a2463", "v0827bad3d1"),
    "llc": ("6f6a1ee2b31f", "v51bf676f94"),
    "mdm": ("f8b6cefa1556", "vcdaeaefd64"),
    "moas": ("974343d7cf55", "v2bff339a78"),
    "nums": ("f14da0fbb6e8", "v1f8a242e33"),
    "objc": ("67478a6acb26", "v4a2d52fd62"),
    "parity_nl": ("19c8f56351b1", "v7bd19e9bac"),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_problems_and_prompts_change_only_with_the_version(name):
    """If the first hash moves while the version stands, published numbers no longer compare."""
    family = get_family(name)
    demos = family.demonstrations(3)
    shown = [
        (p.row(), plain_prompt(demos, p.question), chat_messages(demos, p.question))
        for hops in family.hop_counts
        for p in family.problems(hops, 4)
    ]
    budgets = [family.token_budget(hops) for hops in family.hop_counts]
    digest = hashlib.sha256(repr((shown, budgets)).encode()).hexdigest()[:12]
    assert (digest, family.version) == PINNED[name]
