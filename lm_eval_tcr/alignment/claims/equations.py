"""Finds the equations in a text, and how far each can be taken at its word."""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from lm_eval_tcr.alignment.claims.expressions import (
    NUMBER,
    TAKEN_FROM,
    Expression,
    Term,
    parse,
    value_of,
)
from lm_eval_tcr.alignment.claims.notation import REMARK, YIELDS, with_links, with_operators
from lm_eval_tcr.alignment.claims.text import Span, Text


class Trust(IntEnum):
    """What it means if the two sides differ."""

    NONE = 0  # nothing: it is part of something larger, or was never asserted
    SOME = 1  # an error, if the chain is known to have one
    FULL = 2


class Equation(NamedTuple):
    """One equals sign, with the expressions beside it."""

    left: Expression
    right: Expression
    trust: Trust
    goes_on: bool = False  # Another equals sign follows.
    stacked: bool = False  # It is written as a column.


class Arithmetic(NamedTuple):
    equations: list[Equation]
    expressions: list[Expression]  # those that are given no value


_RUN = re.compile(rf"(?:(?:{NUMBER}|[-+*/^()={YIELDS}{REMARK}{TAKEN_FROM}]) ?){{1,20000}}")
_SIDE = re.compile(rf"[^={YIELDS}]+")
_GLOSS = re.compile(
    rf"(?<![\d,.])(-?{NUMBER}) \(=? ?(-?\d[\d, ]{{0,60}}[-+*][-+*\d, ]{{1,200}})\)(?! ?[-+*/=] ?\d)"
)
_ROW = re.compile(rf"([-+*\u2022=](?= )|[+*=]|) ?(-?{NUMBER})(?: \+| ?[(\u2190<].*)?")
_ENDS_LINE = re.compile(rf"(?:= |\n)(-?{NUMBER})\n\+\Z")
_RULE = re.compile(r"\+? ?[-=_\u2014\u2500]{3,}")

_IS_PART = re.compile(
    r"(?:[\w\]%^_!]|\d[.,:]|[ (]\.|\d ?[<>] ?|\\[a-z]+ ?|\u2260 +|\b[b-z] "
    r"|(?:\d|%|\b(?:half|third|quarter|twice|percent|digits?|average|mean|root|square|value))"
    r" (?:(?:of|in|to|from|by|than) )?|\b(?:times|by|between|minus) )\Z",
    re.I,
)
_RUNS_ON = re.compile(
    r"[a-zA-Z%!\u2026\u00b2\u00b3\\]|[:,]\d|\.\.| ?\?| \d|,? \(?(?:r|rem\w*|with (?:a )?rem\w+|%"
    r"|more|less|fewer|short|digits?|tens|hundreds?|thousands?|[mb]illion|dozen|percent|[ap]\.?m"
    r"|is (?:wrong|incorrect|false|not)|was (?:wrong|incorrect|a)|times|plus|minus|and \d+/"
    r"|below|under|negative|in (?:size|magnitude|absolute))\b"
)
_NOT_ASSERTED = re.compile(
    r"\b(?:if(?! (?:we|you|I)\b)|whether|suppose|said|wrote|thought|earlier|instead of|not$"
    r"|(?:mistake|error|wrong|tempting) (?:is |would be )?to"
    r"|estimat\w+|approx\w*|roughly|round\w*)\b",
    re.I,
)
_OTHER_SYSTEM = re.compile(
    r"mod(?:ulo)?\b|\b(?:base|binary|nines|digital root|digit sum|o'clock)\b", re.I
)
_BY_DIGITS = re.compile(
    r"\b(?:carr|borrow|column|place|digit|ones|units|tens|hundreds|thousands)", re.I
)
_IN_HUNDREDTHS = re.compile(r"%|cent|penn|dime|nickel|quarter|dollar", re.I)


def read_arithmetic(text: Text) -> Arithmetic:
    text = with_operators(text)
    found = Arithmetic([], [])
    _read_columns(text, found)
    glosses = list(_GLOSS.finditer(text.plain))
    for gloss in glosses:  # as in "6616 (1654 * 4)"
        result, working = parse(text, *gloss.span(1)), parse(text, *gloss.span(2))
        if result and working:
            trust = Trust.SOME if text.before(gloss.start()).strip("-+\u2022 ") else Trust.FULL
            found.equations.append(Equation(working, result, trust))
    text = with_links(text.replace(((gloss.end(1), gloss.end()) for gloss in glosses), ""))
    for run in _RUN.finditer(text.plain):
        _read_run(text, *run.span(), found)
    found.equations.sort(key=lambda equation: equation.right.span)
    return found


def _trimmed(plain: str, start: int, end: int) -> Span:
    """Without the spaces, and the brackets of the prose, at its ends."""
    unclosed = plain.count("(", start, end) - plain.count(")", start, end)
    opening = plain.rfind(" (", start, end)
    if unclosed > 0 and opening > start and not re.search("[)=]", plain[opening:end]):
        end, unclosed = opening, unclosed - plain.count("(", opening, end)  # "2 (7 is carried)"
    while start < end and (plain[end - 1] in " (" or (plain[end - 1] == ")" and unclosed < 0)):
        end -= 1
        unclosed += {"(": -1, ")": 1, " ": 0}[plain[end]]
    while start < end and (plain[start] == " " or (plain[start] == "(" and unclosed > 0)):
        unclosed -= plain[start] == "("
        start += 1
    return start, end


