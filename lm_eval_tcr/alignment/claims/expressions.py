"""Parses arithmetic exactly. Nothing that a model wrote is ever run as code."""

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

from lm_eval_tcr.alignment.claims.text import Span, Text

Value = Any  # an int or a Fraction; type checkers lose that union at each abs()

NUMBER = (
    r"(?:\d{1,6}(?:,\d\d){0,9}(?:,\d{3}){1,40}(?:,\d{4})?(?!\d)"  # Some models group carelessly.
    r"|\d{1,3}(?: \d{3}){1,40}(?![\d,])|\d{1,120})(?:\.\d{1,40})?"
)
TAKEN_FROM = "\u2296"  # stands for the "from" of "subtract 5 from 9"
_TOKEN = re.compile(rf"{NUMBER}|\S")
_DEEPEST, _MOST_FACTORS, _HIGHEST_POWER, _LARGEST = 20, 20, 40, 10**300


class Term(NamedTuple):
    """One addend. Its span leaves out the operator before it, whose `sign` is part of `value`."""

    value: Value
    factors: tuple["Term", ...]  # none for a plain number
    span: Span
    sign: int = 1
    addends: tuple["Term", ...] = ()  # of a factor that is a sum in brackets

    def negated(self) -> "Term":
        return self._replace(value=-self.value, sign=-self.sign)


class Expression(NamedTuple):
    terms: list[Term]
    value: Value
    span: Span

    @classmethod
    def of(cls, terms: list[Term]) -> "Expression":
        span = min(term.span[0] for term in terms), max(term.span[1] for term in terms)
        return cls(terms, sum(term.value for term in terms), span)

    @property
    def is_number(self) -> bool:
        return len(self.terms) == 1 and not self.terms[0].factors

    @property
    def numbers(self) -> list[Term]:
        """Its plain addends, and the factors of the others."""
        return [number for term in self.terms for number in term.factors or [term]]


def value_of(number: str) -> Value:
    digits = number.replace(",", "").replace(" ", "")
    return Fraction(digits) if "." in digits else int(digits)


def written(value: Value) -> str:
    if abs(value) > _LARGEST:
        return "a number of over 300 digits"
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.10g}"


def numbers_in(text: Text) -> list[Term]:
    return [
        Term(value_of(found[0]), (), text.span(*found.span()))
        for found in text.find(rf"(?:(?<![\w)])-)?(?<![\w.]){NUMBER}")
    ]


def parse(text: Text, start: int, end: int) -> Expression | None:
    """None unless the whole stretch is one expression."""
    parser = _Parser(text, start, end)
    try:
        terms = parser.sum(0)
    except (ValueError, ZeroDivisionError):
        return None
    return None if parser.ahead else Expression.of(terms)


class _Parser:
    def __init__(self, text: Text, start: int, end: int) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text.plain, start, end))[::-1]

    @property
    def ahead(self) -> str:
        return self._tokens[-1][0] if self._tokens else ""

    def _take(self) -> re.Match[str]:
        if not self._tokens:
            raise ValueError("an operand is missing")
        return self._tokens.pop()

    def sum(self, depth: int) -> list[Term]:
        terms = self._product(depth)
        while self.ahead in ("+", "-", TAKEN_FROM):
            operator, more = self._take()[0], self._product(depth)
            if operator == TAKEN_FROM:
                terms = more + [term.negated() for term in terms]
            else:
                terms += more if operator == "+" else [term.negated() for term in more]
        return terms

    def _product(self, depth: int) -> list[Term]:
        """One term; or several, if it is just a sum in brackets."""
        terms = self._operand(depth)
        if self.ahead not in ("*", "/", "("):
            return terms
        factors = _as_factors(terms)
        while self.ahead in ("*", "/", "("):
            operator = "*" if self.ahead == "(" else self._take()[0]
            more = _as_factors(self._operand(depth))
            if operator == "/":
                more = [factor._replace(value=1 / Fraction(factor.value)) for factor in more]
            factors += more
            if len(factors) > _MOST_FACTORS:
                raise ValueError("too many factors")
        span = factors[0].span[0], factors[-1].span[1]
        value = math.prod(factor.value for factor in factors)
        if max(abs(value.numerator), value.denominator) > _LARGEST:
            raise ValueError("too large")
        return [Term(value, tuple(factors), span)]

    def _operand(self, depth: int) -> list[Term]:
        if depth > _DEEPEST:
            raise ValueError("too deep")
        token = self._take()
        span = self._text.span(*token.span())
        if token[0] == "(":
            terms = self.sum(depth + 1)
            if self._take()[0] != ")":
                raise ValueError("a bracket is open")
            return terms
        if token[0] in "+-":
            terms = self._operand(depth + 1)
            if len(terms) > 1 or terms[0].factors:
                return terms if token[0] == "+" else [term.negated() for term in terms]
            value = terms[0].value if token[0] == "+" else -terms[0].value
            return [Term(value, (), (span[0], terms[0].span[1]))]
        number = Term(value_of(token[0]), (), span)
        if self.ahead != "^":
            return [number]
        self._take()
        power = self._take()
        if int(power[0]) > _HIGHEST_POWER or number.value > 10**6:
            raise ValueError("too high a power")
        span = self._text.span(token.start(), power.end())
        raised = Term(number.value ** int(power[0]), (), span)
        return [raised._replace(factors=(raised,))]


def _as_factors(terms: list[Term]) -> list[Term]:
    if len(terms) == 1 and terms[0].factors and terms[0].sign > 0:
        return list(terms[0].factors)
    whole = Expression.of(terms)
    return [Term(whole.value, (), whole.span, addends=tuple(terms))]
