"""CLF in any wording: the depth after each entry of the log."""

import re

from lm_eval_tcr.alignment.claims import Hop, Working, follow_steps, stated

DOTS = r"\.\.?/|(?<=')\.\.?(?=')"
# An entry that is only compared with, as in "is not '../'", is not the one at hand.
COMPARED = re.compile(r"(?:\bn(?:ot|or|either)|n't|than)\b[^:;,]{0,30}$|[!=]= '?$", re.I)
DEPTH = (
    r"(?<![-+<>!=])(?:[=:|\u2192]|\((?=\d+\))"
    r"|\b(?:to|gives|becom(?:es|ing)|is|now|remains|stays|at|still|depth|be|of)) ?"
    r"(?P<value>-?\d{1,6})\b(?! ?[-+*/] ?\d|[.,:]\d| ?[:)] ?'| level| ?\| ?'?[.d])"
)
# Words that put a number in the past or in a rule, and those that may do so.
NOT_NOW = re.compile(
    r"\b(?:since|because|than|equal to|minimum|number of|change(?= ?[=:] ?$)"
    r"|below|before|was|previous\w*|start\w*|initial\w*)\b"
    r"(?!.*\b(?:so|becomes|remains|stays|now|new)\b)[^,;]*$",
    re.I,
)
DOUBTFUL = re.compile(r"\b(?:current|would|of $)", re.I)


def follow(case):
    if not case.facts:
        return Working(unread=True)
    depth, hops = 0, []
    for entry in case.facts["logs"]:
        before, depth = depth, max(0, depth + {"../": -1, "./": 0}.get(entry, 1))
        hops.append(Hop(with_slash(entry), {"depth": str(depth)}, idle=depth == before))
    folders = {re.escape(hop.item[:-1]) for hop in hops if hop.item not in ("../", "./")}
    names = "|".join([*folders, r"d\d"])
    entry = rf"(?<![\w./])(?<!', ')(?:{DOTS}|(?:{names})\b/?)(?!/?', ')"  # but not in a list
    mentions = [
        mention
        for mention in stated(case, entry, "entry", lambda found: with_slash(found[0]))
        if not COMPARED.search(case.text.before(mention.start))
    ]
    depths = [
        depth._replace(sure=not DOUBTFUL.search(before))
        for depth in stated(case, DEPTH, "depth")
        if not NOT_NOW.search(before := case.text.before(depth.start))
    ]
    return follow_steps(case, hops, mentions, depths)


def with_slash(entry):
    return entry.lower().rstrip("/") + "/"
