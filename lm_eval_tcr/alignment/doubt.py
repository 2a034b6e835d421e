"""Keeping the reader's place after prose that it could not read.

Such prose may hold steps in other words, so the next step in the template's words may be a later
one than is due. Each number of steps that it may have held is kept until a step rules it out.
"""

import re
from itertools import takewhile

from lm_eval_tcr.alignment.judge import Judge
from lm_eval_tcr.alignment.lexicon import mentions
from lm_eval_tcr.alignment.matching import Lead, read_lead
from lm_eval_tcr.problems.trace import TracedStep

_MOST_IN_A_SENTENCE = 8
# With fewer values between them, a wrong step is easily another one by chance.
_BEYOND_CHANCE = 3
_ANNOUNCES = re.compile(
    r"\b(?:let'?s|let us|let me(?! know)|(?:we|i)(?:'ll| will| need to)(?! not)"
    r"|step.by.step|one by one|as follows)\b|:[ *]{0,4}\Z"
    r"|\A(?:sure(?:ly)?|ok(?:ay)?|certainly|absolutely|of course|alright)\W{0,4}\Z",
    re.IGNORECASE,
)
_TAKES_A_STEP = re.compile(r"\b(?:first|next|then|after|again|gives?|giving)\b", re.IGNORECASE)


def announces(sentence: str) -> bool:
    return _ANNOUNCES.search(sentence) is not None


def unread_after(judge: Judge, due: int, sentence: str, unread: tuple[int, ...]) -> tuple[int, ...]:
    """Only a sentence that announces the steps, and takes none, is known to hold none."""
    trace = judge.problem.trace
    hop = next((step for step in trace[due:] if step.hop), trace[-1])
    takes_one = _TAKES_A_STEP.search(sentence) or mentions(sentence, hop.values.values())
    if announces(sentence) and not takes_one:
        return unread
    most = max(unread, default=0) + _MOST_IN_A_SENTENCE
    return tuple(range(1, min(most + 1, len(trace))))


def still_possible(judge: Judge, due: int, lead: Lead, unread: tuple[int, ...]) -> tuple[int, ...]:
    """The counts of unread steps under which the text reads as well as it does with none."""
    if not unread:
        return ()
    trace = judge.problem.trace
    reach = _right_until(judge, trace[due], lead)
    return tuple(
        count
        for count in unread
        if due + count < len(trace) and _right_until(judge, trace[due + count], lead) >= reach
    )


def _right_until(judge: Judge, step: TracedStep, lead: Lead) -> int:
    """How far the text is right as `step`, counting only up to its last right value."""
    matches = [judge.match(p, lead.body, step) for p in judge.patterns.by_macro[step.form.name]]
    return max(
        (
            filled.value.end
            for match in matches
            for filled in takewhile(lambda filled: not filled.value.wrong, match.filled)
        ),
        default=lead.body,
    )


def is_out_of_order(judge: Judge, due: int, lead: Lead) -> bool:
    """Whether the text is right as later hops and then comes back, as a skip never does."""
    trace = judge.problem.trace
    hops = [index for index in range(due, len(trace)) if trace[index].stage == trace[due].stage]
    for last in {*hops[1:2], *hops[1:][-1:]}:  # two have changed places, or all run backwards
        pairs = zip(trace[due].values.values(), trace[last].values.values(), strict=False)
        differences = sum(value != other for value, other in pairs)
        if differences >= _BEYOND_CHANCE and _runs_back(judge, last, due, lead):
            return True
    return False


def _runs_back(judge: Judge, last: int, due: int, lead: Lead) -> bool:
    trace = judge.problem.trace
    for step in trace[last:due:-1]:
        if (end := _right_end(judge, step, lead)) is None:
            return False
        lead = read_lead(judge.text, end)
    # Steps recur, so the due one must not also be what a slip or a skip would have here.
    right = [_right_end(judge, trace[index], lead) is not None for index in (due, last, last + 1)]
    return right == [True, False, False]


def _right_end(judge: Judge, step: TracedStep, lead: Lead) -> int | None:
    matches = (judge.match(p, lead.body, step) for p in judge.patterns.by_macro[step.form.name])
    return next((match.end for match in matches if match.is_full and not match.first_wrong), None)
