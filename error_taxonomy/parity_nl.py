"""Parity-NL in any wording: the side after each turn, or the number of flips."""

import re

from lm_eval_tcr.alignment.claims import Claim, Hop, Working, follow_steps, stated

OTHER = {"heads": "tails", "tails": "heads"}
FLIP = r"\b(?:flip|turn|revers|toss)\w*"
NO_FLIP = r"n't|\b(?:not|no|nothing|never|neither|leaves?|left|skips?|pass(?:es)?|keeps?|without)\b"
ACTION = re.compile(rf"(?P<denied>(?:{NO_FLIP})(?: (?:to )?{FLIP})?)|{FLIP}|(?<=\| )yes\b", re.I)
DENIED = r"(?:not|n't|no longer)(?: be| still| showing| facing){0,2} "
JUST_DENIED = re.compile(rf"{DENIED}$")
CLAUSE_END = re.compile(r"[,;:(|\u2192=]| - |\b(?:so|and|but|leaving|keeping)\b")
SIDE = (
    rf"(?P<denied>{DENIED})?"
    r"(?<!\w')(?<!its )\b(?P<value>(?:heads?|tails?|(?-i:[HT]))\b(?P<down>[ -]down)?)"
    r"(?!(?:[ -]up| side)?'? (?:or|to|and tails|\u2192|before|becomes|coin|is|facing down|stat))"
)
# What comes before a side that the coin had, or that is just one of two; and before one it has now.
PAST = re.compile(r"\b(?:from|was|or)(?: \w+)? '?$|\b(?:initial|original|start|begin)[^,]*$", re.I)
PRESENT = re.compile(
    r"(?:\b(?:now|becomes?|remains?|stays?|still|to|lands?|(?:leaving|making) it"
    r"|(?:coin|it) is|it's)|[:=|\u2192(]|^)(?: (?:on|as|at|showing|facing|again|back|the))* ?'?$",
    re.I,
)
DOUBTFUL = re.compile(r"\b(?:would|could|may|might|before|which|that)", re.I)
START = (
    r"\b(?:initial\w*|start\w*|begins?)\b[^.\n]{0,30}?(?<!not )"
    r"\b(?P<value>heads|tails)\b(?![ -]down|.{0,4} or)"
)
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
COUNTS = {word: count for count, word in enumerate(NUMBERS)} | {"once": 1, "twice": 2}
COUNT = rf"\b(\d{{1,4}}|{'|'.join(COUNTS)})\b"
FLIP_COUNT = (
    rf"(?:flipped|reversed|turned)(?: over| a total of| only| exactly)? {COUNT}"
    rf"|{COUNT} (?:actual |total |coin )?(?:flips?\b|(?:people|person) (?:who )?flip)"
    rf"|(?:number of|total|count of)(?: \w+)? flips(?: is|:| =) "
    rf"(?:[\d +]{{1,999}}= )?{COUNT}(?! ?\+)"
)
TOTAL = re.compile(r"\btotal|there (?:are|were)|number of", re.I)
WAS_FLIPPED = re.compile(r"\b(?:been|was|is(?! flipped once)) flipped", re.I)
PARTIAL = re.compile(
    r"\b(?:so far|non|not|if|by|people|net|effective\w*|matters?|left|remain\w*|cancel\w*)\b|n't",
    re.I,
)
ODD_OR_EVEN = r"\b(\d{1,4})(?: times| flips)?(?:,? \(?which)? is (?:an )?(?P<value>odd|even)\b"
REASON = r"\b(?:since|because|after|when|once|given|as|means?|meaning|so|therefore|thus|hence|if)\b"
# How prose says that there are no flips, one or two.
FEW_FLIPS = (
    r"\b(?:neither|no one|nobody|none|no flip\w*)\b",
    r"\b(?:only|odd number)\b",
    r"\b(?:twice|both|again|once more|back|original|even number|second (?:flip|time)|restor\w+"
    r"|cancel\w*)\b",
)


