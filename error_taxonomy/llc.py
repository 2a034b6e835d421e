"""LLC in any wording: each letter beside its word, or all of them in a list."""

import re
from dataclasses import replace

from lm_eval_tcr.alignment.claims import Claim, Working

# "I" and "a" are words too, so a letter without quotes needs a cue before it and a pause after.
LETTER = (
    r"(?<!\w)'(?P<quoted>[a-z]{1,3})[,.]?'(?!\w)"
    r"|(?:\b(?:is|are|with|in|letters?|and|so) |, (?=. [f(])|[:=|\u2192(\u2022-] ?|^)"
    r"(?P<bare>[a-z])(?=[,.;)]| ?\||$| and| \(| from| for)"
    r"|(?<!\w)(?P<stem>[a-z]{1,40})'(?P<bold>[a-z])'(?!\w)"
)
IN_LINE = r"[,.]?'?(?:,? and |,\s?| \+ |[ -])'?"
NEW_LINE = r"[,.]?'?(?:,? and | ?\n[-\u2022]? ?)'?"
ITEM = r"[a-z](?!\w| (?!and\b|respectively)[a-z]{2})|(?<=, ')[a-z]{2}(?=', |,' )"
ALONG = rf"(?:{IN_LINE}(?:{ITEM})){{1,1000}}"
DOWN = rf"(?='?[,.]? ?\n)(?:{NEW_LINE}(?:{ITEM})(?!'?(?:, | \+ |-)'?[a-z]\b)){{1,1000}}"
LIST = rf"(?:(?<!\w)'(?:[a-z](?=[a-z](?:', '|,' ')))?|(?<![\w']))[a-z](?:{DOWN}|{ALONG})"
ARTICLE = re.compile(r"(?<![\w'])an? (?='[a-zA-Z][,.]?'|[A-Z]\b)")
ITS_WORD = re.compile(
    r",?'? (?:\(?(?:from|for|of|in) (?:the )?(?:word |name )?|\()'?(\w[\w-]*)", re.I
)
ONE_LETTER = re.compile(r"\b[a-z]\b")
NAMED_WORD = re.compile(r"letter (?:of|in) (?:the )?(?:\w+ )?'(\w+)'")
ORDINAL = re.compile(r"\b(?:first|second|third|fourth|fifth|last) (?:word|name)\b")
OTHER_TOPIC = re.compile(
    r"\b(?:first letters?|(?<!this )(?:example|instance)|e\.g|not|spell(?:ed|ing))\b", re.I
)
NOT_LAST = re.compile(r"\b(?:starts?|begins?|to.last|penultimate)\b(?!.*\b(?:ends?|last)\b)", re.I)
STRING = (
    r"(?:\b(?:current\w*|so far|running|result|string|now have|get|gives|forms?|answer)\b"
    r"[^.\n']{0,30}'|=[ ']*)"
    r"([a-z]{2,})(?=[,.]?(?:'|$))"
)


def follow(case):
    words = [word.lower() for word in case.facts.get("words", [])]
    if not words:
        return Working(unread=True)
    case = replace(case, text=without_spelling(case, words).sub(ARTICLE, ""))
    lists = [
        found
        for found in case.text.find(LIST)
        if is_on_topic(case, found) or "".join(ONE_LETTER.findall(found[0].lower())) == case.target
    ]
    listed = {at for found in lists for at in range(*found.span())}
    claims = list(pairs(case, words, listed))
    due, hops = claims[::-1], set()  # The hops are those whose letter has been stated.
    for found in lists:
        while due and due[-1].span[0] < case.text.origins[found.start()]:
            hops |= letter_hops([due.pop()])
        claims += (more := in_list(case, found, words, len(hops)))
        hops |= letter_hops(more)
    hops |= letter_hops(due)
    if not hops or not any(
        case.text.find("|".join(["letter", *(re.escape(w[:-1] or w) for w in words)]))
    ):
        return Working(unread=True)
    return Working([*claims, *strings(case, words)], leads=len(hops) == len(words))


def without_spelling(case, words):
    """With "g-a-r-d-e-n" as the word that it spells."""
    runs = case.text.find(r"(?<![\w-])[a-z](?:-[a-z]\b){1,60}")
    spelt = {*words} - {case.target}
    runs = (run for run in runs if run[0].replace("-", "").lower() in spelt)
    gaps = ((at, at + 1) for run in runs for at in range(run.start() + 1, run.end(), 2))
    return case.text.replace(gaps, "")


def letter_hops(claims):
    return {claim.hop for claim in claims if claim.slot == "letter"}


def is_on_topic(case, found):
    before, after = case.text.before(found.start()), case.text.after(found.end())
    return not (OTHER_TOPIC.search(before) or NOT_LAST.search(before) or "?" in after)


