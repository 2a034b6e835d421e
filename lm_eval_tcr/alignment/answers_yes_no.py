"""Replies to a yes-or-no question, which may say "no" or name the state that makes it so."""

import re

from lm_eval_tcr.alignment.answers import read_answer
from lm_eval_tcr.problems import Problem

# Not the "no" of "no change" or "no longer", nor a choice that is offered, nor "No, wait".
_REPLY = re.compile(
    r"(?<![^\W_])(?<!yes or )(?<!yes/)(?:(?P<yes>yes)|no)(?![^\W_])"
    r"(?!-\w|/|\W{1,3}(?:or|wait|actually)\b| (?!(?:the|it|because|since|as)\b)\w)",
    re.IGNORECASE,
)
# "No, the coin is tails up" declares an answer, but "No, she doesn't" is about a step.
_OPENING_REPLY = re.compile(
    r"(?:^|(?<=</think>)|\b(?:so|therefore|thus|hence),?)[ *]{0,4}(yes|no)[*]{0,2} ?[-,.!:;\u2014]"
    r"(?=[ *]{0,4}(?:the|it|after)\b|[ *]{0,4}$)"
    r"|(?:\A|(?<=</think>))[\s*]{0,8}(yes|no)[*]{0,2}(?:[.!]|$)"
    r"|(?<=[?.] )(yes|no)(?:\.?(?=\s*\Z)|,(?= (?:the|it)\b[^.\n]{0,80}\.\s*\Z))",  # at the end
    re.IGNORECASE | re.MULTILINE,
)
_ASKS = re.compile(
    r"(?:^|[.,:]\s{1,4})(?:is|are|was|does|did|will|has)(?:n't)? [^.?]{1,200}\?", re.I | re.M
)


def asks_yes_or_no(question: str) -> bool:
    return _ASKS.search(question) is not None


def read_yes_or_no(response: str) -> str | None:
    """The reply alone, for a question that can't be read. Other words keep "no change" apart."""
    stated = read_answer(_with_replies_as(response, "yea", "nay"), "choice", ("yea", "nay"))
    return stated and ("yes" if stated == "yea" else "no")


def with_choices(problem: Problem, text: str) -> str:
    """The text, with each "yes" or "no" put as the family's answer that it means."""
    if (yes := problem.yes_means) is None:
        return text
    (no,) = set(problem.family.answer_choices) - {yes}
    return _with_replies_as(text, yes, no)


def _with_replies_as(text: str, yes: str, no: str) -> str:
    text = _OPENING_REPLY.sub(r" The answer is \1\2\3.", text)
    return _REPLY.sub(lambda reply: yes if reply["yes"] else no, text)


def as_asked(problem: Problem, answer: str | None) -> str | None:
    """One of the family's answers, as the reply to this problem's question."""
    if problem.yes_means is None or answer is None:
        return answer
    return "yes" if answer == problem.yes_means else "no"
