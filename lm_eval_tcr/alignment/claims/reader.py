"""From a response's claims to a verdict."""

import re
from typing import Any, NamedTuple

from lm_eval_tcr.alignment.answers_text import own_end
from lm_eval_tcr.alignment.claims.arithmetic import equation_claims
from lm_eval_tcr.alignment.claims.expressions import written
from lm_eval_tcr.alignment.claims.families import checks_of, error_type
from lm_eval_tcr.alignment.claims.retractions import standing_and_retracted
from lm_eval_tcr.alignment.claims.text import Span, Text
from lm_eval_tcr.alignment.claims.working import Case, Claim, Working
from lm_eval_tcr.alignment.thinking import visible_start
from lm_eval_tcr.alignment.verdict import FirstError, Status
from lm_eval_tcr.problems import Family
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.problems.grammar import ANSWER

FALSE_EQUATION = "false_equation"  # the name of an error in a task that has no family
_ANSWERED = re.compile(r"\banswer is\b", re.I)


class Reading(NamedTuple):
    status: Status
    error: FirstError | None
    retracted: FirstError | None
    excused: list[Span]  # none unless the route is whole

    def excuses(self, error: FirstError) -> bool:
        """Whether what the template's reader took for an error is a right part of a whole route."""
        covered = any(start <= error.start and error.end <= end for start, end in self.excused)
        is_later = self.error is not None and self.error.start >= error.end
        return covered and (self.status == "correct" or is_later)


def read_claims(
    family: Family | None,
    question: str,
    facts: dict[str, Any],
    target: str,
    response: str,
    answer: str | None,
) -> Reading:
    """Without a family, only equations are checked, and no chain is called correct."""
    response = response[: _own_end(response)]
    text = Text.of(response)
    case = Case(question, facts, target, answer, text)
    working = Working(unread=True)
    if family:
        checks = checks_of(family)
        with blame(checks.path):
            working = checks.follow(case)
    claims = [claim for claim in _all_claims(case, working) if not _is_cut_off(claim, response)]
    is_right = answer == target
    may_be_guessed = family is not None and bool(family.answer_choices)
    standing, retracted = standing_and_retracted(response, claims, is_right and not may_be_guessed)
    first = _first_error(case, working, claims, standing) if family else _first_sure(standing)
    status: Status = "off_template"
    if first:
        status = "error"
    elif is_right and working.leads and not (standing or working.unread):
        status = "correct"
    elif answer is None and claims and not (standing or working.unread):
        # Where the target is written, the response may have concluded in words that weren't read.
        may_be_done = working.leads or target in text.plain.replace(",", "").lower()
        if working.stops or visible_start(response) is None or not may_be_done:
            status = "incomplete"
    error, taken_back = (
        claim and _as_error(family, claim, response)
        for claim in (first, next(iter(retracted), None))
    )
    is_whole = working.leads and (first is None or first.sure)
    return Reading(status, error, taken_back, working.excused if is_whole else [])


def _all_claims(case: Case, working: Working) -> list[Claim]:
    """One for each span: a false one before a true one, and the family's before a general one."""
    excused = set(working.excused)
    general = [claim for claim in equation_claims(case) if claim.span not in excused]
    ranked = sorted([*general, *working.claims], key=lambda claim: (not claim.holds, claim.sure))
    by_span = {claim.span: claim for claim in ranked}
    return [by_span[span] for span in sorted(by_span)]


def _first_sure(standing: list[Claim]) -> Claim | None:
    return next((claim for claim in standing if claim.sure), None)


def _first_error(
    case: Case, working: Working, claims: list[Claim], standing: list[Claim]
) -> Claim | None:
    """Once the chain is known to go wrong, a claim that isn't sure counts too."""
    is_wrong = case.answer not in (case.target, None) and not _ends_on(case.text, case.target)
    candidates = standing[:1] if is_wrong or _first_sure(standing) else []
    if is_wrong and claims and not working.unread and (span := _answer_span(case, claims)):
        slot = working.answer_slot
        candidates.append(Claim(span, case.target, False, slot, sure=slot == ANSWER))
    return min(candidates, key=lambda claim: claim.span, default=None)


def _own_end(response: str) -> int:
    """Where the response goes on to a problem of its own making."""
    start = visible_start(response)
    if start is None:
        return len(response)
    answered = _ANSWERED.search(response, start)
    ends = [own_end(response, answered.end())] if answered else []
    return min([own_end(response, start, after_work=True), *ends])


def _ends_on(text: Text, target: str) -> bool:
    """Whether the last result or quotation is the target, though nothing calls it the answer."""
    ending = text.plain[-len(target) * 2 - 80 :].replace(",", "").lower()
    lead, tail = r"[=:] |['<\n]|\bis (?:still )?", r"(?:\.?'?[ a-z]{3,20}|\.?'|>)?\.?\s*\Z"
    return bool(re.search(f"(?:{lead}){re.escape(target)}{tail}", ending))


def _is_cut_off(claim: Claim, response: str) -> bool:
    """The last value of a text may lack digits, and its last expression may lack terms."""
    start, end = claim.span
    if claim.holds or len(response) - end > 3 or response[end:].strip(" ,+-*("):
        return False
    found = response[start:end].replace(",", "").lower()
    return claim.expected.startswith(found) or response[:start].rstrip("( ")[-1:] in "+-*"


def _answer_span(case: Case, claims: list[Claim]) -> Span | None:
    """A wrong answer's first mention after the claims, since a short one may occur by chance."""
    answer = case.answer or ""
    spans = [number.span for number in case.numbers if written(number.value) == answer]
    is_true = any(claim.holds and claim.expected == answer for claim in claims)
    if spans and len(answer) > 4 and not is_true and answer.lstrip("-") not in case.question:
        return spans[0]
    if not spans and len(answer) < 2000:
        words = case.text.find(rf"(?<!\w){'[ -]?'.join(map(re.escape, answer))}(?!\w)")
        spans = [case.text.span(*word.span()) for word in words]
    since = claims[-1].span[1]
    later = [span for span in spans if span[0] >= since and len(answer) > 1]
    return later[0] if later else spans[-1] if spans else None


def _as_error(family: Family | None, claim: Claim, response: str) -> FirstError:
    kind = family and error_type(family, claim.slot)
    number, name = (kind.number, kind.name) if kind else (None, FALSE_EQUATION)
    start, end = claim.span
    return FirstError(number, name, claim.hop, start, end, claim.expected, response[start:end])
