"""Sums and products, apart from the order of their terms."""

import re
from typing import NamedTuple

from lm_eval_tcr.alignment import lexicon

_NUMBER = rf"(?=\d)(?:{lexicon.GROUPED_NUMBER.pattern}|{lexicon.PLAIN_NUMBER.pattern})"
_OPERATOR = r"[ )]{0,3}(?:[-+*x]|\n\+|\\times|\\cdot)[ (]{0,3}-?"
_SUM = re.compile(rf"-?{_NUMBER}(?:{_OPERATOR}{_NUMBER}){{0,200}}")
_OPERAND = re.compile(rf"(\D*)({_NUMBER})")
_MAY_GO_ON = re.compile(rf"(?:{_OPERATOR}| *)\Z")


class Sum(NamedTuple):
    terms: list[list[str]]  # each as its signed factors; both are sorted
    end: int
    cut: bool  # the text ends where a further term may come


def sum_around(text: str, at: int, start: int, end: int) -> Sum | None:
    """The sum that holds the span from `start` to `end`, read from `at`. A number is one too."""
    found = next((s for s in _SUM.finditer(text, at) if s.end() > start), None)
    if found is None or found.start() > start or found.end() < end:
        return None
    terms: list[list[str]] = []
    for operator, number in _OPERAND.findall(found[0]):
        if not re.search(r"[*x\\]", operator):
            terms.append([])
        terms[-1].append("-" * (operator.count("-") % 2) + lexicon.number_of(number))
    cut = _MAY_GO_ON.match(text, found.end()) is not None
    return Sum(sorted(map(sorted, terms)), found.end(), cut)


def is_rearranged(written: Sum, meant: Sum) -> bool:
    """Whether the two differ only in their order, and in zeros that are added."""
    first, second = ([term for term in s.terms if term != ["0"]] for s in (written, meant))
    has_operator = any(sum(map(len, s.terms)) > 1 for s in (written, meant))
    return has_operator and first == second and not written.cut
