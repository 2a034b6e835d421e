"""MDM in any wording: partial products of either factor, the distributive law, or a shortcut."""

import re
from itertools import accumulate
from operator import mul

from lm_eval_tcr.alignment.claims import (
    Claim,
    Working,
    asked_expression,
    check,
    check_loose_numbers,
    claim_of,
    places,
    wrong_carries,
    wrong_digits,
)


def follow(case):
    if case.facts:
        factors = [case.facts["left"], case.facts["right"]]
    elif (asked := asked_expression(case)) and len(asked.terms) == 1:  # It may have many factors.
        factors = [number.value for number in asked.numbers]
    else:
        return Working(unread=True)
    # One factor is kept whole, and the other is split into its places.
    orders = [factors, factors[::-1]] if len(factors) == 2 else []
    partials = {whole * place for whole, split in orders for place in places(split)}
    cells = {core(a * b) for a in places(factors[0]) for b in places(factors[-1])}
    working = Working()
    known = check_equations(case, working, factors, partials, cells)
    is_suspect = case.answer != case.target or not all(claim.holds for claim in working.claims)
    working.claims += [claim for claim in wrong_parts(case, orders) if claim.sure or is_suspect]
    working.claims += [*wrong_carries(case, "product"), *wrong_cells(case, factors)]
    if has_all_parts(case, orders):
        working.leads = True
        working.excused += right_headings(case, orders)
    products = list(accumulate(factors, mul))
    is_listed = len(factors) > 2 and {n.value for n in case.numbers}.issuperset(products[1:])
    working.leads = working.leads or is_listed or is_set_out(case, orders)
    working.answer_slot = "answer" if case.target in map(str, known) else "total"
    # Just to name the parts, as in "223 by 900, then by 10", is some working.
    parts = {place for _, split in orders for place in places(split) if place > 9} - set(factors)
    working.claims += [claim_of(n, n.value) for n in case.numbers if n.value in parts][:1]
    shifted = [core(value) * 10**shift for value in (*known, *partials) for shift in range(9)]
    check_loose_numbers(case, working, [*shifted, *cells], [*partials, *products])
    return working


def core(number):
    """Without its sign and its last zeros, which a shift changes."""
    number = abs(number)
    while number and number % 10 == 0:
        number //= 10
    return number


def check_equations(case, working, factors, partials, cells):
    """Returns the values that are given, or have been worked out from those."""
    known, latest = set(factors), []
    cores = {0, *map(core, (*factors, *partials)), *cells}

    def is_known(number):
        value = core(number.value)
        return value in cores or (value < 10**20 and any(str(value) in str(f) for f in factors))

    for equation in case.arithmetic.equations:
        left, right = equation.left, equation.right
        if (claim := checked(case, equation, partials, known)) is None:
            continue
        working.claims.append(claim)
        working.excused += [claim.span] if claim.holds and left.value != right.value else []
        subtotals = list(accumulate(latest[::-1]))
        cores |= set(map(core, subtotals))
        known |= set(subtotals[1:4]) - {int(case.target)}
        is_due = right.value in partials or str(right.value) == case.target
        if case.answer != case.target or (is_due and not claim.holds):
            strange = [number for number in left.numbers if not is_known(number)]
            working.claims += miscopies(strange[:1], factors, [*factors, *subtotals, *latest])
        if left.is_number or all(any(map(is_known, t.factors or [t])) for t in left.terms):
            cores |= {core(part.value) for part in (right, *right.terms, *right.numbers)}
            known |= {part.value for part in (right, *right.terms)}
            working.leads |= right.is_number and str(right.value) == case.answer
        if claim.holds and len(left.terms) == 1 and right.value in partials:
            working.excused += [claim.span, *(n.span for n in left.numbers[1:] if n.value > 9)]
        latest = [*latest[-20:], right.value] if right.is_number else latest
    return known


def checked(case, equation, partials, known):
    left, right = equation.left, equation.right
    if (claim := check(equation)) is None:
        return None
    rows = [term.value for term in left.terms]
    by_digit = len(left.terms) == 1 and any(number.value < 10 for number in left.numbers)
    # "326 * 5 = 16300" shifts in passing, and a column may shift its rows by indenting them.
    is_shifted = by_digit and right.value in partials and core(right.value) == core(left.value)
    indented = sum(row * 10**shift for shift, row in enumerate(rows[:60]))
    is_row = right.span < left.span and core(right.value) == core(left.value)  # "1630 (326 * 50)"
    is_indented = (equation.stacked and right.value == indented) or (
        is_row and case.answer == case.target
    )
    if (is_shifted and right.value > left.value > 0) or is_indented:
        claim = Claim(right.span, claim.expected, True)
    elif equation.stacked and known.issuperset(rows):
        claim = claim._replace(sure=any(row % 100 == 0 < row for row in rows[2:]))
    return claim._replace(slot="product" if all(t.factors for t in left.terms) else "total")


def miscopies(numbers, factors, results):
    """A number that is nearly a factor or a result, or has the digits of one in another order."""
    for number in numbers:
        size = abs(number.value)
        jumbled = [f for f in factors if size < 10**60 and sorted(str(f)) == sorted(str(size))]
        meant = min(jumbled or results, key=lambda value: abs(value - size))
        if core(size) > 99 and (jumbled or abs(meant - size) * 10 < meant):
            slot = "left" if meant in factors else "part"
            yield claim_of(number, meant * number.sign, slot, sure=False)


