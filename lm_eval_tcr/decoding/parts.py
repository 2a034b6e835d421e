"""The built-in detectors and correctors."""

import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.decoding import token_ends
from lm_eval_tcr.decoding.records import Request
from lm_eval_tcr.decoding.steps import DecodingStep, Vote
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Problem, parse_task
from lm_eval_tcr.runtime.gates import Gate, Head

_LONGEST_NUMBER = 64


@dataclass(frozen=True)
class EntropyDetector:
    tau: float
    stateless = True

    def fires(self, step: DecodingStep) -> bool:
        return step.entropy > self.tau


class GoldDetector:
    """Fires when the proposed token would make the first error.

    This is the only part of decoding that runs a solver, and all it passes on is one bit.
    """

    stateless = True

    def fires(self, step: DecodingStep) -> bool:
        row = step._row
        before = row.reading(step.position, Reader, lambda: self.reader(row.request))
        if before.doomed:
            return False
        # Guided text never triggers, so a choice answers for the text that it forces. The end
        # of the response closes an open value, as a line break does.
        if step.proposed in row.eos_token_ids:
            return before.feed("\n").doomed
        text = row.text_if_pushed(step.position, step.proposed)
        after = before.feed(text)
        if after.doomed or text != row.vocabulary.text(step.proposed):
            return after.doomed
        return _ends_number_early(step, text, after) or _ends_line_wrongly(step, text, after)

    @staticmethod
    def reader(request: Request) -> Reader:
        return Reader(_problem_of(request))


def _problem_of(request: Request) -> Problem:
    problem = parse_task(request.task or "")[0].read(request.question or "")
    if problem is None:
        raise TcrError(f"The gold detector can't read this question as one of {request.task}.")
    return problem


def _ends_number_early(step: DecodingStep, text: str, after: Reader) -> bool:
    row, rest = step._row, ""
    if not any(token_ends.stops_short(row.vocabulary, text, digit) for digit in string.digits):
        return False
    while after.feed(rest + "\n").doomed:
        digit = next((own for own in string.digits if not after.feed(rest + own).doomed), None)
        if digit is None or len(rest) == _LONGEST_NUMBER:
            return False
        rest += digit
    grouped = token_ends.may_precede_comma(row.marks[step.position].piece, text, rest)
    return token_ends.stops_short(row.vocabulary, text, rest) and not (
        grouped and row.token_guide is None
    )


def _ends_line_wrongly(step: DecodingStep, text: str, after: Reader) -> bool:
    row = step._row
    if not token_ends.joins_line_breaks(row.vocabulary, text):
        return False
    written = "".join(mark.piece for mark in row.marks[: step.position + 1]) + text
    gap = token_ends.wrong_gap(_problem_of(row.request), written)
    # The reader knows better whether this text is still thinking.
    return gap is not None and after.feed(gap.announced.text).doomed


class MajorityVote:
    """The paper's rule: each head is knocked out alone, and a tie goes to the better rank."""

    stateless = True

    def __init__(self, heads: Sequence[Head], scope: str) -> None:
        self._knockouts = {head: Gate(head, scope=scope) for head in heads}

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return [self._knockouts[head] for head in step.heads]

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return majority([vote.token for vote in votes])


def majority(tokens: Sequence[int]) -> int:
    # Counter lists equal counts in the order in which they first appeared.
    return Counter(tokens).most_common(1)[0][0]


class Sham:
    """With no head removed, every vote goes to the intact model's likeliest token."""

    stateless = True

    def gates(self, step: DecodingStep) -> Sequence[Gate]:
        return []

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return step.likeliest


class Resample(Sham):
    """Removing and resampling (the paper's appendix G.4)."""

    def choose(self, step: DecodingStep, votes: Sequence[Vote]) -> int:
        return step.redrawn
