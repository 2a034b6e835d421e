"""Where a response that has answered its problem starts over, as models do after plain prompts."""

import re
from itertools import islice

from lm_eval_tcr.alignment.answers_text import own_end, revision
from lm_eval_tcr.alignment.follower import Follower
from lm_eval_tcr.alignment.thinking import visible_start
from lm_eval_tcr.problems import Grammar

LABEL = re.compile(r"\n(?:(?:Solution|Answer):\n|(?:Problem|Question|Example)(?: \d{1,3})?:)")
LONGEST_LABEL = 16
# A restart shows within this many line breaks of its label.
LINES_TO_TELL = 3
_LINE = re.compile(r"\n{0,2}[^\n]+\n")
_MOST_LABELS = 4


def restart(grammar: Grammar, response: str) -> int | None:
    """The offset of a label that directly follows steps and the template's conclusion.

    Nothing from there on is scored, so decoding may stop. That is known only once the line after
    the label has ended and has taken nothing back. It needs no value of the solver's.
    """
    start = visible_start(response)
    if start is None:
        return None
    for label in islice(LABEL.finditer(response, start), _MOST_LABELS):
        before, next_line = response[: label.start()].rstrip(), _LINE.match(response, label.end())
        if next_line is None or revision(response[start : next_line.end()]):
            continue
        if own_end(before, start) < len(before):
            continue  # After a recited example, the answer is still to come.
        earlier, _, last_line = before.rpartition("\n")
        follower = Follower(grammar).feed(earlier + "\n")
        if follower.concluded:
            return None
        if follower._visible.reading.begun and follower.feed(last_line + "\n").concluded:
            return label.start()
    return None
