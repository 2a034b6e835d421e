"""NumS in any wording: whether each range holds the query time, and the count after it."""

import re

from lm_eval_tcr.alignment.claims import Hop, Working, follow_steps, stated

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
    r"\b(?:false|no\b(?! change)|outside|fails|not (?:\w+ )?"
    r"(?:within|in|between|met|satisf\w+|hold|true|contain|include|increment\w*))\b|n't|[\u2717\u2718\u274c]"
)
YES = (
    r"\b(?:true|yes|within|inside|is (?:in|between|met|satisfied)|holds|contains|includes)\b"
    r"|\bincrement(?:ed)?\b|[\u2713\u2714\u2705]"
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
    # "True and false" is false, and "check if it is within" is no verdict.
    verdicts = [v for v in verdicts if not is_asked(case, v) and not is_overruled(case, v)]
    working = follow_steps(case, hops, mentions, [*verdicts, *stated(case, COUNT, "count")])
    # Indices may count from 1, and "count: 1 (+1)" gives the new count where the old one is due.
    indexed = {case.text.span(*found.span()) for found in case.text.find(INDEXED)}
    working.excused = [span for span in working.excused if span in indexed]
    working.excused += [
        case.text.span(*found.span()) for found in case.text.find(r"\d{1,9} \(\+ ?1\)")
    ]
    return working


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
