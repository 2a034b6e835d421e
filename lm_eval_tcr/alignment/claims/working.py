"""What a family's checks are given, and what they give back."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lm_eval_tcr.alignment.claims.equations import Arithmetic, read_arithmetic
from lm_eval_tcr.alignment.claims.expressions import Term, numbers_in
from lm_eval_tcr.alignment.claims.text import Span, Text


@dataclass(frozen=True)
class Case:
    """A response to check. `facts` is empty if the question is in words that the family lacks."""

    question: str
    facts: dict[str, Any]
    target: str
    answer: str | None  # what the response gives
    text: Text

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return read_arithmetic(self.text)

    @cached_property
    def numbers(self) -> list[Term]:
        return numbers_in(self.text)


class Claim(NamedTuple):
    """A value that the response states, at a span of the response."""

    span: Span
    expected: str
    holds: bool
    # Gives its error type: `slot` or `macro.slot`. None is the slot of the family's calculations.
    slot: str | None = None
    hop: int | None = None
    # A claim that may have been misread is an error only in a chain that is known to have one.
    sure: bool = True


@dataclass
class Working:
    claims: list[Claim] = field(default_factory=list)
    leads: bool = False  # The claims, true or not, lead from the whole question to the answer.
    unread: bool = False  # It states a value that could not be checked.
    stops: bool = False  # It is followed up to the end of the text, and isn't finished.
    answer_slot: str | None = "answer"  # for a wrong answer after claims that all hold
    # What is right on this route, though the template or the general checks would blame it.
    excused: list[Span] = field(default_factory=list)
