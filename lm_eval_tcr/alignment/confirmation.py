"""Whether a value that differs from the solver's is an error, or a right step put another way.

It is no error if the step's right values are all still there: in another order, further on in a
sentence that has left the template's words, or behind a word that only stands in for one.
"""

import re
from itertools import pairwise

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.matching import Filled, Match, State
from lm_eval_tcr.alignment.patterns import patterns_of
from lm_eval_tcr.alignment.sums import Sum, is_rearranged, sum_around
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.grammar import Form
from lm_eval_tcr.problems.trace import TracedStep

_MORE_LETTERS = re.compile(r"' ?(?:[+,=]|[a-z ]{2,12})? ?'")
_STAND_IN = re.compile(
    r"s?he|they|them|it|we|you|(?:some|no)(?:one|body)|this|that|these|those"
    r"|ha(?:s|ve|d)|gets|now|more|of|with"
)
_SENTENCE_END = (
    r"[.!?][*')]{0,3} |(?i:step) \d"
    r"|\\[\])](?! [a-z]| ?->)"  # a formula ends, and nothing goes on from it
    r"|\) {1,3}(?:\d{1,5}\. |[A-Z])"  # an aside ends, and the next step shares its line
)
_REST_OF_SENTENCE = re.compile(rf"(?:(?!{_SENTENCE_END}).){{0,400}}")
_THOUSANDS = re.compile(r"(?<=\d)(?:,|\{,\}|\\,)(?=\d{3}(?!\d))")
_JOINER = r"(?:\W|\b(?:and|then)\b){1,10}"


def _says_the_same(match: Match, wrong: Filled, text: str) -> bool:
    """Whether a value that differs from the solver's may be a right step, put another way."""
    kind, value = wrong.slot.kind.name, wrong.value
    found, expected = text[value.start : value.end].lower(), str(value.expected).lower()
    if _adds_the_negative(match, wrong, text):
        return True
    if kind in ("name", "words"):
        joined = _JOINER.join(map(re.escape, expected.split()))
        rest = text[value.start : value.start + lexicon.LONG_SENTENCE]
        if match.pattern.elements[wrong.element].bracketed:  # a further item is wrong
            return bool(re.match(rf"{joined}\W{{0,2}}[\]}}]", rest, re.I))
        return (
            f" {expected} " in f" {found} "  # "Then Daniel", "red apples"
            or (" " in expected and bool(re.match(rf"{joined}\b", rest, re.I)))
        )
    if kind in ("word", "symbols"):  # a variable's value in place of its name
        return found.lstrip("-").isdigit() and expected.isidentifier()
    if kind == "choice":  # other last words may turn it round: "heads down"
        last = wrong.element == match.pattern.last_slot and match.state == State.COMPLETE
        return last and not match.is_full and not lexicon.SENTENCE_CLOSE.match(text, value.end)
    return kind == "integer" and _is_scaled(match, wrong, text)


def _written(filled: Filled, text: str) -> str:
    found = text[filled.value.start : filled.value.end]
    return lexicon.number_of(found) if filled.slot.kind.name == "integer" else found


def rest_of_sentence(text: str, at: int) -> str:
    return text[at : lexicon.skip(_REST_OF_SENTENCE, text, at)]


def arrives_at(rest: str, right: object) -> bool:
    """Whether words that the template doesn't account for hold the right value: "0 -> 1"."""
    return lexicon.mentions(_THOUSANDS.sub("", rest), [right]) or f"'{right}'" in rest


def stands_in(problem: Problem, found: str) -> bool:
    """Whether words name no value of their own, as "it", "has" and the template's own nouns."""
    fixed = patterns_of(problem.family.grammar).words
    words = found.lower().split()
    return all(_STAND_IN.fullmatch(w) or w.removesuffix("s") in fixed for w in words) and not any(
        str(value).lower() == found.lower()
        for step in problem.trace
        for value in step.values.values()
    )


def may_replace(form: Form, step: TracedStep) -> bool:
    """Whether a shorter variant ends in the step's own result, as where a floor stops a fall."""
    if not 0 < len(form.slots) < len(step.form.slots):
        return False
    theirs, ours = form.slots[-1].name, step.form.slots[-1].name
    return theirs != ours and step.values.get(theirs) == step.values[ours]


