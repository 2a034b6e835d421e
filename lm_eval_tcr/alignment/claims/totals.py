"""Finds a slip in running totals that are given with no equations, in whatever layout."""

from collections.abc import Sequence
from itertools import accumulate

from lm_eval_tcr.alignment.claims.arithmetic import claim_of
from lm_eval_tcr.alignment.claims.expressions import Value, written
from lm_eval_tcr.alignment.claims.working import Case, Claim

_STEP = 5  # the most numbers that one step may have
_MOST_STARTS = 20


def carried_slip(case: Case, terms: Sequence[int]) -> list[Claim]:
    """The number that stands where a total is due, if the next totals are built on it."""
    values, totals = [number.value for number in case.numbers], list(accumulate(terms))
    starts = [at for at, value in enumerate(values) if value == terms[0]][:_MOST_STARTS]
    taken, last = max((_walk(values, at, terms, 1) for at in starts), default=(len(terms), 0))
    if taken == len(terms) or (at := _next_total(values, last, terms, taken)) is None:
        return []
    carried, end = _walk(values, at, terms, taken + 1)
    is_answer = carried == len(terms) > 2 and written(values[end]) == case.answer
    if is_answer or carried > taken + 2:
        return [claim_of(case.numbers[at], totals[taken], hop=taken + 1, sure=False)]
    return []


def _walk(values: list[Value], at: int, terms: Sequence[int], taken: int) -> tuple[int, int]:
    """Goes on from the total of `taken` terms at an index, while each follows from the last."""
    while taken < len(terms):
        following = _next_total(values, at, terms, taken)
        if following is None or values[following] != values[at] + terms[taken]:
            break
        at, taken = following, taken + 1
    return taken, at


def _next_total(values: list[Value], at: int, terms: Sequence[int], taken: int) -> int | None:
    """The next number that is the total due, or else is no term, step number or repeated total."""
    passed_over = {abs(terms[taken]), abs(values[at]), taken, taken + 1}
    for index, value in enumerate(values[at + 1 : at + 1 + _STEP], at + 1):
        if value == values[at] + terms[taken] or abs(value) not in passed_over:
            return index
    return None
