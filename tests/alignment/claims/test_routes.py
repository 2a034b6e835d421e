"""A right chain by any route is correct, and one planted error is found where it was planted."""

import re
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_eval_tcr.alignment import align
from lm_eval_tcr.problems import get_family
from tests.alignment.claims.routes import OTHER, ROUTES


def spoilt(value):
    if isinstance(value, int):
        return value + 1
    return OTHER.get(value) or ("q" if value != "q" else "z")


def render(route, problem, planted=None):
    """The response with its planted value between guillemets, and how many values it has."""
    said = count()

    def say(value):
        if next(said) == planted:
            return spoilt(value), f"«{spoilt(value)}»"
        return value, str(value)

    def lines():
        answer = yield from route(problem.facts, say)
        yield f"\nSo the answer is '{answer}'."

    return "\n".join(lines()), next(said)


@pytest.mark.parametrize(
    ("name", "route"), [(name, route) for name, routes in ROUTES.items() for route in routes]
)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(hops=st.sampled_from([3, 6, 12]), seed=st.integers(0, 10**6), thinks=st.booleans())
def test_a_route(name, route, hops, seed, thinks):
    problem = get_family(name).draw(hops, seed)
    form = "<think>\n{}\n</think>\n{}" if thinks else "{}"
    right, values = render(route, problem)
    if not values:
        return
    result = align(problem, form.format(right, right.rpartition("\n")[2]))
    assert (result.status, result.reader, result.retracted) == ("correct", "claims", None)

    wrong, _ = render(route, problem, seed % values)
    marked = form.format(wrong, wrong.rpartition("\n")[2])
    error = align(problem, re.sub("[«»]", "", marked)).error
    assert error and (error.start, error.end) == (marked.index("«"), marked.index("»") - 1)
