"""Follows a response that names each item of the question in turn, and states values after it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from lm_eval_tcr.alignment.claims.retractions import SECOND_THOUGHT
from lm_eval_tcr.alignment.claims.text import Span
from lm_eval_tcr.alignment.claims.working import Case, Claim, Working
from lm_eval_tcr.problems.taxonomy import MORE_HOPS

_LONGEST_STEP = 400
_MOST_AT_ONCE = 2  # A value that follows more changes than this has no working.
_HEDGE = re.compile(
    r"\?|\b(?:if(?! we)|whether|had|unless|suppose|for example|vice versa|either|otherwise)\b", re.I
)
_CUT_OFF = re.compile(r"[- |(=>\u2192]*\Z")
_CONCLUSION = re.compile(
    r"(?:\n|[.!] )[^\n.]{0,60}?\b(?:final (?!op|ent|ste|it|stu|ele)|answer|returns?\b|in total"
    r"|at the end|after (?:all|these|\w+ing (?:through )?all))",
    re.I,
)


class Hop(NamedTuple):
    item: str  # what a mention of it reads as
    values: Mapping[str, str]  # the right ones after it, by slot
    idle: bool = False  # It changes nothing, so a response may leave it out.
    macro: str = ""  # where the error type depends on the step


class Stated(NamedTuple):
    """A mention of an item, or a value. The offsets are those of the plain text."""

    start: int
    end: int
    slot: str
    value: str
    sure: bool = True
    written_at: tuple[int, ...] = ()  # its own offsets, if it was moved to follow its item


def stated(
    case: Case,
    pattern: str,
    slot: str,
    meaning: Callable[[re.Match[str]], str] | None = None,
    *,
    hedged: bool = False,
) -> list[Stated]:
    """Each match, or its group `value`. Questions and suppositions count only if `hedged`."""
    found = []
    for match in case.text.find(pattern):
        start, end = match.span("value" if "value" in match.re.groupindex else 0)
        if hedged or not _HEDGE.search(case.text.before(start) + case.text.after(end)):
            value = meaning(match) if meaning else case.text.plain[start:end].lower()
            found.append(Stated(start, end, slot, value))
    return found


@dataclass
class _Pass:
    """One reading of the items from the first. The same words may fit several hops."""

    places: set[int] = field(default_factory=lambda: {-1})
    claims: list[Claim] = field(default_factory=list)
    mentions: list[Span] = field(default_factory=list)
    steps: int = 0
    last_checked: int = -1
    unchecked: int = 0  # the most changes in a row with no value stated
    wrong_slots: set[str] = field(default_factory=set)  # in the last step
    lost: bool = False


def follow_steps(
    case: Case, hops: Sequence[Hop], mentions: Sequence[Stated], values: Sequence[Stated]
) -> Working:
    """`mentions` are of the items, in the order of the text. Each value is of the one before it."""
    changes = [index for index, hop in enumerate(hops) if not hop.idle]
    passes = [found for found in _passes(case, hops, mentions, values) if found.claims]
    whole = []
    for found in passes:
        is_whole = max(found.places) >= max(changes[-1:], default=0) and not found.lost
        whole += [found] if is_whole else []
        # On the way to a right answer, a real slip is made good. A misread route stays wrong.
        if case.answer == case.target and (found.wrong_slots or not is_whole):
            found.claims = [claim._replace(sure=False) for claim in found.claims]
    if not whole:
        stops = bool(passes) and _stops_on_its_way(case, passes[-1])
        return Working(passes[0].claims if passes else [], unread=not stops, stops=stops)
    best = whole[0]
    # A single step that goes nowhere is more likely an example of the rules.
    claims = [claim for p in passes if p is best or p.steps > 1 for claim in p.claims]
    unchecked = max(best.unchecked, sum(index > best.last_checked for index in changes))
    leads = unchecked <= _MOST_AT_ONCE and best.steps >= min(2, len(changes))
    is_one_by_one = len(passes) == 1 and unchecked <= 1 and best.steps <= len(hops)
    return Working(claims, leads, unread=not leads, excused=best.mentions if is_one_by_one else [])


def _stops_on_its_way(case: Case, last: _Pass) -> bool:
    """Whether the text ends, with no answer, soon after a run of right steps."""
    is_sound = not last.lost and last.unchecked <= 1 and all(c.holds for c in last.claims)
    rest = case.text.origins[-1] - last.claims[-1].span[1]
    return case.answer is None and is_sound and rest < _LONGEST_STEP / 4


def _passes(
    case: Case, hops: Sequence[Hop], mentions: Sequence[Stated], values: Sequence[Stated]
) -> list[_Pass]:
    passes, values = [_Pass()], sorted(values)
    just_checked, since = False, 0
    for mention, following in zip_longest(mentions, mentions[1:]):
        current = passes[-1]
        said = _values_of_step(case, mention, following, values)
        places = _next_places(hops, current.places, mention.value)
        if not just_checked:  # A heading and its step both name the item.
            places |= {at for at in current.places if at >= 0 and hops[at].item == mention.value}
        if SECOND_THOUGHT.search(case.text.plain, since, mention.start):
            earlier = range(max(current.places) + 1)
            places |= {at for at in earlier if hops[at].item == mention.value}
        if not current.claims:
            places |= _next_places(hops, {-1}, mention.value)
        since = mention.start
        if not places and (said or not current.claims):
            _leave(case, hops, current, mention, said)
            passes.append(current := _Pass())
            places = _next_places(hops, {-1}, mention.value)
        if places and all(_runs_into_another_step(case, hops[at], said) for at in places):
            current.lost = True
            break
        if places:
            current.places, just_checked = places, bool(said)
            current.mentions.append(case.text.span(mention.start, mention.end))
            if said:
                _check(case, hops, current, mention, said)
    return passes


def _next_places(hops: Sequence[Hop], places: set[int], item: str) -> set[int]:
    found = set()
    for place in places:
        for at in range(place + 1, len(hops)):
            if hops[at].item == item:
                found.add(at)
            if hops[at].item == item or not hops[at].idle:
                break
    return found


def _values_of_step(
    case: Case, mention: Stated, following: Stated | None, values: Sequence[Stated]
) -> list[Stated]:
    end = min(following.start if following else len(case.text.plain), mention.end + _LONGEST_STEP)
    if conclusion := _CONCLUSION.search(case.text.plain, mention.end, end):
        end = conclusion.start() + 1
    said = values[bisect_left(values, (mention.end,)) : bisect_left(values, (end,))]
    if following:  # In "Tails after Bob flips", the value is that of the item after it.
        sentence = following.start - len(case.text.before(following.start))
        said = [value for value in said if value.start < sentence or sentence <= mention.start]
    return list(said)


def _outcome(said: list[Stated]) -> list[Stated]:
    """For each slot, the value that the step ends on, where that is first stated."""
    latest: dict[str, Stated] = {}
    for value in said:
        if value.slot not in latest or latest[value.slot].value != value.value:
            latest[value.slot] = value
    return sorted(latest.values())


def _runs_into_another_step(case: Case, hop: Hop, said: list[Stated]) -> bool:
    """A right value with a wrong one below it: that may be of a step that doesn't name its item."""
    wrong = [value for value in _outcome(said) if value.value != hop.values[value.slot]]
    return any(
        right.sure and right.slot == last.slot and "\n" in case.text.plain[right.end : last.start]
        for last in wrong
        for right in said
        if right.value == hop.values[right.slot]
    )


