"""NumS in any wording: whether each range holds the query time, and the count after it."""

import re
from bisect import bisect_left

from lm_eval_tcr.alignment.claims import Claim, Hop, Stated, Working, follow_steps, stated

INDEXED = r"startTime\[(?P<index>\d{1,9})\] = (\d{1,9}), endTime\[(?P=index)\] = (\d{1,9})"
RANGE = "|".join(
    (
        INDEXED,
        r"\bstart(?:s at|[ _]?time)?(?:\[\w+\])?(?: is|:| =)? ?\(?(\d{1,9})\b[^\d\n]{1,30}?"
        r"end(?:s at|[ _]?time)?(?:\[\w+\])?(?: is|:| =)? ?\(?(\d{1,9})",
        r"(\d{1,9})\)? ?<= ?(?:\d{1,9}|queryTime(?: \(\d{1,9}\))?) ?"
        r"<= ?(?:endTime\[\w+\] \()?(\d{1,9})",
        r"(?<![=:] )[\[(](\d{1,9})(?:, ?| ?- ?| to )(\d{1,9})[\])]",
        r"(?<=[a-z\d]: )[\[(]?(\d{1,9})(?:, ?| ?- ?| to )(\d{1,9})(?![\d,])",
        r"\b(?:between|from) (\d{1,9}) (?:and|to) (\d{1,9})",
        r"^\| ?\d{1,9} ?\| ?(\d{1,9}) ?\| ?(\d{1,9}) ?\|",
    )
)
NO = (
    r"\b(?:false|no\b(?! change)|outside|fails|skip|not (?:\w+ )?"
    r"(?:within|in|between|met|satisf\w+|hold|true|contain|include|increment\w*"
    r"|busy|active))\b|n't|[\u2717\u2718\u274c]"
)
YES = (
    r"\b(?:true|yes|within|inside|is (?:in|between|met|satisfied)|holds|contains|includes)\b"
    r"|\b(?:busy|active)\b(?! students)"
    r"|\bincrement(?:ed)?\b|[\u2713\u2714\u2705]"
)
# A verdict that comes before its range, as in "5 is not in [1, 3]".
LEADING = re.compile(
    r"(?:(?:\d\)?|queryTime) (?:is|falls|lies|does) "
    r"(?P<words>(?:not (?:fall |lie )?)?(?:in|within|inside|outside|between))"
    r"(?: of)?(?: the)?(?: range| interval)?(?: of)?|(?P<sign>[\u2208\u2209])) ?$",
    re.I,
)
LAST_CELL = r"\| ?(?:yes|no|true|false|[\u2705-\u274c]).{0,60}\| ?(?P<value>\d{1,6}) ?\|$"
COMPARED = r"(?<![\d.])\d{1,9} ?<= ?(?P<value>\d{1,9}) ?<= ?\d"
LIST_OF_THOSE_WITHIN = (
    r"(?:^|(?<=\. ))[^.\n\[(]{0,60}?\b(?:contain|within|includ|satisf|active|busy)[^.\n]{0,9999}"
)
COUNT = (
    r"\bcount\b(?:[^.\n\d]{0,30}?|[^.\n]{0,30}?(?:[^-+]=|\u2192|to) ?)"
    r"(?<!by )(?<!\+= )(?<!\+)(?<!\+ )(?<!from )"
    r"(?P<value>\d{1,6})\b(?! ?[-+\u2192] ?\d| to \d| plus)"
)