def follow(case):
    if not case.facts:
        return Working(unread=True)
    side, hops = case.facts["start"], []
    for turn in case.facts["turns"]:
        flips = turn["action"] == "flips"
        side = OTHER[side] if flips else side
        item = f"{turn['name'].lower()} {turn['action']}"
        hops.append(Hop(item, {"side": side}, not flips, "flip" if flips else "keep"))
    names = sorted({turn["name"] for turn in case.facts["turns"]}, reverse=True)
    name = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b", re.I)
    mentions = list(turns(case, name))
    working = follow_steps(case, hops, mentions, list(sides(case)))
    for start in stated(case, START, "start")[:1]:
        if mentions and start.start < mentions[0].start:
            span, right = case.text.span(start.start, start.end), case.facts["start"]
            working.claims.append(Claim(span, right, start.value == right, "start", 0))
    flips = sum(not hop.idle for hop in hops)
    count = flip_count(case, flips, mentions)
    if count and count.holds and sum(claim.slot != "start" for claim in working.claims) == 1:
        # The only side is the conclusion, and not that of the person who was named last.
        working.claims = [claim for claim in working.claims if claim.holds or claim.sure]
    working.claims += [*filter(None, [count]), *odd_or_even(case)]
    # With heads as 0 and tails as 1, "1 + 1 = 0" is right.
    working.excused += [
        right.span
        for left, right, *_ in case.arithmetic.equations
        if right.value in (0, 1) and left.value % 2 == right.value != left.value
    ]
    is_prose = len(hops) <= 4 and is_explained(case, flips, name)
    if (
        is_prose and case.answer == case.target
    ):  # A side that may have been misread most likely was.
        working.claims = [claim for claim in working.claims if claim.holds or claim.sure]
    if is_prose or (count and count.holds):
        working.leads, working.unread = True, False
    return working


def turns(case, name):
    """Each name with what the person does."""
    for mention in stated(case, name.pattern, "name"):
        rest = re.split(r"\b(?:so|and the|but|while|which)\b", case.text.after(mention.end))[0]
        action, other = ACTION.search(rest, 0, 60), name.search(rest)
        if re.search(r"\b(?:neither|nor) $", case.text.before(mention.start), re.I):
            yield mention._replace(value=f"{mention.value} doesn't flip")
        elif action and not (other and other.start() < action.start()):
            does = "doesn't flip" if action["denied"] else "flips"
            yield mention._replace(value=f"{mention.value} {does}", end=mention.end + action.end())
        elif (
            action and re.match(r",? (?:and )?", rest).end() == other.start()
        ):  # "Ann and Bob flip"
            does = "doesn't flip" if action["denied"] else "flips"
            yield mention._replace(value=f"{mention.value} {does}")


def sides(case):
    def meaning(match):
        side = "heads" if match["value"][0] in "Hh" else "tails"
        return OTHER[side] if bool(match["denied"]) != bool(match["down"]) else side

    for side in stated(case, SIDE, "side", meaning):
        before = case.text.before(side.start)
        clause, after = CLAUSE_END.split(before)[-1], case.text.after(side.end)
        is_denied = re.search(r"\bnot\b|n't|never", clause) and not JUST_DENIED.search(clause)
        is_rule = all(
            f"{one} to {other}" in before + side.value + after for one, other in OTHER.items()
        )
        if not (PAST.search(before[-30:]) or is_denied or is_rule):
            yield side._replace(sure=bool(PRESENT.search(before)) and not DOUBTFUL.search(before))


def flip_count(case, flips, mentions):
    """The right count, if it is stated. Another may be of one person, or of the flips so far."""
    claims = []
    for found in case.text.find(FLIP_COUNT):
        word, span = found[found.lastindex].lower(), case.text.span(*found.span(found.lastindex))
        sentence = case.text.before(found.start()) + case.text.after(found.start())
        is_last = not mentions or mentions[-1].start < found.start()
        is_total = TOTAL.search(sentence) or (is_last and WAS_FLIPPED.search(sentence))
        holds = (int(word) if word.isdigit() else COUNTS.get(word)) == flips
        if holds or (is_total and not PARTIAL.search(sentence)):
            claims.append(Claim(span, str(flips), holds, "action"))
    return next((claim for claim in claims if claim.holds), claims[-1] if claims else None)


def odd_or_even(case):
    for said in stated(case, ODD_OR_EVEN, "", lambda found: ("even", "odd")[int(found[1]) % 2]):
        if case.text.plain[said.start : said.end].lower() != said.value:
            yield Claim(
                case.text.span(said.start, said.end), said.value, False, "flip.side", sure=False
            )


def is_explained(case, flips, name):
    """With so few flips there is hardly a chain: to say who flips, or how often, is the reason."""
    if flips > 2 or not stated(case, REASON, "", hedged=True):
        return False
    counted = [f for f in case.text.find(FEW_FLIPS[flips]) if "?" not in case.text.after(f.end())]
    is_miscounted = flips != 2 and stated(case, r"\b(?:twice|\w+ times)\b", "")
    if is_miscounted or any(case.text.find(r"\b(?:can be either|probability|random)")):
        return False
    return bool(counted or (flips < 2 and stated(case, name.pattern, "")))
