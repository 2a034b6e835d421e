"""Holding the text at one place against the step that the solver has there."""

import re
from typing import Any

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.conclusions import Stated, answer_in, normalised, read_conclusion
from lm_eval_tcr.alignment.confirmation import (
    arrives_at,
    is_confirmed,
    is_reworded,
    may_replace,
    rest_of_sentence,
)
from lm_eval_tcr.alignment.matching import Filled, Lead, Match, State, match_step, read_lead
from lm_eval_tcr.alignment.patterns import Pattern, patterns_of
from lm_eval_tcr.alignment.sources import classify
from lm_eval_tcr.alignment.verdict import FirstError, Status, Verdict
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.grammar import ANSWER
from lm_eval_tcr.problems.sources import Element
from lm_eval_tcr.problems.taxonomy import LESS_HOPS, MORE_HOPS, VARIANT
from lm_eval_tcr.problems.trace import TracedStep, written

_STEP_END = re.compile(r"(?:[.)'*}]|\\[\])]){0,8}")
_DECLARES = re.compile(r"\b(?:answer|final|boxed|therefore|thus|hence)\b", re.IGNORECASE)
_CLOSERS = " \n*_'$.\\])"


class Judge:
    """Each method gives a verdict, the end of a right step, or None for text that isn't one."""

    def __init__(self, problem: Problem, raw: str) -> None:
        self.problem = problem
        self.raw = raw
        self.text = raw.translate(lexicon.PLAIN)
        self.grammar = problem.family.grammar
        self.taxonomy = problem.family.taxonomy
        self.patterns = patterns_of(self.grammar)
        self.reach = 0

    def verdict(self, status: Status, **details: Any) -> Verdict:
        return Verdict(status, reach=self.reach, **details)

    def match(
        self, pattern: Pattern, at: int, step: TracedStep | None, checked: int = 1_000
    ) -> Match:
        if step and step.alternatives:
            matches = (self.match(pattern, at, version, checked) for version in step.versions())
            return max(matches, key=_how_far_right)
        values = step.values if step else {}
        if step and self.taxonomy.unchecked:
            values = {k: v for k, v in values.items() if self.taxonomy.type_of(step.form.name, k)}
        match = match_step(pattern, self.text, at, values, checked)
        looked = len(self.text) if match.state == State.OPEN else max(match.reach, match.end)
        self.reach = max(self.reach, looked)
        return match

    def _error(
        self,
        step: TracedStep,
        cause: str,
        span: tuple[int, int],
        expected: object,
        element: Element = None,
        **details: Any,
    ) -> Verdict:
        kind, source = self.taxonomy.type_of(step.form.name, cause), None
        forms = step.form, *self.grammar.rewordings.get(step.form.name, ())
        slot = next((slot for form in forms for slot in form.slots if slot.name == cause), None)
        if slot and isinstance(expected, tuple | dict):  # Elements are missing, and none is wrong.
            expected = written(slot, expected)
        elif slot:
            kind, source = classify(self.problem, step, slot, self.text[slice(*span)], element)
        assert kind is not None, "only slots with a type are checked"
        hop = step.hop if cause != MORE_HOPS else self.problem.hops + 1
        if cause in (LESS_HOPS, MORE_HOPS):
            span = span[0], lexicon.skip(_STEP_END, self.text, span[1])
        found = self.raw[span[0] : span[1]]
        error = FirstError(
            kind.number, kind.name, hop, *span, str(expected), found, source, element
        )
        return self.verdict("error", error=error, doomed=True, **details)

    def wrong_value(
        self, step: TracedStep, match: Match, wrong: Filled, lead: Lead
    ) -> Verdict | None:
        value = wrong.value
        labelled_and_cut = match.state == State.OPEN and lead.number is not None
        if is_confirmed(match, wrong, self.text) or (labelled_and_cut and not lead.cut):
            reworded, reach = is_reworded(self.problem, step, match, wrong, self.text, lead.body)
            self.reach = max(self.reach, reach)
            if reworded:
                return self.verdict("off_template")
            span, name = (value.start, value.end), wrong.slot.name
            return self._error(step, name, span, value.expected, value.element, slot=match.slot)
        if match.state == State.OPEN:
            # Before the first hop, an unlabelled line may still be prose.
            in_place = lead.number is not None or (lead.new_line and step.hop > 1)
            doomed = in_place or match.anchors > 0
            return self.verdict("incomplete", doomed=doomed, slot=match.slot)
        return None

    def step(self, step: TracedStep, lead: Lead) -> Verdict | int | None:
        """Read the text as `step`, or as another variant of it."""
        wordings = self.patterns.by_macro[step.form.name]
        readings: list[tuple[Match, int | None]] = []
        for pattern in wordings:
            match = self.match(pattern, lead.body, step)
            if match.is_full and not match.first_wrong and self._ends_line(match.end):
                return match.end
            readings.append((match, None))
        for pattern in self.patterns.rivals[step.form.name]:
            if may_replace(self.grammar.forms[pattern.macro], step):
                match = self.match(pattern, lead.body, step)
                if match.state != State.FAILED and not match.first_wrong:
                    readings.append((match, None))
                    continue
            shared = pattern.shared_with(wordings[0])
            readings.append((self.match(pattern, lead.body, step, shared), shared))
        for match, parting in readings:
            if match.state == State.OPEN and parting is None and not match.first_wrong:
                return self.verdict("incomplete", slot=match.slot)
        # The reading that explains the most text; of equals, the right one.
        match, parting = max(
            readings, key=lambda r: (r[0].state > 0, r[0].end, not r[0].first_wrong, r[1] is None)
        )
        if wrong := match.first_wrong:
            # "1" for "0 + 1 = 1" may be the right result without its working.
            found = self.text[wrong.value.start : wrong.value.end]
            bare = match.state == State.COMPLETE and wrong.element + 1 == parting
            if bare and found == str(step.values[step.form.slots[-1].name]):
                return self.verdict("off_template")
            verdict = self.wrong_value(step, match, wrong, lead)
            return verdict or (self.verdict("off_template") if match.anchors > 1 else None)
        if parting is None and (match.is_full or self._only_drops_last_words(match)):
            return match.end
        if parting is not None and (verdict := self._wrong_variant(step, match, parting, lead)):
            return verdict
        if any(other.state == State.OPEN for other, _ in readings):
            return self.verdict("incomplete", doomed=lead.new_line or match.anchors > 0)
        return None

    def _only_drops_last_words(self, match: Match) -> bool:
        """Other words in place of a step's last ones may mean something else: "tails down"."""
        if match.state != State.COMPLETE or match.pattern.reworded:
            return False
        following = read_lead(self.text, match.end)
        return following.new_line or following.cut or following.number is not None

    def _ends_line(self, at: int) -> bool:
        line, ended, _ = self.text[at : at + 12].partition("\n")
        return bool(ended) and not line.strip(_CLOSERS)

    def _wrong_variant(
        self, step: TracedStep, match: Match, parting: int, lead: Lead
    ) -> Verdict | None:
        beyond = match.reached - parting
        begun = beyond > 0 or any(filled.element >= parting for filled in match.filled)
        certain = (
            match.is_full
            or (match.state == State.OPEN and begun and match.anchors > 0)
            or (beyond > 3 and any(filled.element >= parting for filled in match.filled))
        )
        if not certain:
            return None
        rest = rest_of_sentence(self.text, match.end)
        self.reach = max(self.reach, match.end + len(rest))
        if step.form.slots and arrives_at(rest, step.values[step.form.slots[-1].name]):
            return self.verdict("off_template")
        # The span takes in a number that both variants go on from: "4 + 1 = 5" against "4".
        template = self.patterns.by_macro[step.form.name][0]
        while parting and (
            parting in (len(template.elements), len(match.pattern.elements))
            or match.pattern.continues_a_sum(parting)
            or template.continues_a_sum(parting)
        ):
            parting -= 1
        start = _start_of(match.pattern, parting, self.text, lead.body, step)
        gold = step.text.translate(lexicon.PLAIN)
        gold_start = _start_of(template, parting, gold, _body_of(gold), step)
        expected = step.text[gold_start:].removesuffix(".")
        found = self.text[start : match.end]
        end = match.end + (
            found.count("(") > found.count(")") and self.text.startswith(")", match.end)
        )
        return self._error(step, VARIANT, (start, end), expected, slot=match.slot)

    def _any_of(self, stages: list[int], lead: Lead) -> Match:
        patterns = [pattern for stage in stages for pattern in self.patterns.by_stage[stage]]
        return max((self.match(p, lead.body, None) for p in patterns), key=Match.rank)

    def early_end(self, index: int, lead: Lead) -> Verdict | None:
        """Read the text, where hop `index` is due, as what follows the hops."""
        step = self.problem.trace[index]
        after = next(s for s in self.problem.trace[index:] if not self.is_hop(s))
        match = self._any_of(sorted({after.stage, len(self.grammar.stages) - 1}), lead)
        stated = any(filled.value.whole for filled in match.filled) and match.anchors > 1
        if stated or match.is_full or (match.state == State.OPEN and match.anchors > 3):
            return self._error(step, LESS_HOPS, (lead.body, match.end), step.text)
        if match.state == State.OPEN:
            return self.verdict("incomplete", doomed=lead.new_line)
        return None

    def early_answer(self, index: int, at: int, lead: Lead) -> Verdict | None:
        step = self.problem.trace[index]
        conclusion = read_conclusion(self.problem, self.text, at)
        self.reach = max(self.reach, conclusion.end)
        if not conclusion.stated or not conclusion.direct:
            return None
        span = lead.body, max(lead.body + 1, conclusion.stated[0].end)
        if self._may_be_reworded(index, at, conclusion.stated[0]):
            return None
        return self._error(step, LESS_HOPS, span, step.text)

    def _may_be_reworded(self, index: int, at: int, answer: Stated) -> bool:
        """Whether a sentence that sounds like a conclusion may be hop `index` in other words."""
        before, step, after = self.problem.trace[index - 1 : index + 2]
        limit = min(len(self.text), answer.end + lexicon.LONG_SENTENCE)
        ending = lexicon.SENTENCE_BREAK.search(self.text, answer.end, limit)
        end = ending.start() if ending else limit
        following = read_lead(self.text, end)
        self.reach = max(self.reach, following.body)
        new = [value for value in step.values.values() if value not in before.values.values()]
        body = read_lead(self.text, at).body
        sentence = self.text[body:end]
        if declares := _DECLARES.search(self.text, at, end):  # a right answer alone shows no step
            sentence = f"{self.text[body : answer.start]} {self.text[answer.end : end]}"
        if lexicon.mentions(sentence, new):
            return True
        if following.cut or lexicon.NEW_PROBLEM.match(self.text, following.body):
            return False
        if not declares and lexicon.mentions(sentence, step.values.values()):
            return True  # the hop changes nothing, and the text goes on
        return self._any_of([after.stage], following).is_full

    def extra_hop(self, index: int, lead: Lead) -> Verdict | None:
        """Read the text, where the hops are over, as one more."""
        step = self.problem.trace[index]
        stages = [i for i, stage in enumerate(self.grammar.stages) if stage.is_hop]
        match = self._any_of(stages[-1:], lead)
        labelled = lead.number is not None
        shown = match.anchors + len(match.filled) if match.anchors and match.filled else 0
        if shown and not match.is_full and self._sums_up(match):
            return None
        if match.state == State.COMPLETE or shown > (2 if labelled else 5):
            span = lead.body if step.form.numbered else lead.start, match.end
            return self._error(step, MORE_HOPS, span, step.text, slot=match.slot)
        if match.state == State.OPEN and labelled:
            return self.verdict("incomplete", doomed=True, slot=match.slot)
        return None

    def _sums_up(self, match: Match) -> bool:
        """Whether a hop's first words only lead into the question again, or into its answer."""
        last = match.filled[-1]
        if match.state == State.FAILED and not lexicon.SENTENCE_CLOSE.match(self.text, match.end):
            return True
        restated = any(
            " " in self.text[filled.value.start : filled.value.end]
            for filled in match.filled
            if filled.slot.kind.name == "word"
        )
        answer = normalised(self.problem, self.problem.answer)
        return (
            restated and not last.value.open and answer_in(self.problem, last, self.text) == answer
        )

    def is_hop(self, step: TracedStep) -> bool:
        return self.grammar.stages[step.stage].is_hop

    def conclusion(self, lead: Lead) -> Verdict | None:
        """Read the text as the template's conclusion."""
        step = self.problem.trace[-1]
        matches = [self.match(p, lead.body, step) for p in self.patterns.by_stage[-1]]
        match = max(matches, key=Match.rank)
        if (wrong := match.first_wrong) and wrong.anchors:
            verdict = self.wrong_value(step, match, wrong, lead)
            vague = wrong.slot.kind.name in ("word", "name", "words")
            return verdict or (None if vague else self.verdict("off_template"))
        if match.state == State.FAILED or match.first_wrong:
            return None
        answers = [filled.value for filled in match.filled if filled.slot.name == ANSWER]
        if answers and all(filled.value.whole for filled in match.filled):
            return self.verdict("correct", slot=match.slot)
        return self.verdict("incomplete", slot=match.slot)

    def reworded_conclusion(self, at: int) -> Verdict:
        step = self.problem.trace[-1]
        conclusion = read_conclusion(self.problem, self.text, at)
        self.reach = max(self.reach, conclusion.end)
        if conclusion.after_work or (not conclusion.stated and conclusion.end < len(self.text)):
            return self.verdict("off_template")
        if not conclusion.stated:
            return self.verdict("incomplete")
        answer = [item.value for item in conclusion.stated if item.slot == ANSWER][-1]
        if answer.endswith(f" {normalised(self.problem, self.problem.answer)}"):
            return self.verdict("off_template")  # the words before it may be no part of it
        for item in conclusion.stated:
            if item.wrong:
                span = item.start, item.end
                return self._error(step, item.slot, span, step.values[item.slot], answer=answer)
        return self.verdict("correct", answer=answer)


def _how_far_right(match: Match) -> tuple[bool, int, tuple[int, int, int]]:
    wrong = match.first_wrong
    is_right = not wrong and match.state != State.FAILED
    return is_right, wrong.value.start if wrong else match.end, match.rank()


def _body_of(text: str) -> int:
    return read_lead(text, 0).body


def _start_of(pattern: Pattern, index: int, text: str, body: int, step: TracedStep) -> int:
    """Where a pattern's element begins, in a text known to match that far."""
    if not index:
        return body
    head = Pattern(pattern.macro, pattern.elements[:index], index)
    return lexicon.skip(
        pattern.elements[index].gap, text, match_step(head, text, body, step.values).end
    )
