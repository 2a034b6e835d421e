"""A whole response's first error and final answer."""

import re
from dataclasses import dataclass, field, replace
from itertools import islice

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.answers_text import revision
from lm_eval_tcr.alignment.claims.reader import Reading, read_claims
from lm_eval_tcr.alignment.conclusions import normalised, stated_answer, template_answers
from lm_eval_tcr.alignment.reader import Reader
from lm_eval_tcr.alignment.restarts import restart
from lm_eval_tcr.alignment.sources import with_source
from lm_eval_tcr.alignment.thinking import visible_start
from lm_eval_tcr.alignment.verdict import FirstError, Status, checked_reader
from lm_eval_tcr.problems import Problem

_LIST_ITEM = re.compile(
    r"^[ #*]{0,8}(?:step \d{1,5}|\d{1,5}[.)] |[-*\u2022=] |\| ?\w)", re.I | re.M
)
_EQUATION = re.compile(r"(?<![\d,])(\d[\d,]{0,40}(?: ?[-+*x] ?\d[\d,]{0,40}){1,1000}) ?= ?-?\d")
_BARE_SUM = str.maketrans("x", "*", " ,")
_SENTENCE = re.compile(r"[^\W\d_]{1,30} [^\W\d_]{1,30}[^\n.!?]{0,400}")
_NOT_REASONING = re.compile(
    r"\b(?:let'?s|let (?:us|me)|(?:we|i)(?:'ll| will| can| need)|answer|hope|happy to|help"
    r"|step.by.step|therefore|thus|hence)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Alignment:
    status: Status
    error: FirstError | None
    answer: str | None
    answer_correct: bool
    has_steps: bool  # False only for an answer that is given with no reasoning at all
    hops_right: int = field(default=0, compare=False)  # by the template, before it was left
    # Which one gave the status: "template", "claims", or None if neither could.
    reader: str | None = field(default=None, compare=False)
    retracted: FirstError | None = field(default=None, compare=False)  # the first one taken back


def _shows_reasoning(question: str, response: str) -> bool:
    """Whether text outside the template does more than restate the question and answer it."""
    text = response.translate(lexicon.PLAIN)
    asked = lexicon.letters_of(question)
    posed = question.translate(lexicon.PLAIN).translate(_BARE_SUM)
    if len(_LIST_ITEM.findall(text)) > 1:
        return True
    for line in text.split("\n"):
        sums = _EQUATION.finditer(line, 0, 2000) if "=" in line else ()
        if any(found[1].translate(_BARE_SUM) + "=" not in posed for found in sums):
            return True
        if line.count("=") > 1 and lexicon.letters_of(line) not in asked:
            return True
    sentences = {
        lexicon.letters_of(sentence)
        for sentence in _SENTENCE.findall(text, 0, 20_000)
        if not _NOT_REASONING.search(sentence)
    }
    added = sum(sentence not in asked for sentence in sentences)
    # Where no sentence is marked as the answer, one of them is it.
    return added > (0 if re.search(r"\b(?:therefore|thus|hence)\b", text, re.I) else 1)


def _final_answer(
    problem: Problem, response: str, start: int | None, end: int | None = None
) -> str | None:
    concluded: list[str] = []
    if start is not None:
        text = response[:end].translate(lexicon.PLAIN)
        # After a recited example, the first conclusion is not this problem's.
        if not lexicon.NEW_PROBLEM.match(text, lexicon.skip(lexicon.LEAD_GAP, text, start)):
            concluded += islice(template_answers(problem, text, start), 1)
    if concluded:
        return concluded[0]
    return stated_answer(problem, response)


def align(problem: Problem, response: str, reader: str = "any") -> Alignment:
    """The first error of a response, by the template's reader and then by its claims.

    With `reader="template"`, a response in other words is `off_template`.
    """
    response = response[: restart(problem.family.grammar, response)]
    strict = _by_template(problem, response)
    has_thinking = visible_start(response) != 0
    if checked_reader(reader) == "template" or (strict.status == "correct" and not has_thinking):
        return strict
    target = normalised(problem, problem.answer) or problem.answer
    reading = read_claims(
        problem.family, problem.question, problem.facts, target, response, strict.answer
    )
    if strict.status == "correct":  # A right solution takes back any slip in the thinking.
        slips = [e for e in (reading.retracted, reading.error) if e and _is_thought(e, response)]
        return replace(strict, retracted=min(slips, key=lambda e: e.start, default=None))
    if not _overrules(reading, strict, response):
        return replace(strict, retracted=reading.retracted)
    status, error, retracted, *_ = reading
    error = error and with_source(problem, error)
    return replace(strict, status=status, error=error, reader="claims", retracted=retracted)


def _is_thought(error: FirstError, response: str) -> bool:
    start = visible_start(response)
    return start is None or error.end <= start


def _overrules(reading: Reading, strict: Alignment, response: str) -> bool:
    if reading.error and _is_thought(reading.error, response):
        return True
    if strict.error:
        return reading.excuses(strict.error)
    if strict.status == "incomplete" and (strict.hops_right or reading.status == "incomplete"):
        return False  # It keeps to the template as far as it goes.
    return reading.status != "off_template"


def _by_template(problem: Problem, response: str) -> Alignment:
    """Read a response against the solver's trace.

    Besides markup and the way a number or a list is written, these are not errors:
    - articles, and "Then," or "Next," before a step that doesn't start with a name;
    - leaving out the starting point, a heading with no value in it, a step's last fixed words, or
      a link that only names a variable again, as in "hr = 49 + 4" for "hr = hr + 4 = 49 + 4";
    - the template's `rewordings`, and a remark with no number in it at the end of a step's line;
    - a conclusion in other words, within 800 characters of the last step;
    - a retraction after the conclusion, which changes the answer but not the status.

    A wrong value counts only once the text around it shows that it stands in that slot. A right
    step put another way, such as "65 + (-25)", is `off_template`. So is a response with no step,
    unless it is empty, begins the template or announces steps: then it is `incomplete`.
    """
    reader = Reader(problem).feed(response)
    visible = reader._visible
    verdict = visible.reading.verdict
    target = normalised(problem, problem.answer)
    if verdict.status == "correct":
        answer = target
    else:
        start = None if visible.thinking else visible.start
        answer = verdict.answer or _final_answer(problem, response, start, visible.end)
    if not visible.thinking and (revised := revision(response[visible.start : visible.end])):
        rest, retracts = revised
        later = response[visible.end :] if visible.end else ""
        answer = _final_answer(problem, rest + later, 0, len(rest)) or (
            None if retracts else answer
        )
    if problem.yes_means:  # the reply may follow the template's conclusion, and contradict it
        answer = stated_answer(problem, response) or answer
    has_steps = (
        answer is None or visible.reading.begun or _shows_reasoning(problem.question, response)
    )
    correct = answer is not None and answer == target
    hops_right = problem.trace[verdict.steps - 1].hop if verdict.steps else 0
    spoke = None if reader.status == "off_template" else "template"
    return Alignment(reader.status, reader.error, answer, correct, has_steps, hops_right, spoke)
