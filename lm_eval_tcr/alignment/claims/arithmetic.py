"""The checks that need no family: whether each equation is true, and where it goes wrong."""

import re
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from lm_eval_tcr.alignment.claims.equations import Equation, Trust, read_arithmetic
from lm_eval_tcr.alignment.claims.expressions import Expression, Term, Value, numbers_in, written
from lm_eval_tcr.alignment.claims.text import Text
from lm_eval_tcr.alignment.claims.working import Case, Claim, Working

_LONGEST_GROUP = 60


def claim_of(
    term: Term, expected: Value, slot: str | None = None, hop: int | None = None, sure: bool = True
) -> Claim:
    return Claim(term.span, written(expected * term.sign), term.value == expected, slot, hop, sure)


def check(equation: Equation) -> Claim | None:
    """The claim that its right side makes. None if it may mean something else."""
    left, right = equation.left, equation.right
    # In "9 * 3 = 27 + 2 = 29", the first sign covers just the 27.
    lead = right.numbers if len(right.numbers) == 2 and equation.goes_on else right.numbers[:1]
    runs_on = [number for number in lead if number.value == left.value]
    is_rewritten = len(left.terms) > 2 and left.terms[-1].value == right.terms[-1].value
    if _agree(left, right):
        return Claim(right.span, written(left.value), True)
    if runs_on and not is_rewritten and (equation.goes_on or len(left.terms) == 1):
        return claim_of(runs_on[0], left.value)
    if equation.trust == Trust.NONE:
        return None
    parts = accumulate(term.value for term in left.terms)
    sure = equation.trust == Trust.FULL and not (equation.goes_on and right.value in parts)
    return claim_of(*_culprit(left, right), sure=sure)


def _agree(left: Expression, right: Expression) -> bool:
    """Exactly, or as far as the figures that are written can."""
    gap = abs(left.value - right.value)
    if not gap or all(type(n.value) is int for n in (*left.numbers, *right.numbers)):
        return not gap
    if not right.is_number:
        return gap <= abs(left.value) / 100
    places = next((n for n in range(12) if (right.value * 10**n).denominator == 1), 12)
    was_rounded = any((n.value * 10).denominator % 5 == 0 for n in left.terms[0].factors)
    is_close = was_rounded and places < 2 and gap <= abs(left.value) / 100 and left.value % 1 != 0
    return gap < Fraction(1, 10**places) or is_close


def _unmatched(left: Sequence[Term], right: Sequence[Term]) -> tuple[list[Term], list[Term]]:
    """Drops each leading term on the right that is the sum of the next few on the left."""
    at = 0
    for index, term in enumerate(right):
        sums = list(accumulate(t.value for t in left[at : at + _LONGEST_GROUP]))
        if term.value not in sums or index == len(right) - 1:
            return list(left[at:]), list(right[index:])
        at += sums.index(term.value) + 1
    return [], []


def _distributed(term: Term) -> list[Term]:
    """a * (b + c) as ab and ac."""
    for factor in term.factors:
        if len(factor.addends) > 1 and factor.value:
            rest = Fraction(term.value) / factor.value
            return [addend._replace(value=addend.value * rest) for addend in factor.addends]
    return [term]


def _culprit(left: Expression, right: Expression) -> tuple[Term, Value]:
    """The narrowest part of the right side that is wrong, and what it should be."""
    terms = left.terms
    if len(terms) < len(right.terms):
        terms = [part for term in terms for part in _distributed(term)]
    before, after = _unmatched(terms, right.terms)
    before, after = (terms[::-1] for terms in _unmatched(before[::-1], after[::-1]))
    old = {term.value for term in before}
    new = after if len(after) == 1 else [term for term in after if term.value not in old]
    if len(new) == 1:
        term, expected = new[0], new[0].value + left.value - right.value
    elif len(after) == len(before):
        term, expected = after[0], before[0].value
    elif abs(after[0].value - left.value) < abs(right.value - left.value):
        term, expected = after[0], left.value  # a wrong result in a run-on line
    else:
        return Term(right.value, (), right.span), left.value
    factors = [factor.value for factor in before[0].factors] if len(before) == 1 else []
    products = {*factors, *(a * b for a, b in pairwise(factors))}
    new = [factor for factor in term.factors if factor.value not in products]
    if len(new) == 1 and term.value:
        return new[0], Fraction(expected) * new[0].value / term.value
    return term, expected


