"""Walking a response step by step, from a place that later text can no longer change."""

import re
from typing import NamedTuple

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.conclusions import is_work, stated_answer
from lm_eval_tcr.alignment.doubt import announces, is_out_of_order, still_possible, unread_after
from lm_eval_tcr.alignment.judge import Judge
from lm_eval_tcr.alignment.matching import Lead, State, read_lead
from lm_eval_tcr.alignment.verdict import Verdict
from lm_eval_tcr.problems import Problem

_PREAMBLE_SENTENCES = 3
_REMARK = re.compile(r"[^\n\d=]{1,160}(?=\n|\Z)")


class Place(NamedTuple):
    """How far a response has been found right."""

    at: int = 0
    due: int = 0  # the index in the trace of the step that comes next
    begun: bool = False  # a step has been read; until then, any prose is passed over
    opened: bool = False  # the template's own opening came just before
    prose: int = 0  # sentences passed over
    worked: bool = False  # those held reasoning or an answer in some other format
    label: int | None = None  # the number of the last that had one
    adrift: bool = False  # the last of them announced no steps
    unread: tuple[int, ...] = ()  # how many steps the prose passed over may have held, if any


def scan(problem: Problem, raw: str, place: Place) -> tuple[Verdict, Place, bool]:
    """The verdict, the place from which to read again when more text comes, and `begun`."""
    judge = Judge(problem, raw)
    settled = place
    while True:
        outcome = _next_step(judge, place) if place.begun else _first_step(judge, place)
        if isinstance(outcome, Verdict):
            begun = place.begun or outcome.error is not None
            return outcome._replace(steps=place.due), settled, begun
        place = outcome
        if max(judge.reach, place.at) + lexicon.LOOKAHEAD < len(raw):
            settled = place


def _in_doubt(
    judge: Judge, outcome: Place | Verdict, index: int, lead: Lead, unread: tuple[int, ...]
) -> Place | Verdict:
    """No error stands while the text may as well be a later step than `index`."""
    unread = still_possible(judge, index, lead, unread)
    if isinstance(outcome, Place):
        return outcome._replace(unread=unread)
    if unread and outcome.error:
        return judge.verdict("off_template")
    return outcome._replace(doomed=outcome.doomed and not unread, reach=judge.reach)


def _in_order(judge: Judge, outcome: Place | Verdict, index: int, lead: Lead) -> Place | Verdict:
    """Right steps in another order are another route to the answer, and no error."""
    if isinstance(outcome, Place) or not outcome.error:
        return outcome
    if is_out_of_order(judge, index, lead):
        return judge.verdict("off_template")
    return outcome._replace(reach=judge.reach)


def _next_step(judge: Judge, place: Place) -> Place | Verdict:
    lead = read_lead(judge.text, place.at)
    outcome = _in_order(judge, _due_step(judge, place, lead), place.due, lead)
    if not place.unread or (isinstance(outcome, Place) and outcome.due == place.due):
        return outcome
    return _in_doubt(judge, outcome, place.due, lead, place.unread)


def _due_step(judge: Judge, place: Place, lead: Lead) -> Place | Verdict:
    trace, text = judge.problem.trace, judge.text
    step = trace[place.due]
    judge.reach = max(judge.reach, lead.body)
    hops_over = judge.is_hop(trace[place.due - 1]) and not judge.is_hop(step)
    is_last = step is trace[-1]
    if lead.cut:
        # Only a further step would have a number here.
        extra = hops_over and lead.number is not None and lead.new_line
        doomed = extra and not step.form.numbered and trace[place.due - 1].form.numbered
        judge.reach = len(text)
        return judge.verdict("incomplete", doomed=doomed)

    outcome = judge.conclusion(lead) if is_last else judge.step(step, lead)
    if isinstance(outcome, int):
        return Place(outcome, place.due + 1, begun=True)
    if outcome and outcome.status == "incomplete" and not outcome.doomed:
        numbered = is_last and hops_over and lead.number is not None and not step.form.numbered
        return outcome._replace(doomed=numbered and trace[place.due - 1].form.numbered)
    if outcome and outcome.status in ("correct", "error"):
        return outcome
    if hops_over:
        outcome = judge.extra_hop(place.due, lead) or outcome
    elif judge.is_hop(step):
        outcome = judge.early_end(place.due, lead) or outcome
    if outcome and not (is_last and outcome.status == "incomplete" and lead.number is not None):
        return outcome
    if is_last:
        reworded = judge.reworded_conclusion(place.at)
        return (
            outcome if outcome and reworded.status in ("incomplete", "off_template") else reworded
        )
    if judge.is_hop(step) and (early := judge.early_answer(place.due, place.at, lead)):
        return early
    # A step with no value in it is only a heading, which may be reworded or left out.
    if not step.form.slots and not judge.is_hop(step):
        heading = _REMARK.match(text, lead.body) if lead.number is not None else None
        return Place(heading.end() if heading else place.at, place.due + 1, begun=True)
    # A few words with no number in them may end a step's line, or announce the first hop.
    if lead.number is None and (remark := _REMARK.match(text, lead.body)):
        before_hops = not trace[place.due - 1].hop and remark[0].rstrip(" *").endswith(":")
        if before_hops or not lead.new_line:
            unread = unread_after(judge, place.due, remark[0], place.unread)
            return place._replace(at=remark.end(), unread=unread)
    return judge.verdict("off_template")