def _meant_sum(step: TracedStep, match: Match, wrong: Filled) -> Sum | None:
    """The solver's sum around the slot that holds the wrong value."""
    spans, at = [], 0
    for piece, slot in step.pieces():
        if slot == wrong.slot:
            spans.append((at, at + len(piece)))
        at += len(piece)
    nth = sum(f.slot == wrong.slot and f.element < wrong.element for f in match.filled)
    gold = step.text.translate(lexicon.PLAIN)
    return sum_around(gold, 0, *spans[nth]) if nth < len(spans) else None


def _commutes(problem: Problem, step: TracedStep, match: Match, wrong: Filled, text: str) -> bool:
    """Whether two values have changed places, and a sum, a product or an "and" joins them."""
    known = f"{problem.question} {step.text} "
    for other in match.filled:
        first, second = str(wrong.value.expected), str(other.value.expected)
        exchanged = (_written(other, text), _written(wrong, text)) == (first, second)
        if exchanged and other.element > wrong.element:
            joined = rf"(?<![\w-]){re.escape(first)} [+*] {re.escape(second)}(?!\w)"
            between = text[wrong.value.end : other.value.start].strip(" ")
            if between in ("+", "*", "and") or re.search(joined, known):
                return True
    return False


def _only_refers(problem: Problem, match: Match, wrong: Filled, text: str) -> bool:
    """Whether words speak of a value and don't give one. Quotes show that they give one."""
    quoted = [filled for filled in match.filled if text.endswith("'", 0, filled.value.start)]
    if wrong in quoted:
        return False
    found = text[wrong.value.start : wrong.value.end]
    is_label = found.lstrip("#").isdigit() and not str(wrong.value.expected).isdigit()
    lacks_quotes = match.pattern.elements[wrong.element].before.endswith("'")
    return (lacks_quotes and (is_label or bool(quoted))) or stands_in(problem, found)


def is_reworded(
    problem: Problem, step: TracedStep, match: Match, wrong: Filled, text: str, body: int
) -> tuple[bool, int]:
    """Whether the right value is there in another way, and how far the reading had to look."""
    value = wrong.value
    if _commutes(problem, step, match, wrong, text):
        return True, match.end
    if match.state == State.OPEN:
        return False, match.end
    rest = rest_of_sentence(text, match.end)
    reach = match.end + len(rest)
    if not wrong.slot.separator and arrives_at(rest, value.expected):
        return True, reach
    if wrong.slot.parts:
        return stands_in(problem, text[value.start : value.end]), reach
    if wrong.slot.kind.name in ("word", "name", "words", "symbols"):
        return _only_refers(problem, match, wrong, text), reach
    result = step.values[step.form.slots[-1].name]
    if wrong.slot.kind.name == "integer" and arrives_at(rest, result):
        return True, reach  # other working: "53 + 30 = 83, 83 + 7 = 90"
    meant = _meant_sum(step, match, wrong)
    if meant and (written := sum_around(text, body, value.start, value.end)):
        return is_rearranged(written, meant), max(reach, written.end)
    return False, reach


def _adds_the_negative(match: Match, wrong: Filled, text: str) -> bool:
    """Whether an operation and the sign of its number are both turned round: "Add -25"."""
    return len(wrong.slot.kind.choices) == 2 and any(
        other.element == wrong.element + 1 and _written(other, text) == f"-{other.value.expected}"
        for other in match.filled
    )


def _is_scaled(match: Match, wrong: Filled, text: str) -> bool:
    """Whether a factor and its product have the same zeros added: "7 * 80 = 560" for 7 * 8."""
    zeros = _written(wrong, text).removeprefix(str(wrong.value.expected))
    return set(zeros) == {"0"} and any(
        factor.value.expected == wrong.value.expected
        and _written(factor, text) == _written(wrong, text)
        and "*" in match.pattern.elements[factor.element].before
        and _written(product, text) == f"{product.value.expected}{zeros}"
        for factor, product in pairwise(match.filled)
    )


def is_confirmed(match: Match, wrong: Filled, text: str) -> bool:
    """Whether the text around a wrong value shows that it really stands in that slot."""
    element, value = match.pattern.elements[wrong.element], wrong.value
    if _says_the_same(match, wrong, text):
        return False
    if match.anchors > wrong.anchors:
        return True
    closed = lexicon.SENTENCE_CLOSE.match(text, value.end) is not None
    if wrong.slot.kind.name == "word" and not closed:
        return text[value.end : value.end + 1] == "'" and not _MORE_LETTERS.match(text, value.end)
    if match.state != State.FAILED:
        return wrong.anchors > 0
    return closed and wrong.anchors > 1 and (element.ends_sentence or bool(element.spellings))
