"""A gold solution states its answer in the conclusion, and nowhere before."""

import pytest

from lm_eval_tcr.alignment.answers import read_answer
from lm_eval_tcr.problems import get_family

FAMILIES = ("parity_nl", "mdm", "llc", "moas", "clf", "objc", "nums")


def read(problem, text, question):
    family = problem.family
    return read_answer(text, family.answer_kind, family.answer_choices, question=question)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gold_solution_gives_its_answer(name):
    for hops in (1, 2, 3, 7, 20):
        for seed in range(10):
            problem = get_family(name).draw(hops, seed)
            assert read(problem, problem.solution, "") == problem.answer
            assert read(problem, problem.solution, problem.question) == problem.answer


@pytest.mark.slow
@pytest.mark.parametrize("hops", [1, 2, 3, 11])
@pytest.mark.parametrize("name", FAMILIES)
def test_no_prefix_that_stops_before_the_conclusion_has_an_answer(name, hops):
    problem = get_family(name).draw(hops, 0)
    conclusion = len(problem.solution) - len(problem.trace[-1].text)
    for end in range(conclusion + 1):
        prefix = problem.solution[:end]
        assert read(problem, prefix, problem.question if end % 2 else "") is None, prefix


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_inside_the_conclusion_gives_no_other_value(name):
    for seed in range(5):
        problem = get_family(name).draw(4, seed)
        conclusion = len(problem.solution) - len(problem.trace[-1].text)
        for end in range(conclusion, len(problem.solution)):
            prefix = problem.solution[:end]
            answer = read(problem, prefix, problem.question)
            # "The answer is 1" cannot be told from the start of "The answer is 18".
            in_the_value = answer and prefix.endswith(answer) and problem.answer.startswith(answer)
            assert answer in (None, problem.answer) or in_the_value, prefix