def _first_step(judge: Judge, place: Place) -> Place | Verdict:
    text = judge.text
    lead = read_lead(text, place.at)
    judge.reach = max(judge.reach, lead.body)
    if lead.cut or lead.body == len(text):
        judge.reach = len(text)
        # No list starts with a later number, or at the end of a line of prose: that is an answer.
        ends_prose = place.prose and not (lead.new_line or place.opened)
        if lead.number is not None and (lead.number > 2 or ends_prose):
            return judge.verdict("off_template")
    if lead.cut:
        return judge.verdict("off_template" if place.worked or place.adrift else "incomplete")
    if place.worked and lexicon.NEW_PROBLEM.match(text, lead.body):
        return judge.verdict("off_template")
    first = int(judge.grammar.has_opening)
    if first and not place.due and not place.worked and (outcome := _opening(judge, place, lead)):
        return outcome
    # The template's opening and conclusion with no step between them: what follows is ignored.
    for pattern in judge.patterns.by_stage[-1] if place.opened else ():
        match = judge.match(pattern, lead.body, None)
        if match.state == State.COMPLETE or match.anchors > 4:
            return judge.verdict("off_template")
    # After a numbered plan, the steps must start again from 1.
    may_start = lead.number in (0, 1) or place.label is None
    if may_start and (outcome := _step_in_prose(judge, place, lead, first)):
        return outcome
    if place.label is None and (outcome := _without_starting_point(judge, place, lead, first)):
        return outcome

    limit = min(len(text), lead.body + lexicon.LONG_SENTENCE)
    ending = lexicon.SENTENCE_BREAK.search(text, lead.body, limit)
    end = max(ending.start() + (ending[0] != "\n"), lead.body + 1) if ending else limit
    sentence = text[lead.body : end]
    label = place.label if lead.number is None else lead.number
    worked = (
        place.worked
        or label is not None
        or place.prose >= _PREAMBLE_SENTENCES
        or is_work(sentence)
        or stated_answer(judge.problem, text[place.at : end]) is not None
    )
    unread = unread_after(judge, first, sentence, place.unread)
    if first and unread and judge.match(judge.patterns.by_stage[0][0], lead.body, None).is_full:
        unread = ()  # no step comes before the template's own opening
    adrift = not announces(sentence)
    return Place(end, place.due, False, False, place.prose + 1, worked, label, adrift, unread)


def _without_starting_point(
    judge: Judge, place: Place, lead: Lead, first: int
) -> Place | Verdict | None:
    """A step that only restates the starting point may be left out."""
    start, following = judge.problem.trace[first : first + 2]
    if judge.grammar.stages[start.stage].repeats or not judge.is_hop(following):
        return None
    if not start.hop:
        return _step_in_prose(judge, place, lead, first + 1)
    # Where it counts as a hop, the response's own numbering must show that it never meant one.
    outcome = _step_in_prose(judge, place, lead, first + 1) if lead.number == 1 else None
    error = outcome.error if isinstance(outcome, Verdict) else None
    if error and error.expected in map(str, start.values.values()):
        return judge.verdict("off_template")  # either step's type would be a guess
    return outcome


def _opening(judge: Judge, place: Place, lead: Lead) -> Place | Verdict | None:
    """The opening is free prose, but in the template's own words its values are checked."""
    step = judge.problem.trace[0]
    match = judge.match(judge.patterns.by_stage[0][0], lead.body, step)
    if (wrong := match.first_wrong) and wrong.anchors > 1:
        return judge.wrong_value(step, match, wrong, lead) or judge.verdict("off_template")
    if match.state == State.OPEN and (match.anchors or not place.prose):
        return judge.verdict("incomplete", slot=match.slot)
    if match.state == State.COMPLETE:
        return place._replace(at=match.end, due=1, opened=True, adrift=False, unread=())
    return None


def _step_in_prose(judge: Judge, place: Place, lead: Lead, index: int) -> Place | Verdict | None:
    if (outcome := _plain_step(judge, place, lead, index)) is None:
        return None
    outcome = _in_order(judge, outcome, index, lead)
    # A list that starts, or starts again, shows that its step is the first.
    starts = lead.new_line and lead.number in (0, 1) and (place.label is None or place.label > 1)
    if starts or not place.unread:
        return outcome
    return _in_doubt(judge, outcome, index, lead, place.unread)


def _plain_step(judge: Judge, place: Place, lead: Lead, index: int) -> Place | Verdict | None:
    """Prose can look like a step for a while, so a first step must be plain to be judged."""
    step, size = judge.problem.trace[index], len(judge.text)
    outcome = judge.step(step, lead)
    if outcome is None:
        return None
    match = max(
        (judge.match(p, lead.body, step) for p in judge.patterns.by_stage[step.stage]),
        key=lambda match: match.rank(),
    )
    labelled = lead.number is not None
    # An unlabelled rewording may only be the question, restated.
    if not labelled and match.is_full and match.pattern.reworded:
        return None
    if isinstance(outcome, int):
        return Place(outcome, index + 1, begun=True)
    expected_here = place.opened and lead.new_line and index == place.due
    plain = (
        (labelled and (expected_here or match.anchors > 1))
        or (expected_here and not step.form.numbered)
        or (match.is_full and (lead.new_line or not place.prose))
    )
    if plain and (outcome.status != "off_template" or labelled):
        return outcome
    if match.state != State.OPEN:
        return None
    wrong = match.first_wrong
    # With no opening, a wrong value counts at the very start once the template's words follow it.
    goes_on = bool(wrong and (match.anchors or (not wrong.value.open and match.reach < size)))
    doomed = goes_on and not (judge.grammar.has_opening or place.prose or index)
    if labelled or (not place.worked and (match.anchors or doomed or not wrong)):
        return judge.verdict("incomplete", doomed=doomed, slot=match.slot)
    return None