def pairs(case, words, listed):
    """A letter belongs to the word after its "from", or else to the word before it."""
    plain, since, due = case.text.plain, 0, 0
    for found in case.text.find(LETTER):
        start, end = found.span(found.lastgroup)
        before = plain[max(since, start - 120) : start].lower()
        source = ITS_WORD.match(plain, end)
        source = source if source and source[1].lower() in words else None
        is_string = end - start > 1 and not (source or before.endswith("' is '"))
        if start in listed or is_string or found[found.lastgroup].lower() in words:
            continue
        since = source.end() if source else end
        named = [word for word in re.findall(r"\w[\w-]*", before) if word in words]
        if found["bold"]:
            named = [word for word in words if word[:-1] == found["stem"].lower()]
        stranger = NAMED_WORD.search(before)
        word = source[1].lower() if source else named[-1] if named else None
        # An example or a question may hold a step, but only a right one can be told to be one.
        if not (is_on_topic(case, found) or (word and word[-1] == plain[start:end].lower())):
            continue
        if "both " in before and {w[-1] for w in named} == {plain[start:end].lower()}:
            hops = [hop for hop, w in enumerate(words, 1) if w in named]
            yield from (
                Claim(case.text.span(start, end), word[-1], True, "letter", h) for h in hops
            )
        elif stranger and stranger[1] not in words and not (named or source):
            at = start - len(before)
            span = case.text.span(at + stranger.start(1), at + stranger.end(1))
            yield Claim(span, words[due % len(words)], False, "word", due + 1, sure=False)
        elif source or named or ORDINAL.search(before):
            is_clear = bool(source) or len(set(named)) == 1
            if word is None or not (
                is_clear or re.search(rf"{re.escape(word)}\b.{{0,30}}$", before)
            ):
                word = words[due % len(words)]
            at = words.index(word, due if word in words[due:] else 0)
            holds, span = plain[start:end].lower() == word[-1], case.text.span(start, end)
            if end - start == 1 or not case.target.startswith(plain[start:end].lower()) or source:
                # If the right letter follows, as in "take 'n' and add 'e'", this may be another.
                rest = case.text.after(end).lower() if case.answer == case.target else ""
                is_clear &= f"'{word[-1]}'" not in rest
                yield Claim(span, word[-1], holds, "letter", at + 1, is_clear)
            due = at + 1


def in_list(case, found, words, done):
    items = list(re.compile(r"\b[a-z]{1,2}\b", re.I).finditer(case.text.plain, *found.span()))
    written, right = "".join(item[0] for item in items).lower(), case.target
    is_spelling = written in words or (len(written) > 2 and written in "".join(words))
    has_a_word = any(item[0].lower() in words for item in items if item[0][1:])
    if (is_spelling and written != right) or has_a_word:
        return []
    if done == len(words) and written not in right[:-1]:  # Then it is the concatenation.
        span = case.text.span(items[0].start(), items[-1].end())
        return [Claim(span, right, written == right, "letters", sure=len(written) >= len(right))]
    # A short list may be of the next few words, or of any few.
    first = next((at for at in (done, right.find(written)) if right[at:].startswith(written)), 0)
    claims = []
    for at, item in enumerate(items, max(first, 0)):
        expected, span = right[at : at + 1], case.text.span(*item.span())
        slot, hop = ("letter", at + 1) if expected else ("more_hops", len(right) + 1)
        holds = item[0].lower() == expected
        claims.append(Claim(span, expected, holds, slot, hop, len(written) >= len(right)))
    return claims


def strings(case, words):
    """Running strings, and a wrong answer wherever it is quoted."""
    right = case.target
    for found in case.text.find(STRING):
        written, span = found[1].lower(), case.text.span(*found.span(1))
        is_jumbled = len(written) >= len(right) > 2 and set(written) == set(right)
        is_near = is_jumbled or (written[0] == right[0] and len(set(written) - set(right)) < 2)
        if is_near and written not in (*words, case.answer) and is_on_topic(case, found):
            yield Claim(
                span, right[: len(written)], right.startswith(written), "letters", sure=is_jumbled
            )
    for found in case.text.find(r"\bletters (?:are|form|spell) ([a-z]{2,})\.\s*\Z"):
        if not case.answer and set(found[1].lower()) <= set(right):
            yield Claim(case.text.span(*found.span(1)), right, found[1].lower() == right, "answer")
    if case.answer and case.answer not in right and case.answer not in words:
        for found in case.text.find(rf"(?<='){re.escape(case.answer)}(?=[,.]?')"):
            yield Claim(case.text.span(*found.span()), right, False, "answer")
