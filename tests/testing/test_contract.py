"""The contract, on every built-in family."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr.alignment import align
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import PROPERTIES, check_family, corruptions, problems
from lm_eval_tcr.testing.contract import doom_starts_at_the_fault
from tests.problems.figures import BUILT_IN, figure


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("holds", PROPERTIES, ids=lambda holds: holds.__name__)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_property(name, holds, data):
    holds(data.draw(problems(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_whole_check_passes_up_to_the_hop_limit(name):
    assert check_family(get_family(name), examples=5) == []


def test_all_49_types_are_reachable():
    reached = {(name, case.type) for name in BUILT_IN for case in corruptions(figure(name))}
    assert len(reached) == 49


def test_a_closing_bracket_does_not_yet_make_a_value_wrong():
    problem = get_family("clf").draw(3, 107)
    assert "max(0, -1)" in problem.solution
    recovered = problem.solution.replace("max(0, -1)", "max(0, 0) - 1)")
    assert align(problem, recovered).status == "correct"
    doom_starts_at_the_fault(problem)
