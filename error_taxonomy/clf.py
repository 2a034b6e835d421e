"""CLF in any wording: the depth after each entry of the log."""

import re
from itertools import pairwise

from lm_eval_tcr.alignment.claims import Claim, Hop, Working, claim_of, follow_steps, stated

DOTS = r"\.\.?/|(?<=')\.\.?(?=')"
# An entry that is only compared with, as in "is not '../'", is not the one at hand.
COMPARED = re.compile(r"(?:\bn(?:ot|or|either)|n't|than)\b[^:;,]{0,30}$|[!=]= '?$", re.I)
DEPTH = (
    r"(?<![-+<>!=])(?:[=:|\u2192]|\((?=\d+\))"
    r"|\b(?:to|gives|becom(?:es|ing)|is|now|remains|stays|at|still|depth|be|of)) ?"
    r"(?P<value>-?\d{1,6})\b"
    r"(?! ?[\u2192|] ?(?P=value)\b| ?[-+*/] ?\d|[.,:]\d| ?[:)] ?'| level| ?\| ?'?[.d])"
)
# Words that put a number in the past or in a rule, and those that may do so.
NOT_NOW = re.compile(
    r"\b(?:since|because|than|equal to|minimum|number of|changes is|change(?= ?[=:] ?$)"
    r"|(?:i|index|step|iteration)(?= ?[=:] ?$)"
    r"|below|before|was|previous\w*|start\w*|initial\w*)\b"
    r"(?!.*\b(?:so|becomes|remains|stays|now|new)\b)[^,;]*$",
    re.I,
)
# "'d1/' three times" and "both '../'" are of several entries, so what follows is no one's depth.
SEVERAL_BEFORE = re.compile(
    r"\b(?:two|three|four|five|six|seven|eight|nine|both|all)(?: \w+)? '?$", re.I
)
SEVERAL_AFTER = re.compile(r"'? ?\(?(?:[x*] ?\d|twice|\w+ times)", re.I)
TRAIL = r"(?<![\w-])-?\d{1,6}(?:(?: ?\u2192 ?|, ?)-?\d{1,6}\b){3,1000}"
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
    working = follow_steps(case, hops, mentions, depths)
    if not working.leads and (listed := trail(case, hops)):
        return Working(listed, leads=True)
    if not working.claims and (counted := by_kind(case, depth)):
        return Working(counted, leads=True)
    groups = [mention.start for mention in mentions if is_several(case, mention)]
    if groups and not working.leads:
        before = [
            claim for claim in working.claims if claim.span[1] <= case.text.origins[groups[0]]
        ]
        return Working(before, unread=True)
    return working


def trail(case, hops):
    """The depths alone, as in "0, 1, 2, 1". A list with many wrong moves is of something else."""
    right = [0, *(int(hop.values["depth"]) for hop in hops)]
    for found in case.text.find(TRAIL):
        items = list(re.compile(r"-?\d+").finditer(found.string, *found.span()))
        if len(items) - len(hops) not in (0, 1):
            continue
        first = len(right) - len(items)
        gaps = [int(item[0]) - right[hop] for hop, item in enumerate(items, first)]
        if gaps[0] == 0 and 3 * sum(a != b for a, b in pairwise(gaps)) <= len(hops):
            spans = (case.text.span(*item.span()) for item in items)
            return [
                Claim(span, str(right[hop]), not gaps[hop - first], "depth", hop, sure=False)
                for hop, span in enumerate(spans, first)
            ]
    return []


def by_kind(case, depth):
    """The folders entered less those left, unless the log tries to leave the root."""
    logs = case.facts["logs"]
    ups = logs.count("../")
    downs = len(logs) - ups - logs.count("./")
    equations = case.arithmetic.equations
    if downs - ups != depth or len(equations) != 1 or len(equations[0].left.terms) != 2:
        return []
    entered, left = equations[0].left.terms
    if left.sign > 0 or (entered.value != downs and left.value != -ups):
        return []
    return [
        claim_of(entered, downs, "entry", sure=False),
        claim_of(left, -ups, "entry", sure=False),
    ]


def is_several(case, mention):
    before, after = case.text.before(mention.start), case.text.after(mention.end)
    return SEVERAL_BEFORE.search(before[-30:]) or SEVERAL_AFTER.match(after)


def with_slash(entry):
    return entry.lower().rstrip("/") + "/"
