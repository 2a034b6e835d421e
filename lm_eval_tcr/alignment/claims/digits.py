"""Follows arithmetic that is worked digit by digit, from the units up."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from lm_eval_tcr.alignment.claims.arithmetic import claim_of
from lm_eval_tcr.alignment.claims.equations import Equation
from lm_eval_tcr.alignment.claims.working import Case, Claim

DIGIT_LIMIT = 20  # A digit that has borrowed stays below this.
_WRITE_AND_CARRY = (
    r"(?:=|\bis|\bto|\bgives) (?P<total>\d{1,3})(?P<gap>[^\d]{1,30}?)\b(?:write|put)(?: down)?"
    r"(?: the)? (?P<digit>\d)\b[^\d\n]{1,30}?\bcarry(?: over)?(?: the)? (?P<carry>\d{1,2})\b"
)
_CARRY_IN = (
    r"(?:\bplus|\+|\badd(?:ing)?) (?:the )?"
    r"(?:(\d{1,2}) \(?carr(?:ied|y\))|carr(?:ied|y of) (\d{1,2})\b)"
)
_PLACE_NAMES = (
    *("(?:ones|units)", "tens", "hundreds", "thousands", "ten.thousands", "hundred.thousands"),
    *("millions", "ten.millions", "hundred.millions"),
)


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


def wrong_carries(case: Case, slot: str | None = None) -> Iterator[Claim]:
    """What is written down or carried, where that doesn't follow from the column's total."""
    if any(case.text.find("carr[yi]")):
        for found, group, expected, sure in (*_splits(case), *_carries_in(case), *_by_place(case)):
            span = case.text.span(*found.span(group))
            yield Claim(span, str(expected), False, slot, sure=sure)


_Slip = tuple[re.Match[str], int | str, int, bool]  # where, the right value, and whether it's sure


def _splits(case: Case) -> Iterator[_Slip]:
    """As in "= 32, write 2 and carry 3". The last carry may have been added in silence."""
    carried = 0
    for found in case.text.find(_WRITE_AND_CARRY):
        total, digit, carry = (int(found[name]) for name in ("total", "digit", "carry"))
        if 10 * carry + digit not in (total, total + carried):
            sure = not re.search("carr|plus|add", found["gap"], re.I)
            if digit in (total % 10, (total + carried) % 10):
                yield found, "carry", total // 10, sure
            elif carry == total // 10:
                yield found, "digit", total % 10, sure and carried > 0
        carried = carry


def _carries_in(case: Case) -> Iterator[_Slip]:
    """As in "plus 3 carried". Since the last such words, there must be a source for that 3."""
    since = None
    for found in case.text.find(_CARRY_IN):
        group = found.lastindex or 0
        above, _, line = (case.text.plain[since : found.start()] if since else "").rpartition("\n")
        totals = [int(number) for number in re.findall(r"\b\d{1,3}\b", above)]
        is_next = len(above) < 80 and line.count("=") < 2 and "carr" not in above.lower()
        if totals and is_next and int(found[group]) not in (0, *(total // 10 for total in totals)):
            yield found, group, totals[-1] // 10, True
        since = found.end()


def _by_place(case: Case) -> Iterator[_Slip]:
    """A list of the result's digits, as in "Ones: 6", "Tens: 7 (with 1 carried)"."""
    digits = case.target.lstrip("-")[::-1]
    lines = (rf"^(?:[-\u2022] )?{name}: (\d)(?: \(.{{0,40}})?$" for name in _PLACE_NAMES)
    if not 2 < len(digits) <= len(_PLACE_NAMES):
        return
    for found in case.text.find("\n".join(islice(lines, len(digits)))):
        wrong = [at for at, digit in enumerate(digits) if found[at + 1] != digit]
        if wrong and wrong[0] and "carr" in found[0].lower():
            yield found, wrong[0] + 1, int(digits[wrong[0]]), True