def _read_run(text: Text, start: int, end: int, found: Arithmetic) -> None:
    plain = text.plain
    start, end = _trimmed(plain, start, end)
    if plain.startswith("- ", start) and plain[start - 1 : start] in ("", "\n"):
        start += 2  # a bullet
    spans = [_trimmed(plain, *side.span()) for side in _SIDE.finditer(plain, start, end)]
    sides = [_side(text, *span) for span in spans]
    if len(sides) == 1 and sides[0] and not sides[0].is_number:
        found.expressions.append(sides[0])
    for index, (left, right) in enumerate(pairwise(sides)):
        (first, middle), (_, last) = spans[index], spans[index + 1]
        # "+ 48 = 65" goes on from a running total, and "Day 2 = 65" is no equation.
        if not (left and right) or (
            left.is_number and right.is_number and plain[first] not in "+-"
        ):
            continue
        trust = min(_trust_of_place(text, first, last), _trust_of_form(plain[first:last], left))
        if YIELDS in plain[middle:last]:
            trust = min(trust, Trust.SOME if right.is_number else Trust.NONE)
        above = _ENDS_LINE.search(plain, max(first - 200, 0), first + 1)
        if left.is_number and above:  # The running total is the number that ends the line above.
            total = Term(value_of(above[1]), (), text.span(*above.span(1)))
            left, trust = (
                Expression([total, *left.terms], total.value + left.value, left.span),
                Trust.SOME,
            )
        equation = Equation(left, right, trust, goes_on=index + 2 < len(sides))
        if trust and left.value != right.value:
            trust = min(trust, _trust_of_shorthand(equation, text.before(first), text.after(last)))
        found.equations.append(equation._replace(trust=trust))


def _side(text: Text, start: int, end: int) -> Expression | None:
    stretch = Text(text.plain[start:end].replace(REMARK, " "), text.origins[start:end])
    return parse(stretch, 0, end - start)


def _trust_of_place(text: Text, start: int, end: int) -> Trust:
    before, after = text.before(start), text.after(end)
    is_cut = _IS_PART.search(before[-24:]) or _RUNS_ON.match(after)
    if is_cut or _NOT_ASSERTED.search(before.rstrip()) or _OTHER_SYSTEM.search(before + after):
        return Trust.NONE
    return Trust.FULL


def _trust_of_form(equation: str, left: Expression) -> Trust:
    # A leading operator has an operand that isn't read, and "1.234" may be over a thousand.
    is_unbalanced = equation.partition("=")[0].count(")") > equation.count("(")
    if (
        left.is_number
        or is_unbalanced
        or re.search(rf"\A(?:\+|- )|{REMARK}|/[\d ]+/|\d \(|\d\.\d{{3}}\b", equation)
    ):
        return Trust.NONE
    return Trust.FULL


def _trust_of_shorthand(equation: Equation, before: str, after: str) -> Trust:
    """Lower where the sides differ in a way that a reader would forgive."""
    left, right = equation.left, equation.right
    first = left.terms[0].value
    is_minus = before == "- " and left.value - 2 * first == right.value
    # As in "Day 1 - 5 + 3 = 8".
    is_label = re.search(r"\b[A-Z][a-z]+ \Z", before) and 0 < first < 32 and len(left.terms) > 2
    is_dash = is_label and left.value - first - right.value in (0, 2 * left.terms[1].value)
    if is_minus or is_dash:
        return Trust.NONE
    in_hundredths = 100 * left.value == right.value or left.value == 100 * right.value
    if in_hundredths and _IN_HUNDREDTHS.search(before + after):
        return Trust.NONE
    if all(abs(n.value) < 20 for n in left.numbers) and _BY_DIGITS.search(before + after):
        return Trust.NONE if (left.value - right.value) % 10 == 0 else Trust.SOME
    return Trust.FULL


def _blocks(text: Text) -> Iterator[tuple[list[tuple[str, Term]], bool]]:
    """Each run of lines that hold a number each, and whether a rule joins it to the last run."""
    rows: list[tuple[str, Term]] = []
    joined = False
    for line in text.find(r"^.*$"):
        row = _ROW.fullmatch(text.plain, *line.span())
        if not row or row[1] == "=":
            is_rule = bool(row or _RULE.fullmatch(line[0]))
            if rows:
                yield rows, joined
                rows, joined = [], is_rule
            elif line[0]:
                joined = joined and is_rule
        if row:
            rows.append((row[1], Term(value_of(row[2]), (), text.span(*row.span(2)))))
    if rows:
        yield rows, joined


def _read_columns(text: Text, found: Arithmetic) -> None:
    blocks = [*_blocks(text), ([], False)]
    for (rows, _), (below, joined) in pairwise(blocks):
        if len(rows) < 2:
            continue
        signs, terms = [sign for sign, _ in rows], [term for _, term in rows]
        if len(rows) == 2 and signs[0] == "" and signs[1] in ("*", "\u2022"):
            span = terms[0].span[0], terms[1].span[1]
            terms = [Term(terms[0].value * terms[1].value, tuple(terms), span)]
            # What follows may be its partial products.
            joined = joined and len(below) == 1 and 2 * below[0][1].value > terms[0].value
        elif set(signs) != {"-"}:  # Those would be bullets.
            terms = [term.negated() if sign == "-" else term for sign, term in rows]
        column = Expression.of(terms)
        if joined and len(terms) > 2 and column.value - terms[0].value == below[0][1].value:
            column = Expression.of(terms[1:])  # The first row holds the carries.
        if joined:
            total = Expression.of([below[0][1]])
            found.equations.append(Equation(column, total, Trust.SOME, stacked=True))
        else:
            found.expressions.append(column)