def multipliers(case, whole):
    """What the factor `whole` is multiplied by, in turn."""
    equations = case.arithmetic.equations
    restated = {equation.right.span for equation in equations}
    for left in (equation.left for equation in equations if equation.left.span not in restated):
        numbers = left.numbers
        if len(left.terms) == 1 < len(numbers) and whole in (n.value for n in numbers) and whole:
            other = numbers[1] if numbers[0].value == whole else numbers[0]
            yield other._replace(value=left.value // whole)


def wrong_parts(case, orders):
    """A multiplier or an addend that spoils what is otherwise a list of the partial products."""
    sums = [*case.arithmetic.expressions, *(e.left for e in case.arithmetic.equations)]
    subtotals = {
        e.left.span for e in case.arithmetic.equations if str(e.right.value) != case.target
    }
    for added in [s for s in sums if str(s.value) == case.target and len(s.terms) > 2][:1]:
        yield from wrong_digits(case, [int(term.value) for term in added.terms], "part")
    for whole, split in orders:
        written = [number for number in multipliers(case, whole) if number.value != split]
        values = [number.value for number in written]
        digits = [] if is_split(split, values) else odd_one_out(written, places(split), 1, "digit")
        yield from digits
        for added in [] if digits else sums:
            if added.value != whole * split and added.terms == added.numbers:
                for claim in odd_one_out(added.terms, places(split), whole, "part"):
                    yield claim._replace(sure=claim.sure and added.span not in subtotals)


def is_split(number, parts):
    """Whether the first few add up to it, or the first less the second."""
    return number in accumulate(parts) or parts[:1] == [number + sum(parts[1:2])]


def odd_one_out(numbers, parts, scale, slot):
    """The first number that isn't its part times `scale`, in the order that fits them best."""

    def misfits(order):
        pairs = list(zip(numbers, order, strict=False))
        # The shifts may be left for later, but a list of addends has them all or none.
        is_shifted = any(number.value == scale * part > scale * 9 for number, part in pairs)
        for number, part in pairs:
            right = scale * (part if is_shifted else core(part))
            if number.value not in (right, core(part) if scale == 1 else right):
                kind = "shifted" if core(number.value) == core(right) else slot
                # Among three or more partial products, each is a multiple of the whole factor.
                sure = len(numbers) == len(order) > 2 and number.value % (scale or 1) != 0
                yield claim_of(number, right, kind, sure=sure)

    nonzero = [part for part in parts if part]
    orders = [o for o in (parts, nonzero, parts[::-1], nonzero[::-1]) if 1 < len(o) <= len(numbers)]
    if not orders:
        return []
    order = min(orders, key=lambda order: (len(order) != len(numbers), len([*misfits(order)])))
    wrong = list(misfits(order))
    fitting = len(nonzero) - sum(claim.slot == slot for claim in wrong)
    wrong = [claim._replace(sure=claim.sure and fitting > 1 == len(wrong)) for claim in wrong]
    return wrong[:1] if fitting > (0 if len(order) == len(numbers) else len(nonzero) / 2) else []


def wrong_cells(case, factors):
    """The box method: a table with the places of one factor above it, and the other's beside it."""
    parts, heads = {place for factor in factors for place in places(factor)}, []
    for row in case.text.find(r"^\|.*\|$"):
        cells = list(re.compile(r"\| ?(\d[\d,]{0,120}) ?(?=\|)").finditer(row.string, *row.span()))
        values = [int(cell[1].replace(",", "")) for cell in cells]
        if re.match(r"\| ?[*x]? ?\| ?\d", row[0]):
            heads = values if parts.issuperset(values) else []
        elif len(values) > len(heads) > 0 and values[0] in parts:
            for cell, value, head in zip(cells[1:], values[1:], heads, strict=False):
                if value != values[0] * head:
                    span = case.text.span(*cell.span(1))
                    yield Claim(span, str(values[0] * head), False, "product")


def right_headings(case, orders):
    """In "Multiply 326 by 50", the 50 is right if it is a part of 58 that is then multiplied."""
    for heading in case.text.find(r"\bmultiply (\d{1,60}) by (\d{1,60})(?=.{0,60}\n\1 \* \2 =)"):
        whole, part = int(heading[1]), int(heading[2])
        if any(whole == kept and str(core(part)) in str(split) for kept, split in orders):
            yield case.text.span(*heading.span())


def has_all_parts(case, orders):
    """Whether each part is multiplied, though their sum may be left to the answer."""
    for whole, split in orders:
        values = [number.value for number in multipliers(case, whole) if number.value]
        digits = [core(place) for place in places(split) if place]
        if is_split(split, values) or digits in (values, values[::-1]):
            return True
    return False


def is_set_out(case, orders):
    """Whether the partial products are all written, or some sum of multiples of one factor."""
    written = {0, *(number.value for number in case.numbers)}
    rows = [{whole * place for place in places(split)} for whole, split in orders]
    return any(len(row - {0}) > 1 and row <= written for row in rows) or any(
        len(added.terms) > 1 and added.value == whole * split and added.terms[0].value % whole == 0
        for whole, split in orders
        for added in case.arithmetic.expressions
        if whole
    )
