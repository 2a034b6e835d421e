"""Follows a sum that is worked digit by digit, from the units up."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from lm_eval_tcr.alignment.claims.arithmetic import claim_of
from lm_eval_tcr.alignment.claims.equations import Equation
from lm_eval_tcr.alignment.claims.expressions import Value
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
    """A digit or carry that doesn't belong, if each column has one sum of positive terms."""
    sums, carry = _digit_sums(case), 0
    if min(terms) < 0 or not 1 < len(sums) == len(str(max(terms))):
        return
    for place, equation in enumerate(sums):
        digits = [term // 10**place % 10 for term in terms]
        due: Counter[Value] = Counter([*digits, carry])
        strange = []
        for term in equation.left.terms:
            due[term.value] -= 1
            strange += [term] if due[term.value] < 0 and term.value else []
        missing = [digit for digit in +due if digit]
        if (
            len(strange) == 1
            and len(equation.left.terms) >= len(terms)
            and (place or len(terms) > 2)
        ):
            yield claim_of(strange[0], max(missing, default=0), slot)
        if strange:
            return
        carry = (sum(digits) + carry) // 10
