"""Finding the values that a conclusion states, when its words aren't the template's."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.answers import normalise_answer, read_answer
from lm_eval_tcr.alignment.answers_yes_no import with_choices
from lm_eval_tcr.alignment.matching import Filled, State, match_step, read_lead
from lm_eval_tcr.alignment.patterns import patterns_of
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.grammar import ANSWER

WINDOW = 800  # a conclusion must be stated this soon after the last step, its answer aside
_MAX_SENTENCES = 12
_SENTENCE = re.compile(r"(?:[^\n.!?]|[.!?](?![ \n]|\Z))*(?:[.!?]|\n|\Z)")
_CLOSING_MARKUP = re.compile(r"(?:\s{0,8}(?:\\[\])]|\$\$(?=\s|\Z)|</answer>)){0,3}")
_WORD_START = re.compile(r"(?<![^\W_])[^\W_]|-(?=\d)")
_WORK = re.compile(r"\d[ )]*(?:[-+*x]|\\times)[ (]*-?\d[\d,]*[ )]*= *-?\d")
_CUE = re.compile(
    r"\b(?:therefore|thus|hence|so(?! far)|final(?:ly)?|answer|conclusion|boxed"
    r"|after (?:all|going))\b",
    re.IGNORECASE,
)
_CONTINUES = re.compile(
    r"[\W_]{0,20}(?:therefore|thus|hence|so|(?:the )?(?:final )?answer|boxed)\b", re.IGNORECASE
)
_NUMBERS = re.compile(f"{lexicon.GROUPED_NUMBER.pattern}|{lexicon.PLAIN_NUMBER.pattern}|[a-z-]+")
_LETTERS = re.compile(rf"(?<='){lexicon.SPELLED_WORD.pattern}|[^\W_]+")
_NEW_PROBLEM = re.compile(rf"\n[ #*]{{0,8}}{lexicon.NEW_PROBLEM.pattern}", re.IGNORECASE)


class Stated(NamedTuple):
    slot: str
    start: int
    end: int
    value: str
    wrong: bool


class Conclusion(NamedTuple):
    stated: list[Stated]
    direct: bool  # it comes at once, and says that it concludes
    after_work: bool  # steps in another format come before it
    end: int


def is_work(text: str) -> bool:
    return _WORK.search(text) is not None


@lru_cache(maxsize=256)
def stated_answer(problem: Problem, text: str) -> str | None:
    family, text = problem.family, with_choices(problem, text)
    return read_answer(text, family.answer_kind, family.answer_choices, question=problem.question)


def normalised(problem: Problem, text: str) -> str | None:
    if problem.family.answer_kind == "letters":
        text = f'"{text}"'  # it is known to be one value, however its letters are grouped
    text = with_choices(problem, text)
    return normalise_answer(text, problem.family.answer_kind, problem.family.answer_choices)


def answer_in(problem: Problem, filled: Filled, text: str) -> str | None:
    written = text[filled.value.start : filled.value.end]
    meant = {lexicon.words_of(k): v for k, v in filled.slot.kind.spellings.items()}
    return normalised(problem, meant.get(lexicon.words_of(written), written))


def _locate(
    problem: Problem, answer: str, text: str, start: int, end: int
) -> tuple[int, int] | None:
    kind = problem.family.answer_kind
    if kind in ("choice", "text"):
        stem = answer.removesuffix("s") if kind == "choice" else answer
        words = "[- ]?".join(map(re.escape, lexicon.split_words(stem)))
        replies = "|yes|no" if problem.yes_means else ""
        pattern = re.compile(rf"(?<![^\W_])(?:{words}s?{replies})(?![^\W_])", re.IGNORECASE)
    else:
        pattern = _NUMBERS if kind == "integer" else _LETTERS
    found = reversed(list(pattern.finditer(text, start, end)))
    return next((m.span() for m in found if normalised(problem, m[0]) == answer), None)


def _by_clause(problem: Problem, text: str, start: int, end: int) -> list[Stated]:
    """Values that the template's own words lead up to, anywhere in a sentence."""
    last = problem.trace[-1]
    taxonomy = problem.family.taxonomy
    stated: dict[int, Stated] = {}
    for word in _WORD_START.finditer(text, start, end):
        for clause in patterns_of(problem.family.grammar).clauses[last.form.name]:
            match = match_step(clause, text, word.start(), last.values)
            whole = match.filled and match.filled[-1].element == clause.last_slot
            if match.state == State.FAILED or not whole or match.end > end:
                continue
            for filled in match.filled:
                name, value = filled.slot.name, filled.value
                # Any word would fit a slot of words, so those count only before a full stop.
                vague = filled.slot.kind.name in ("word", "name", "words")
                if vague and not lexicon.SENTENCE_CLOSE.match(text, value.end):
                    continue
                if filled.slot.kind.choices and lexicon.TURNED_OVER.match(text, value.end):
                    continue
                if value.whole and taxonomy.type_of(last.form.name, name):
                    answer = (name == ANSWER and answer_in(problem, filled, text)) or ""
                    stated[value.end] = stated.get(value.end) or Stated(
                        name, value.start, value.end, answer, value.wrong
                    )
    return sorted(stated.values(), key=lambda item: item.start)


