"""The contract, on every built-in family."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import PROPERTIES, check_family, corruptions, problems
from tests.problems.figures import BUILT_IN, figure


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("holds", PROPERTIES[1:], ids=lambda holds: holds.__name__)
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
