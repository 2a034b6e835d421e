"""Follows a sum that is worked digit by digit, from the units up."""

import re
from collections.abc import Iterator, Sequence

from lm_eval_tcr.alignment.claims.arithmetic import claim_of
from lm_eval_tcr.alignment.claims.equations import Equation
from lm_eval_tcr.alignment.claims.working import Case, Claim

DIGIT_LIMIT = 20  # A digit that has borrowed stays below this.


def places(number: int) -> list[int]:
    """Its digits times their place values, from the units up."""
    return [int(digit) * 10**shift for shift, digit in enumerate(reversed(str(abs(number))))]


def _digit_sums(case: Case) -> list[Equation]:
    return [
        equation
        for equation in case.arithmetic.equations
        if equation.right.is_number
        and all(abs(n.value) < DIGIT_LIMIT for n in equation.left.numbers)
    ]


def spell_answer(case: Case) -> bool:
    """Whether the last digits of such sums give the answer from right to left."""
    if not re.fullmatch(r"-?\d{2,100}", case.answer or ""):
        return False
    rest = whole = abs(int(case.answer or ""))
    for equation in _digit_sums(case):
        result = equation.right.value
        if result in (rest, rest - 1) and rest != whole:  # The last carry may be added in words.
            return True
        rest //= 10 if result % 10 == rest % 10 else 1
    return rest < 2 and whole > 99


def wrong_digits(case: Case, terms: Sequence[int], slot: str) -> Iterator[Claim]:
    """A digit or carry that doesn't belong, if each column of positive terms has one sum."""
    sums = [e.left.terms for e in _digit_sums(case) if len(e.left.terms) - len(terms) in (0, 1)]
    columns, carry = len(str(max(terms))), 0
    # A sum of two digits may be anything, so those count only if there is one for each column.
    if min(terms) < 0 or columns < 2 or (len(terms) < 3 and len(sums) != columns):
        return
    for place, written in enumerate(sums[:columns]):
        digits = [term // 10**place % 10 for term in terms]
        orders = [digits] if len(written) == len(terms) else [[carry, *digits], [*digits, carry]]
        misfits = [
            [
                claim_of(term, digit, slot)
                for term, digit in zip(written, order, strict=True)
                if term.value != digit
            ]
            for order in orders
        ]
        nonzero = sorted(term.value for term in written if term.value)
        if nonzero not in (sorted(filter(None, due)) for due in (digits, [*digits, carry])):
            wrong = min(misfits, key=len)
            if len(wrong) == 1 and place and len(written) > 2:
                yield wrong[0]
            return
        carry = (sum(digits) + carry) // 10
