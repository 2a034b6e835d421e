"""The gold detector, which fires when the proposed token would make the first error.

This is the only part of decoding that runs a solver, and all it passes on is one bit. It is
silent off the template, and after an error that stands.
"""

import string
from typing import Any

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.decoding import token_ends
from lm_eval_tcr.decoding.step import DecodingStep
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Problem, get_family

_LONGEST_NUMBER = 64


class GoldDetector:
    stateless = True

    def prepare(self, model: Any) -> None:
        self._vocabulary, self._guided = Vocabulary(model.tokenizer), model.settings["guided"]

    def fires(self, step: DecodingStep) -> bool:
        before = step.read(_reader)
        if before.doomed:
            return False
        # Guided text never triggers, so a choice answers for the text that it forces.
        text = step.proposed_text
        if text is None:  # The end of the response closes an open value, as a line break does.
            return before.feed("\n").doomed
        after = before.feed(text)
        if after.doomed or text != self._vocabulary.text(step.proposed):
            return after.doomed
        return self._ends_number_early(step, text, after) or self._ends_line(step, text, after)

    def _ends_number_early(self, step: DecodingStep, text: str, after: Reader) -> bool:
        vocabulary, rest = self._vocabulary, ""
        if not any(token_ends.stops_short(vocabulary, text, digit) for digit in string.digits):
            return False
        while after.feed(rest + "\n").doomed:
            digit = next((d for d in string.digits if not after.feed(rest + d).doomed), None)
            if digit is None or len(rest) == _LONGEST_NUMBER:
                return False
            rest += digit
        grouped = not self._guided and token_ends.may_precede_comma(step.text, text, rest)
        return token_ends.stops_short(vocabulary, text, rest) and not grouped

    def _ends_line(self, step: DecodingStep, text: str, after: Reader) -> bool:
        """Whether it does so with the line breaks that lead to the wrong kind of step."""
        if not token_ends.joins_line_breaks(self._vocabulary, text):
            return False
        gap = token_ends.wrong_gap(problem_of(step.family, step.question), step.text + text)
        # The reader knows better whether this text is still thinking.
        return gap is not None and after.feed(gap.announced.text).doomed


def problem_of(family: str | None, question: str | None) -> Problem:
    problem = get_family(family or "").read(question or "")
    if problem is None:
        raise TcrError(f"The gold detector can't read this question as one of {family}.")
    return problem


def _reader(step: DecodingStep) -> Reader:
    return Reader(problem_of(step.family, step.question))
