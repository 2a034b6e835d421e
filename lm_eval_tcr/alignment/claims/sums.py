"""Follows a sum of the question's numbers, taken in any order and any grouping."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

from lm_eval_tcr.alignment.claims.arithmetic import check, check_loose_numbers, claim_of
from lm_eval_tcr.alignment.claims.digits import (
    DIGIT_LIMIT,
    places,
    spell_answer,
    wrong_carries,
    wrong_digits,
)
from lm_eval_tcr.alignment.claims.equations import Equation, Trust
from lm_eval_tcr.alignment.claims.expressions import Expression, Term, Value, written
from lm_eval_tcr.alignment.claims.text import Span
from lm_eval_tcr.alignment.claims.totals import carried_slip
from lm_eval_tcr.alignment.claims.working import Case, Claim, Working
from lm_eval_tcr.problems.taxonomy import LESS_HOPS

_MOST_PARTS = 8


def follow_sum(
    case: Case,
    terms: Sequence[int],
    *,
    operand: str,
    previous: str,
    sign: str,
    subtotals: Iterable[int] = (),
) -> Working:
    """`operand`, `previous` and `sign` are the slots for a wrong term, running total and sign.

    `subtotals` are sums that a response may use without working them out.
    """
    by_sign = sum(t for t in terms if t > 0), sum(t for t in terms if t < 0)
    parts = _as_added(case, terms)
    ledger = _Ledger(case, parts, {*subtotals, *by_sign}, operand, previous, sign)
    for equation in case.arithmetic.equations:
        ledger.enter(equation)
    working = Working([*ledger.claims, *wrong_digits(case, terms, operand), *wrong_carries(case)])
    working.excused = [] if ledger.unused else ledger.sound
    right = case.answer == case.target
    by_columns = spell_answer(case)
    if not (by_columns and right):
        working.claims += [c for c, on_route in ledger.faults.items() if on_route or not right]
    if not right and all(claim.holds for claim in working.claims):
        working.claims += carried_slip(case, parts)
    reached = case.answer in set(map(written, ledger.results))
    listed = len(ledger.stated) == len(terms) > 2
    working.leads = by_columns or (listed and right) or (reached and (right or not ledger.unused))
    if ledger.totals[-1] not in ledger.results:
        working.answer_slot = LESS_HOPS if reached and ledger.unused else None
    # A number near a later total may only carry a slip that wasn't found.
    due = [
        *ledger.totals[1 : max(len(ledger.stated), ledger.taken) + 2],
        ledger.totals[-1],
        *by_sign,
    ]
    check_loose_numbers(case, working, [*terms, *ledger.valid, *ledger.totals], due)
    if len(parts) > len(terms):
        working.claims = [claim._replace(hop=None) for claim in working.claims]
    return working


def _as_added(case: Case, terms: Sequence[int]) -> list[int]:
    """The terms, with 589 as 500 and 89, or 600 and -11, where the response adds it that way."""
    steps = [e for e in case.arithmetic.equations if len(e.left.terms) == 2 and e.right.is_number]
    given, splits = {abs(term) for term in terms}, dict[int, list[int]]()
    for at, step in enumerate(steps):
        total = step.left.terms[0].value
        parts: list[int] = []
        for left, right, *_ in steps[at : at + _MOST_PARTS]:
            if left.terms[0].value != total or abs(left.terms[1].value) in given:
                break
            total, parts = right.value, [*parts, left.terms[1].value]
            if parts[0] % 10 == 0:
                splits.setdefault(sum(parts), parts)
    return [terms[0], *(part for term in terms[1:] for part in splits.pop(term, [term]))]


class _Ledger:
    """Knows which values are sums of the question's terms, as the response has worked them out."""

    def __init__(self, case: Case, terms: Sequence[int], subtotals: set[int], *slots: str) -> None:
        self.terms, self.totals = list(terms), list(accumulate(terms))
        self.operand_slot, self.previous_slot, self.sign_slot = slots
        self.hop_of = {total: hop for hop, total in enumerate(self.totals, 1)}
        numbers = {number.value for number in case.numbers}
        self.stated = list(takewhile(numbers.__contains__, self.totals))
        self.valid: set[Value] = {0, *terms, *self.stated, *(subtotals & {-n for n in numbers})}
        self.valid |= subtotals & numbers
        used = Counter(abs(n.value) for e in case.arithmetic.equations for n in e.left.numbers)
        given = Counter(abs(term) for term in terms if term)
        self.unused, self.overused = given - used, used - given
        self.has_digits = max(map(abs, terms)) >= DIGIT_LIMIT
        self.places = {place for term in terms for place in places(term)}
        self.subtotals = subtotals
        # In the question's own order: the running total, and how many terms are in it.
        self.running: Value = terms[0]
        self.taken = 1
        self.latest: Value = terms[0]
        self.results: set[Value] = set()
        self.claims: list[Claim] = []
        self.sound: list[Span] = []  # left sides that are true, and made of the right terms
        self.faults: dict[Claim, bool] = {}  # whether each is on the question's order
        self.tainted: dict[Value, list[Claim]] = {}

    def enter(self, equation: Equation) -> None:
        if equation.left.is_number and equation.right.is_number:  # as in "Add 48: 65"
            is_due = [equation.left.value] == self.terms[self.taken : self.taken + 1]
            implied = Term(self.running if is_due else self.latest, (), equation.left.span)
            left = Expression.of([implied, *equation.left.terms])
            equation = Equation(left, equation.right, Trust.SOME if is_due else Trust.NONE)
        if (claim := check(equation)) is None:
            return
        left, right = equation.left, equation.right
        values = [term.value for term in left.terms]
        taken = self._taken_after(values)
        is_negated = not self._are_valid(left.terms, 1) and self._are_valid(left.terms, -1)
        fault = None if taken or is_negated else self._fault(left, right, claim.holds)
        is_hop = taken and len(values) == 2 and right.is_number
        self.claims.append(claim._replace(hop=taken if is_hop else None))
        of_places = all(abs(value) in self.places or value in self.valid for value in values)
        sound = taken or is_negated or of_places or self._are_valid(left.terms, 1)
        if claim.holds and sound and not fault:
            self.sound.append(left.span)
        self.latest = right.value
        self._pass_on(fault, values, right.value)
        if sound or fault:
            turn = -1 if is_negated else 1
            self.valid |= {turn * right.value, *(turn * term.value for term in right.terms)}
            self.results |= {right.value, turn * right.value} if right.is_number else set()
        if right.is_number and (taken or self.hop_of.get(right.value, 0) > self.taken):
            self.running, self.taken = right.value, taken or self.hop_of[right.value]

    def _taken_after(self, values: list[Value]) -> int:
        """How many terms are added up, if these are the next in the question's order; else 0."""
        starts = [(self.running, self.taken), (self.terms[0], 1), (0, 0)]
        starts += [(values[0], self.hop_of[values[0]])] if values[0] in self.hop_of else []
        for total, taken in starts:
            wanted = [total, *self.terms[taken : taken + len(values) - 1]]
            if len(values) > 1 and total in self.valid and wanted in (values, values[::-1]):
                return taken + len(values) - 1
        return 0

    def _are_valid(self, terms: Iterable[Term], turn: int) -> bool:
        return all(
            turn * term.value in self.valid or any(f.value in self.valid for f in term.factors)
            for term in terms
        )

    def _fault(self, left: Expression, right: Expression, holds: bool) -> Claim | None:
        """The operand that is wrong in an equation that leaves the question's order."""
        values = [term.value for term in left.terms]
        due = self.terms[self.taken] if self.taken < len(self.terms) else 0
        strange = [term for term in left.terms if not self._are_valid([term], 1)]
        # If a false equation ends on a right total, it is an operand that is wrong.
        is_pair = len(values) == 2 and due and not (holds and right.value in self.hop_of)
        fault = None
        if is_pair and values[0] == self.running:
            term = left.terms[1]
            is_repeat = term.value == self.terms[self.taken - 1] and self.overused[abs(term.value)]
            if term.value == -due:
                fault = Claim(term.span, f"{due:+}", False, self.sign_slot)
            elif strange or self.unused[abs(due)] or is_repeat:
                fault = Claim(term.span, str(abs(due)), False, self.operand_slot)
        elif is_pair and values[1] == due and strange:
            fault = claim_of(left.terms[0], self.running, self.previous_slot)
        is_part = self.has_digits and all(abs(v) < DIGIT_LIMIT or v % 10 == 0 for v in values)
        if fault:
            fault = fault._replace(hop=self.taken + 1, sure=False)
            self.faults[fault] = not is_part
        elif strange and not is_part and not left.is_number and right.value not in self.valid:
            fault = self._miscopy(strange[0])
            self.faults[fault] = False
        return fault

    def _miscopy(self, term: Term) -> Claim:
        if -term.value in self.valid:
            return Claim(term.span, f"{-int(term.value):+}", False, self.sign_slot, sure=False)
        slots = dict.fromkeys(self.subtotals) | dict.fromkeys(self.terms, self.operand_slot)
        meant = min([*slots, self.running], key=lambda value: abs(value - term.value))
        slot = slots.get(meant, self.previous_slot)
        return claim_of(term, meant, slot, sure=False)

    def _pass_on(self, fault: Claim | None, operands: list[Value], result: Value) -> None:
        """Odd operands that add up to a right total were parts of a term, as 40 and 8 are of 48."""
        causes = [cause for value in operands for cause in self.tainted.pop(value, [])]
        if causes and result in self.hop_of:
            for cause in (*causes, fault):
                if cause and cause.slot != self.previous_slot:
                    self.faults.pop(cause, None)
        elif (causes or fault) and result not in self.hop_of:
            self.tainted[result] = [*causes[:8], *([fault] if fault else [])]
