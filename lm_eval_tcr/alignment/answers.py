"""Reads the final answer that a response states.

A value counts only where the text presents it as the answer. There is no "last number"
fallback, because that would score a response that was cut off.

1. Only the text after the thinking block is read.
2. A heading such as "Problem:" after the response's own working starts an invented problem, which
   is ignored. Text before a retraction, such as "I made a mistake", is dropped.
3. The strongest statement wins, and of equals the last. A declaration ("The answer is 40", a box,
   an answer tag, "#### 40") beats a conclusion ("Therefore, the total is 40"), which beats an
   outcome ("The total is 40", or a bare "40").
4. A step of a list, a running result, a plan, a question, "40 or 41", and a value whose box or
   quote is still open are no statements.

Numbers are exact at any length, and may have thousands separators or be words up to ninety-nine.
Fractions and powers of ten are not read. Where there are two choices, "not tails" reads as heads.
"""

import unicodedata
from collections.abc import Sequence

from lm_eval_tcr.alignment.answers_search import Search
from lm_eval_tcr.alignment.answers_text import candidate_parts, plain_characters, without_markup
from lm_eval_tcr.alignment.answers_values import values_of
from lm_eval_tcr.alignment.thinking import visible_start

__all__ = ["normalise_answer", "read_answer", "visible_start"]

# How responses begin. "Let" alone is a response that was cut off, not the letters l, e, t.
_OPENERS = (
    *("Let", "The", "To", "Sure", "Certainly", "Here", "First", "Okay", "We", "Step", "Taking"),
    *("If", "In", "Can", "Could", "Given", "When", "What", "This", "You", "Please", "Using"),
)


def read_answer(
    response: str, kind: str, choices: Sequence[str] = (), *, question: str = ""
) -> str | None:
    """The answer that `response` states, normalised; None if it is cut off or states none.

    `question` tells a restated problem from an invented one, and lets an equation that repeats
    the question's expression count as a conclusion.
    """
    values = values_of(kind, tuple(choices))
    start = visible_start(response)
    if start is None:
        # A closed answer tag at the very end shows that only the thinking tag was forgotten.
        if not response.rstrip().endswith("</answer>"):
            return None
        start = max(response.rfind("<answer>"), 0)
    question = plain_characters(question)
    # An accent may be stored apart from its letter.
    visible = unicodedata.normalize("NFC", response[start:])
    for part in candidate_parts(plain_characters(visible), question):
        if any(opener.startswith(part.strip()) for opener in _OPENERS):
            continue
        if (answer := Search(part.lower(), values, question).answer()) is not None:
            return answer
    return None


def normalise_answer(text: str, kind: str, choices: Sequence[str] = ()) -> str | None:
    """A target in the form that `read_answer` returns; it may be a whole worked solution."""
    values = values_of(kind, tuple(choices))
    plain = without_markup(plain_characters(text)).lower().strip()
    value = None if "\n" in plain else values.alone(plain)
    return value or read_answer(text, kind, choices)