def _in_sentence(problem: Problem, text: str, context: int, start: int, end: int) -> list[Stated]:
    stated = _by_clause(problem, text, start, end)
    answer = stated_answer(problem, text[context:end])
    if answer is None or any(item.value == answer for item in stated):
        return stated
    span = _locate(problem, answer, text, context, end)
    right = normalised(problem, problem.answer) or ""
    if span and span[1] == len(text) and right != answer and right.startswith(answer):
        return stated  # cut off on its way to the right answer
    if span or answer == right:
        stated.append(Stated(ANSWER, *(span or (start, end)), answer, answer != right))
    return sorted(stated, key=lambda item: item.start)


def _sentences(text: str, at: int, limit: int) -> Iterator[tuple[int, int, bool, bool]]:
    """Each sentence's span, whether it has a label, and whether it opens a paragraph."""
    for _ in range(_MAX_SENTENCES):
        lead = read_lead(text, at)
        if lead.body >= limit or lexicon.NEW_PROBLEM.match(text, lead.body):
            return
        # Markup before the first word, such as a box, may be what marks the answer.
        start = lead.body if lead.number else max(at, text.rfind("\n", at, lead.body) + 1)
        sentence = _SENTENCE.match(text, lead.body, limit)
        end = lexicon.skip(_CLOSING_MARKUP, text, sentence.end()) if sentence else limit
        if limit <= end and limit < len(text):
            return
        labelled = lead.number is not None and lead.body < len(text.rstrip())
        blank_line = text.count("\n", max(at - 1, 0), lead.start) > 1
        yield start, end, labelled, blank_line
        at = end


def read_conclusion(problem: Problem, text: str, at: int) -> Conclusion:
    """Read from the end of a step to the end of the first paragraph that states an answer.

    A paragraph that follows at once with "Therefore" or the like is still part of it.
    """
    limit = min(len(text), at + WINDOW + 2 * len(problem.answer))
    stated: list[Stated] = []
    in_passing: list[Stated] = []  # counts only if nothing plainer follows
    direct = after_work = False
    context, prose = None, 0
    for start, end, labelled, blank_line in _sentences(text, at, limit):
        # A heading or a colon leaves its value to the next line.
        context = start if context is None else context
        whole = text[context:end]
        concludes = _CUE.search(whole) is not None
        if any(item.slot == ANSWER for item in stated):
            direct = direct and not labelled
            if labelled or (blank_line and not _CONTINUES.match(whole)):
                break
            if concludes:
                stated += _in_sentence(problem, text, context, start, end)
        elif found := _in_sentence(problem, text, context, start, end):
            if concludes or _by_clause(problem, text, start, end):
                stated += found
                direct = concludes and not prose and not is_work(whole)
            else:
                in_passing = in_passing or found
            context = None
        elif is_work(text[start:end]) or (labelled and not concludes):
            if in_passing:
                break
            after_work = True
        if whole.rstrip().endswith((".", "!", "?")):
            context, prose = None, prose + 1
    if not any(item.slot == ANSWER for item in stated):
        stated = in_passing if any(item.slot == ANSWER for item in in_passing) else []
    return Conclusion(stated, direct and not after_work, after_work, limit)


def template_answers(problem: Problem, text: str, at: int) -> Iterator[str]:
    """The answer of each conclusion in the template's words, up to an invented next problem."""
    if heading := _NEW_PROBLEM.search(text, at):
        text = text[: heading.start() + 1]
    patterns = patterns_of(problem.family.grammar).by_stage[-1]
    starts = [at, *(found.end() for found in lexicon.SENTENCE_BREAK.finditer(text, at))]
    read_to = 0
    for start in starts:
        if start < read_to:
            continue
        body = read_to = lexicon.skip(lexicon.LEAD_GAP, text, start)
        for pattern in patterns:
            match = match_step(pattern, text, body, {})
            if match.state == State.FAILED or not match.filled or not match.anchors:
                continue
            last = match.filled[-1]
            is_last = last.element == pattern.last_slot and last.value.whole
            vague = last.slot.kind.name in ("word", "name", "words") and not (
                match.reached > last.element + 1 or lexicon.SENTENCE_CLOSE.match(text, match.end)
            )
            turned = last.slot.kind.choices and lexicon.TURNED_OVER.match(text, last.value.end)
            if is_last and not vague and not turned:
                filled = [f for f in match.filled if f.slot.name == ANSWER]
                if filled and (answer := answer_in(problem, filled[-1], text)):
                    read_to = match.end
                    yield answer
                    break
