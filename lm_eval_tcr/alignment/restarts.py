"""Where a response that has answered its problem starts over, as models do after plain prompts."""

import re
from itertools import islice

from lm_eval_tcr.alignment.answers_text import own_end, revision
from lm_eval_tcr.alignment.follower import Follower
from lm_eval_tcr.alignment.thinking import visible_start
from lm_eval_tcr.problems import Grammar

LABEL = re.compile(r"\n(?:(?:Solution|Answer):\n|(?:Problem|Question|Example)(?: \d{1,3})?:)")
LONGEST_LABEL = 16
_MOST_LABELS = 4


def restart(grammar: Grammar, response: str) -> int | None:
    """The offset of a label that directly follows steps and the template's conclusion.

    Nothing from there on is scored, so decoding may stop. It needs no value of the solver's.
    """
    for label in islice(LABEL.finditer(response), _MOST_LABELS):
        before = response[: label.start()].rstrip()
        start = visible_start(before)
        # After a recited example or a retraction, the answer is still to come.
        if start is None or own_end(before, start) < len(before) or revision(before[start:]):
            continue
        earlier, _, last_line = before.rpartition("\n")
        follower = Follower(grammar).feed(earlier + "\n")
        if follower.concluded:
            return None
        if follower._visible.reading.begun and follower.feed(last_line + "\n").concluded:
            return label.start()
    return None