def follow(case):
    if not case.facts:
        return Working(unread=True)
    count, hops = 0, []
    for start, end in zip(case.facts["starts"], case.facts["ends"], strict=True):
        within = start <= case.facts["query"] <= end
        count += within
        values = {"verdict": "within" if within else "not within", "count": str(count)}
        hops.append(Hop(f"[{start}, {end}]", values, idle=not within))
    mentions = stated(case, RANGE, "start", range_of, hedged=True)
    verdicts = stated(case, rf"(?P<value>({NO})|{YES})", "verdict", verdict_of, hedged=True)
    leading = [verdict for mention in mentions if (verdict := verdict_before(case, mention))]
    moved = {at for verdict in leading for at in range(*verdict.written_at)}
    # "True and false" is false, and "check if it is within" is no verdict.
    verdicts = [v for v in verdicts if v.start not in moved and not is_overruled(case, v)]
    verdicts = [v for v in (*verdicts, *leading) if not is_asked(case, v)]
    counts = [*stated(case, COUNT, "count"), *column_of_counts(case)]
    working = follow_steps(case, hops, mentions, [*verdicts, *counts])
    recalled = next((claim for claim in working.claims if claim.slot == "start"), None)
    working.claims = [narrowed(case, c) if c is recalled else c for c in working.claims]
    working.claims += wrong_queries(case)
    wrong = [claim for claim in working.claims if not claim.holds]
    if case.answer == case.target and len(wrong) == 1 and not counts:
        # One wrong verdict would change the answer, so this one may be of half the condition.
        working.claims = [claim._replace(sure=False) for claim in working.claims]
    if case.answer == case.target and not wrong and lists_those_within(case, hops, mentions):
        working.leads, working.unread = True, False
    # Indices may count from 1, and "count: 1 (+1)" gives the new count where the old one is due.
    indexed = {case.text.span(*found.span()) for found in case.text.find(INDEXED)}
    working.excused = [span for span in working.excused if span in indexed]
    working.excused += [
        case.text.span(*found.span()) for found in case.text.find(r"\d{1,9} \(\+ ?1\)")
    ]
    return working


def lists_those_within(case, hops, mentions):
    """As in "The ranges that contain 5 are [2, 7] and [4, 5]"."""
    within = sorted(hop.item for hop in hops if not hop.idle)
    for found in case.text.find(LIST_OF_THOSE_WITHIN):
        first, last = (bisect_left(mentions, (at,)) for at in found.span())
        listed = sorted(mention.value for mention in mentions[first:last])
        if within and listed == within and not re.search(NO, found[0], re.I):
            return True
    return False


def verdict_before(case, mention):
    """It is moved to the end of the range, where a step's values are looked for."""
    start = max(mention.start - 60, 0)
    end = mention.start + len("between") * case.text.plain.startswith("between", mention.start)
    if not (found := LEADING.search(case.text.plain, start, end)):
        return None
    verdict = "not within" if re.search(r"not|outside|\u2209", found[0], re.I) else "within"
    span = found.span(found.lastgroup)
    return Stated(mention.end, mention.end, "verdict", verdict, written_at=span)


def column_of_counts(case):
    """A table's last column, unless it could be what each row adds."""
    cells = stated(case, LAST_CELL, "count", hedged=True)
    return cells if any(int(cell.value) > 1 for cell in cells) else []


def wrong_queries(case):
    query = str(case.facts["query"])
    for middle in stated(case, COMPARED, "query"):
        if middle.value != query:
            yield Claim(case.text.span(middle.start, middle.end), query, False, "query", sure=False)


def narrowed(case, claim):
    """A wrong range as the one time in it that is wrong, if the other is right."""
    times = [n for n in case.numbers if claim.span[0] <= n.span[0] < claim.span[1]]
    due = re.findall(r"\d+", claim.expected)
    for kept, changed, slot in ((0, -1, "end"), (-1, 0, "start")):
        if len(times) in (2, 3) and str(times[kept].value) == due[kept]:
            return claim._replace(span=times[changed].span, expected=due[changed], slot=slot)
    return claim


def range_of(match):
    start, end = [number for number in match.groups() if number][-2:]
    return f"[{start}, {end}]"


def verdict_of(match):
    return "not within" if match[2] else "within"


def is_asked(case, verdict):
    before, after = case.text.before(verdict.start), case.text.after(verdict.end)
    return "?" in after or re.search(r"\b(?:if|whether)\b[^:?\u2192]*$", before, re.I)


def is_overruled(case, verdict):
    line = case.text.plain[max(verdict.start - 80, 0) : verdict.start].rpartition("\n")[2]
    return verdict.value == "within" and re.search(NO, line.rpartition(". ")[2], re.I)