def _check(
    case: Case, hops: Sequence[Hop], current: _Pass, mention: Stated, said: list[Stated]
) -> None:
    slots, said = [value.slot for value in said], _outcome(said)
    fitting = {at for at in current.places if all(hops[at].values[v.slot] == v.value for v in said)}
    current.places = fitting or current.places
    at = min(current.places, key=lambda at: (at <= current.last_checked, at))
    changes = sum(not hop.idle for hop in hops[current.last_checked + 1 : at + 1])
    if changes > _MOST_AT_ONCE and not current.claims:
        return  # The question was recited, and this value is about something else.
    for value in said:
        expected, slot = hops[at].values[value.slot], f"{hops[at].macro}.{value.slot}"
        between = case.text.plain[mention.end : value.start]
        is_plain = (
            slots.count(value.slot) == 1 and len(between) < 60 and not re.search(r"\d", between)
        )
        holds = value.value == expected
        is_old = at > 0 and value.value == hops[at - 1].values[value.slot]
        if is_old and not holds and _CUT_OFF.match(case.text.plain, value.end):
            continue  # The new value was about to follow.
        # A real slip is carried into the next step, and a misreading isn't.
        sure = value.sure and changes <= 1 and (is_plain or value.slot in current.wrong_slots)
        span = case.text.span(*value.written_at or (value.start, value.end))
        current.claims.append(Claim(span, expected, holds, slot, at + 1, sure))
    current.wrong_slots = {v.slot for v in said if v.value != hops[at].values[v.slot]}
    current.steps += 1
    current.unchecked, current.last_checked = max(current.unchecked, changes), at


def _leave(
    case: Case, hops: Sequence[Hop], current: _Pass, mention: Stated, said: list[Stated]
) -> None:
    """A step names an item that isn't due. After the last change, that may be just a remark."""
    at = max(current.places) + 1
    span = case.text.span(mention.start, mention.end)
    if all(hop.idle for hop in hops[at:]):
        current.mentions.clear()
        moves_on = any(v.sure and v.value != hops[-1].values[v.slot] for v in _outcome(said))
        if moves_on and at == len(hops) and not _next_places(hops, {-1}, mention.value):
            current.claims.append(Claim(span, "", False, MORE_HOPS, at + 1, sure=False))
    elif current.claims:
        current.claims.append(Claim(span, hops[at].item, False, mention.slot, at + 1, sure=False))
        current.lost = True
