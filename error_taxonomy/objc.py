"""ObjC in any wording: the counts added in any order, or by fruit, or by person."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate

from lm_eval_tcr.alignment.claims import Claim, Hop, Working, follow_steps, follow_sum, stated

# To swap one of the question's own verbs for another is wrong recall. These just reword one.
SYNONYMS = "received|gained|collected|purchased|gathered|took|has|had|adds|added|gets|picked"
# A line of a list: "- pears (3)", "Pears: 3" or "- 3 pears".
ENTRY = (
    r"^(?:[-\u2022] )?(?P<entry>(?P<noun>[a-z ]{1,40}?)(?:: | - | \()(?P<count>\d{1,9})\)?)$"
    r"|^[-\u2022] (?P<entry2>(?P<count2>\d{1,9}) (?P<noun2>[a-z ]{1,40}))$"
)
RUNNING_TOTAL = (
    r"(?:(?:running|current|new) (?:total|count)|total (?:so far|is now|now)|bringing the total to)"
    r"[a-z ]{0,12}[:=]? (?P<value>\d{1,9})\b(?! ?\+)"
)


def follow(case):
    if not (sentences := case.facts.get("sentences")):
        return Working(unread=True)
    by_fruit, by_name = Counter(), Counter()
    for sentence in sentences:
        by_fruit[stem(sentence["fruit"])] += sentence["count"]
        by_name[sentence["name"].lower()] += sentence["count"]
    nouns = "|".join(map(re.escape, [*by_fruit, *by_name, "fruit item", "fruit", "item"]))
    units = re.compile(rf"(?<=\d) \(?(?:{nouns})[a-z]{{0,3}}\)?(?= [+=])", re.I)
    working = follow_sum(
        replace(case, text=case.text.sub(units, "")) if units.search(case.text.plain) else case,
        [sentence["count"] for sentence in sentences],
        operand="count",
        previous="previous",
        sign="count",
        subtotals=[*by_fruit.values(), *by_name.values()],
    )
    recalls = list(recalled(case, sentences))
    reworded = [claim.span for claim in recalls if claim.holds]
    working.excused = working.excused + reworded if len(reworded) == len(sentences) else []
    working.claims += [claim for claim in recalls if not claim.holds]
    working.claims += [*running_totals(case, sentences), *listed(case, sentences, by_fruit)]
    working.claims += miscounted(case, sentences)
    return working


def stem(thing):
    """What the singular and the plural share, of "cherries" or of "heads of broccoli"."""
    noun = re.sub(r"\w+ of | heads?$", "", thing.lower()).replace("mice", "mouse")
    return re.sub(r"(?<=..)(?:ies|es|s|y|e)$", "", noun)


def recalled(case, sentences):
    """Whole sentences. The subtotal of one person's fruit may look like one."""
    names, verbs = ("|".join({re.escape(s[key]) for s in sentences}) for key in ("name", "verb"))
    unseen, counts = {}, {}
    for s in sentences:
        unseen.setdefault((s["name"].lower(), s["count"], s["fruit"]), []).append(s["verb"])
        counts.setdefault((s["name"].lower(), s["fruit"]), []).append(s["count"])
    for found in case.text.find(rf"\b({names}) ({verbs}|({SYNONYMS})) (\d{{1,9}}) ([a-z]+)"):
        name, count, fruit = found[1].lower(), int(found[4]), found[5].lower()
        verbs_left, right = unseen.get((name, count, fruit)), counts.get((name, fruit))
        if verbs_left and (found[3] or found[2] in verbs_left):
            verbs_left.remove(found[2] if found[2] in verbs_left else verbs_left[0])
            yield Claim(case.text.span(*found.span()), found[0], True)
        elif right and count not in (*right, sum(right)):
            yield Claim(case.text.span(*found.span(4)), str(right[0]), False, "count", sure=False)


def miscounted(case, sentences):
    """A count, as in "8 pears" or "Ben: 8 pears", that is neither a sentence's nor a subtotal."""
    counts = defaultdict(list)
    for s in sentences:
        for name in (None, s["name"].lower()):
            counts[name, s["fruit"].lower()].append(s["count"])
    names, fruits = ("|".join({re.escape(s[key]) for s in sentences}) for key in ("name", "fruit"))
    pattern = rf"(?:\b({names})(?::| -) )?(?<!= )(?<![\w.,])(\d{{1,9}}) ({fruits})\b(?! so far| in)"
    running = {*accumulate(s["count"] for s in sentences)}
    counts = {key: [*each, *accumulate(each), 0] for key, each in counts.items()}
    for found in case.text.find(pattern):
        right, count = counts.get((found[1] and found[1].lower(), found[3].lower())), int(found[2])
        if right and count not in right and (found[1] or count not in running):
            yield Claim(case.text.span(*found.span(2)), str(right[0]), False, "count", sure=False)


def running_totals(case, sentences):
    total, hops = 0, []
    for sentence in sentences:
        total += sentence["count"]
        hops.append(Hop(f"{sentence['count']} {sentence['fruit']}", {"total": str(total)}))
    fruits = "|".join({re.escape(sentence["fruit"]) for sentence in sentences})
    mentions = stated(case, rf"\b\d{{1,9}} (?:{fruits})\b", "count")
    claims = follow_steps(case, hops, mentions, stated(case, RUNNING_TOTAL, "total")).claims
    return [claim for claim in claims if claim.slot.endswith("total")]


def listed(case, sentences, by_fruit):
    """A list of the things to count. It may hold things that the question doesn't ask for."""
    entries = list(case.text.find(ENTRY))
    are_added = any(len(e.left.terms) == len(entries) for e in case.arithmetic.equations)
    is_wrong = case.answer != case.target
    asked = case.question.lower()
    for found in entries:
        form = "" if found["entry"] else "2"
        noun, count = stem(found[f"noun{form}"]), int(found[f"count{form}"])
        singles = [s["count"] for s in sentences if stem(s["fruit"]) == noun]
        if singles and count not in (*singles, by_fruit[noun]):
            span = case.text.span(*found.span(f"count{form}"))
            yield Claim(span, str(by_fruit[noun]), False, "count", sure=False)
        elif (
            (is_wrong or are_added)
            and not singles
            and count
            and is_another_thing(noun, asked, sentences)
        ):
            yield Claim(
                case.text.span(*found.span(f"entry{form}")), "", False, "fruit", sure=are_added
            )


def is_another_thing(noun, question, sentences):
    owned = question.rpartition("how many")[0].replace("mice", "mouse")
    is_name = any(stem(sentence["name"]) == noun for sentence in sentences)
    return not is_name and re.search(rf"\b{re.escape(noun)}[a-z]{{0,3}}\b", owned)
