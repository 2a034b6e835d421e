"""Tells an error that the model takes back from one that stands."""

import re
from bisect import bisect_left
from collections import defaultdict

from lm_eval_tcr.alignment.claims.working import Claim

SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|oops|hold on|mistake|error|wrong|incorrect|correction|sorry|I mean"
    r"|should (?:be|have)|not (?:right|correct)|mis(?:calculat|count|read)\w+|scratch that"
    r"|re-?(?:do|check|calculat|comput|count)\w*|double-check\w*|start over)"
    # "Is it in range? No." is a step of the working, so a value or a restatement must follow.
    r"|, no,|[,.?] no[,.] (?=-?\d[\d,]*(?:[.,]|$| [-+*] )|(?:it|that|this)(?:'s| is)(?! not|n't))",
    re.I,
)
_AT_ONCE = 60  # "66, no, 65" corrects a value without stating the claim again.


def standing_and_retracted(
    response: str, claims: list[Claim], answer_shows_it: bool
) -> tuple[list[Claim], list[Claim]]:
    """Splits the false claims, which come in order.

    One is taken back if a second thought follows, and then its right value, or a right answer
    that could not be a guess.
    What was built on it in between goes with it.
    """
    thoughts = [found.start() for found in SECOND_THOUGHT.finditer(response)]
    true_at = defaultdict(list)
    for claim in claims:
        if claim.holds:
            true_at[claim.expected, claim.hop].append(claim.span[0])
    standing: list[Claim] = []
    retracted: list[Claim] = []
    mended = 0
    for claim in claims:
        end = claim.span[1]
        if claim.holds or end <= mended:
            continue
        if (thought := _first_from(thoughts, end)) is None:
            standing.append(claim)
            continue
        soon = response[thought : end + 2 * _AT_ONCE] if thought < end + _AT_ONCE else ""
        again = _first_from(true_at[claim.expected, claim.hop], thought)
        if claim.expected in re.findall(r"-?\w+", re.sub(r"(?<=\d),(?=\d)", "", soon.lower())):
            again = thought
        if again is None and not answer_shows_it:
            standing.append(claim)
        else:
            retracted.append(claim)
            mended = again or thought
    return standing, retracted


def _first_from(offsets: list[int], start: int) -> int | None:
    index = bisect_left(offsets, start)
    return offsets[index] if index < len(offsets) else None
