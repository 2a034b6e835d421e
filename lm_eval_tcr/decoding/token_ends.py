"""What a token commits to by where it ends.

A tokenizer that has `720` as one token never spells it `72`, `0`, so a model that writes `72` has
ended the number. Likewise with line breaks: where a full stop takes them all into its token, that
token decides between another step and the conclusion.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from lm_eval_tcr.alignment import align
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.trace import TracedStep

_RUN = re.compile(r"[0-9]+|\n+")


def rest_of_run(text: str, following: str) -> str:
    """The digits, or the line breaks, with which `following` goes on from those that end `text`."""
    run = _RUN.match(text[-1:] + following) if text else None
    return run[0][1:] if run else ""


def stops_short(vocabulary: Vocabulary, text: str, following: str) -> bool:
    """Whether `text` ends inside a run that the tokenizer would not cut there."""
    rest = rest_of_run(text, following)
    return bool(rest) and not _is_cut(vocabulary, text, rest)


def joins_line_breaks(vocabulary: Vocabulary, token: str) -> bool:
    """Whether this text of a token ends in line breaks, and would hold any more that followed."""
    return token.endswith("\n") and stops_short(vocabulary, token.rstrip("\n") + "\n", "\n")


def joins_runs(vocabulary: Vocabulary) -> bool:
    """Whether the tokenizer is of the kinds that this module is about."""
    return stops_short(vocabulary, "72", "0") or joins_line_breaks(vocabulary, ".\n")


def may_precede_comma(before: str, text: str, following: str) -> bool:
    """Whether a number that stops short may go on with a separator of thousands."""
    rest = rest_of_run(text, following)
    return rest.isdigit() and len(rest) % 3 == 0 and not before[-1:].isdigit()


@lru_cache(maxsize=4096)
def _is_cut(vocabulary: Vocabulary, text: str, rest: str) -> bool:
    # A word follows, since some tokenizers join line breaks only at the end of a text.
    alone, joint = vocabulary.encode(text), vocabulary.encode(f"{text}{rest}A")
    return joint[: len(alone)] == alone


class WrongGap(NamedTuple):
    """The step that is due, and the one that the line breaks lead to."""

    due: TracedStep
    announced: TracedStep


def wrong_gap(problem: Problem, written: str) -> WrongGap | None:
    """Whether `written` ends a hop's line with the line breaks for less hops, or for more.

    A response that set its last line apart by the same breaks only has a layout of its own.
    """
    trace, body = problem.trace, written.rstrip("\n")
    places = {step.hop: index for index, step in reversed(list(enumerate(trace)))}
    last, end = trace[places[trace[-1].hop] :][:2]
    gap, earlier = written[len(body) :], body[: body.rfind("\n") + 1]
    goes_on = gap == last.gap != end.gap and body.count("\n") >= last.hop - 1
    concludes = gap == end.gap != last.gap and not earlier.endswith(gap)
    if not (goes_on or concludes):
        return None
    hops = align(problem, written, "template").hops_right
    is_new = hops and align(problem, earlier, "template").hops_right != hops
    if not is_new or (hops == last.hop) != goes_on:
        return None
    due = trace[places[hops] + 1]
    announced = replace(last, number=last.number + 1) if goes_on else end
    return WrongGap(due, announced) if due.gap != gap else None