def equation_claims(case: Case) -> list[Claim]:
    return [claim for equation in case.arithmetic.equations if (claim := check(equation))]


def asked_expression(case: Case) -> Expression | None:
    """The integer arithmetic in the question that has the target as its value."""
    asked = read_arithmetic(Text.of(case.question.replace("=", " "))).expressions
    whole = (found for found in asked if all(type(n.value) is int for n in found.numbers))
    return next((found for found in whole if written(found.value) == case.target), None)


def follow_arithmetic(case: Case) -> Working:
    """For a family with no checks of its own: equations must take the question to the answer."""
    given = {abs(number.value) for number in numbers_in(Text.of(case.question))}
    derived: set[Value] = set()
    used: set[Value] = set()
    for left, right, *_ in case.arithmetic.equations:
        operands = {abs(number.value) for number in left.numbers}
        if not left.is_number and all(n in given or n in derived or n <= 1 for n in operands):
            used |= operands
            derived |= {abs(part.value) for part in right.numbers} | {abs(right.value)}
    reached = case.target.lstrip("-") in map(written, derived)
    return Working(leads=reached and given <= used | {0}, unread=not reached)


def _with_a_gap(digits: str) -> set[str]:
    return {f"{digits[:at]}_{digits[at + 1 :]}" for at in range(len(digits))}


def _misquotes(case: Case, known: Collection[Value]) -> bool:
    """Whether an expression with no value has a number of the question with one digit changed."""
    given = {gap for n in re.findall(r"\d{3,60}", case.question) for gap in _with_a_gap(n)}
    found = case.arithmetic
    worked = {abs(n.value) for e in found.equations for n in (*e.left.numbers, *e.right.numbers)}
    sizes = {abs(n.value) for expression in found.expressions for n in expression.numbers}
    # A round number may be a part of one.
    strange = (size for size in sizes - worked if size % 10 and size not in known)
    return any(given & _with_a_gap(written(size)) for size in strange)


def check_loose_numbers(
    case: Case, working: Working, known: Iterable[Value], milestones: Collection[Value]
) -> None:
    """A long number outside all equations is a known one, a slip for a milestone, or unread."""
    found = case.arithmetic
    sides = [*found.expressions, *(side for e in found.equations for side in (e.left, e.right))]
    seen = {abs(value) for value in (*known, *milestones)}
    working.unread |= _misquotes(case, seen)
    seen |= {abs(part.value) for side in sides for part in (*side.terms, *side.numbers)}
    seen |= {abs(side.value) for side in sides}
    seen |= {abs(part.value) for side in sides for n in side.numbers for part in n.addends}
    numbers = [n for n in case.numbers if len(written(abs(n.value)).rstrip("0")) > 2]
    # A wrong operand is wrong where it is first written.
    first = {number.value: number.span for number in reversed(numbers)}
    origin = {number.span: first[number.value] for number in numbers}
    slips = [claim for claim in working.claims if not (claim.holds or claim.sure)]
    true = {claim.expected for claim in working.claims if claim.holds}
    true.update(re.findall(r"\d+", case.question), map(written, milestones))
    known_true = {number.span for number in numbers if written(number.value) in true}
    working.claims += [
        slip._replace(span=origin[slip.span])
        for slip in slips
        if slip.span in origin and slip.span not in known_true
    ]
    for number in numbers:
        size = abs(number.value)
        if size in seen or written(size) == (case.answer or "").lstrip("-"):
            continue
        nearest = min(milestones, key=lambda value: abs(abs(value) - size), default=0)
        if abs(abs(nearest) - size) * 20 < size:
            working.claims.append(claim_of(number, nearest, sure=False))
        else:
            working.unread = True
        return
