"""Weighs each sentence of a response as a statement of its answer."""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from lm_eval_tcr.alignment import answers_cues as cues
from lm_eval_tcr.alignment.answers_text import (
    Sentence,
    split_sentences,
    without_markup,
    without_open_markup,
)
from lm_eval_tcr.alignment.answers_values import Choices, Letters, Values, Words

_ENCLOSED = (
    re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"<(?:final_)?answer>((?:[^<]|</?b>)*)(?:</?(?:final_)?answer>?|(?<=\n)\Z)"),
)
# A prompt may end in the opening tag, which leaves the response with the closing one alone.
_CLOSED_ONLY = re.compile(r"^([^<\n]*)\s{0,4}</answer>", re.M)
_HASHES = re.compile(r"(?<!#)####([^#\n]*)$", re.M)
# Stands for an enclosed value once it has been read; the digits index a list of those values.
_MARK = re.compile("\ue000(\\d+)\ue001")


class _Force(IntEnum):
    """How plainly a sentence says that its value is the answer."""

    OUTCOME = 1  # "The total is 52."
    CONCLUSION = 2  # "Therefore, the total is 52."
    DECLARATION = 3  # "The answer is 52.", a box, a tag


class _Statement(NamedTuple):
    force: _Force
    position: int
    value: str


class Search:
    """One stretch of lower-case text, searched for its strongest and latest statement."""

    def __init__(self, text: str, values: Values, question: str) -> None:
        self.values = Letters(question) if isinstance(values, Letters) else values
        self.enclosed: list[str] = []
        self.expression = max(cues.ARITHMETIC.findall(question), key=len, default="").replace(
            " ", ""
        )
        self.operands = set(cues.DIGITS.findall(self.expression))
        text = text.replace("\ue000", "")
        for pattern in _ENCLOSED:
            text = pattern.sub(self._mark_enclosed, text)
        text = _CLOSED_ONLY.sub(self._mark_enclosed, text)
        text = _HASHES.sub(self._mark_hashes, without_open_markup(text))
        self.sentences = split_sentences(without_markup(text))
        if len(self.sentences) > 1 and self.sentences[0].text in ("answer:", "a:"):
            del self.sentences[0]

    def answer(self) -> str | None:
        statements = list(self._statements())
        if len(statements) > 1 and self._repeats_and_stops(*statements[-2:]):
            statements.pop()
        return max(statements).value if statements else None

    def _mark(self, value: str) -> str:
        self.enclosed.append(value)
        return f"\ue000{len(self.enclosed) - 1}\ue001"

    def _mark_enclosed(self, found: re.Match[str]) -> str:
        inner = without_markup(re.sub(r"\\boxed|[{}]", "", found[1])).strip()
        if _MARK.search(inner):
            return inner
        last_line = inner.rpartition("\n")[2]
        if last_line in ("answer here", "your answer", "your answer here", "answer"):
            return ""
        value = (
            self.values.alone(last_line)
            or self._value(f": {last_line}", announced=True)
            or self.values.alone(f'"{last_line}"')  # a box holds one value, as quotes do
        )
        return inner if value is None else self._mark(value)

    def _mark_hashes(self, found: re.Match[str]) -> str:
        # Before a word, four hashes are a Markdown heading.
        value = (
            self.values.alone(without_markup(found[1])) if cues.DIGITS.search(found[1]) else None
        )
        return found[0] if value is None or isinstance(self.values, Words) else self._mark(value)

    def _statements(self) -> Iterator[_Statement]:
        last_work = max((i for i, s in enumerate(self.sentences) if "=" in s.text), default=-1)
        seen: dict[str, str] = {}
        weak: dict[str, _Statement | None] = {}
        for position, sentence in enumerate(self.sentences):
            statement = self._statement(position, sentence)
            if statement is None:
                continue
            is_step = self._is_a_step(statement, last_work)
            if statement.force == _Force.DECLARATION:
                if not is_step:
                    yield statement
                continue
            # The same words around another value are a running result, not a conclusion.
            shape = cues.DIGITS.sub("", sentence.text.replace(statement.value, "")).strip(".")
            recurs = seen.setdefault(shape, statement.value) != statement.value
            if recurs:
                seen[shape] = ""
            weak[shape] = None if is_step or recurs else statement
        yield from filter(None, weak.values())

    def _statement(self, position: int, sentence: Sentence) -> _Statement | None:
        text = sentence.text
        if sentence.label is not None and not self._may_conclude_a_list(sentence):
            return None
        aside = cues.NOT_A_CLAIM.match(text) or text.endswith("?")
        if marks := _MARK.findall(text):
            force = _Force.OUTCOME if aside else _Force.DECLARATION
            return _Statement(force, position, self.enclosed[int(marks[-1])])
        if value := self._on_its_own(position, sentence):
            return _Statement(_Force.OUTCOME, position, value)
        if aside:
            return None
        if value := self._declared(position, text):
            supposed = "would be" in text and (" if " in text or not cues.CONCLUDES.match(text))
            return _Statement(
                _Force.CONCLUSION if supposed else _Force.DECLARATION, position, value
            )
        if cues.UNDER_WAY.search(text) and not cues.FINAL.search(text):
            return None
        return self._implied(position, sentence)

    def _implied(self, position: int, sentence: Sentence) -> _Statement | None:
        """A statement that does not use the word "answer"."""
        text = sentence.text
        is_whole = text.endswith((".", "!"))
        concludes = bool(cues.CONCLUDES.match(text) or cues.FINAL.search(text))
        if text.startswith("so") and "=" in text and not (is_whole or sentence.after_gap):
            concludes = False
        if not (concludes or self._reports_an_outcome(position, sentence)):
            return None
        joined = self._with_next_line(position, text)
        value = self._value(joined, concludes and is_whole and not text.startswith("finally"))
        if value is None:
            return None
        ends_the_text = position + (joined != text) == len(self.sentences) - 1
        if ends_the_text and joined[-1].isdigit() and not cues.LABELLED.match(joined):
            is_an_operand = "=" in joined and value in self.operands
            if is_an_operand or cues.OPEN_ENDED.search(joined):
                return None
        # "So the last letter is 'n'" leads up to an answer; it does not outrank one.
        concludes &= len(value) > 1 or not isinstance(self.values, Letters)
        return _Statement(_Force.CONCLUSION if concludes else _Force.OUTCOME, position, value)

    def _may_conclude_a_list(self, sentence: Sentence) -> bool:
        text = sentence.text
        if "answer" in text or "final " in text or "\ue000" in text:
            return True
        return sentence.starts_line and bool(cues.CONCLUDES.match(text)) and "finally" not in text

    def _reports_an_outcome(self, position: int, sentence: Sentence) -> bool:
        text = sentence.text
        if self.expression and "=" in text:
            sums = cues.ARITHMETIC.findall(
                text.partition("=")[0].replace(",", "").replace("x", "*")
            )
            if sums and sums[-1].replace(" ", "") == self.expression:
                return sentence.after_gap or self.sentences[max(position - 1, 0)].label != 1
            if cues.EQUATION.fullmatch(text):
                return False
        if isinstance(self.values, Letters):
            gives = sentence is self.sentences[-1] and cues.GIVES.search(text)
            return bool(gives or cues.OUTCOME.search(text)) or ("+" in text and "=" in text)
        if sentence is self.sentences[-1] and self._ends_the_working(text):
            return True
        if cues.CARRIES_ON.match(text) or cues.INSTRUCTS.match(text):
            return False
        if cues.ASSERTS.search(text):
            # A reply of one sentence has no steps that its claim could be mistaken for.
            if len(self.sentences) == 1:
                return True
            if sentence is self.sentences[-1] and isinstance(self.values, Choices):
                return sentence.after_gap or (len(self.sentences) == 2 and " now " not in text)
        is_a_sum = "=" in text and "total" not in text
        return bool(cues.OUTCOME.search(text)) and not is_a_sum

    def _ends_the_working(self, last: str) -> bool:
        """Whether the last sentence is an equation that shows itself to be the last."""
        above = [sentence.text for sentence in self.sentences[:-1]]
        if last.startswith("result: ") or cues.SO_THE_RESULT.search(last):
            is_first = not any("result" in text for text in above)
            return is_first and sum("=" in text for text in above) > 1
        # Lines that start with "=" lead from the question's sum down to two terms.
        steps = list(takewhile(lambda text: text.startswith("="), reversed(above)))
        if not (cues.CONTINUED.fullmatch(last) and self.operands and 0 < len(steps) < len(above)):
            return False
        asked, rest = (
            cues.DIGITS.findall(text.replace(",", ""))
            for text in (above[-len(steps) - 1], steps[0])
        )
        return self.operands <= set(asked) and len(rest) == 2

    def _declared(self, position: int, text: str) -> str | None:
        if claim := cues.IS_THE_ANSWER.search(text):
            subject = text[: claim.start()].rpartition(", ")[2].removeprefix("so ")
            if value := self.values.alone(subject):
                return value
        found = list(cues.ANSWER_IS.finditer(text))
        if not found:
            return None
        rest = self._with_next_line(position, text[found[-1].end() :] or ":")
        if position == 0 and text.startswith("answer:") and len(self.sentences) > 1:
            return self.values.alone(rest[1:])  # the label may merely open the working
        return self._value(rest, announced=False) or (
            self._value(rest, announced=True) if isinstance(self.values, Words | Letters) else None
        )

    def _with_next_line(self, position: int, text: str) -> str:
        """Completes "The answer is:" with the line below, unless that line is more working."""
        if position + 1 == len(self.sentences) or not text.endswith((":", " is", " be")):
            return text
        below = self.sentences[position + 1]
        further = self.sentences[position + 2 : position + 3]
        if below.label or cues.NOT_A_CLAIM.match(below.text) or self._may_be_a_label(position + 1):
            return text
        starts_a_column = any(
            s.starts_line and not s.after_gap and cues.COLUMN.fullmatch(s.text) for s in further
        )
        sums_a_column = not further and "together" in text and below.text.isdigit()
        return text if starts_a_column or sums_a_column else f"{text} {below.text}"

    def _value(self, text: str, announced: bool) -> str | None:
        """The value in the first clause that has one, passing over conditions and asides."""
        text = cues.LEADING_CLAUSE.sub("", cues.CONDITION.sub("", cues.ASIDE.sub("", text)))
        clauses = cues.NEXT_CLAUSE.split(text)
        if all(map(cues.EQUATION.fullmatch, clauses[:-1])) and "=" in clauses[-1] and "; " in text:
            clauses = clauses[-1:]  # The others are steps on the way.
        for guess in (False, True) if announced else (False,):
            found = (self.values.within(clause, guess) for clause in clauses)
            values = (value for value in found if value is not None)
            if (value := next(values, None)) is None:
                continue
            if isinstance(self.values, Letters) and len(value) == 1:  # It may lead up to a string.
                return self.values.quoted_string(values, text) or value
            return value
        return None

    def _on_its_own(self, position: int, sentence: Sentence) -> str | None:
        """A value with no sentence around it: the whole reply, or its first or last line."""
        last = len(self.sentences) - 1
        if position not in (0, last) or not sentence.starts_line:
            return None
        value = self.values.alone(sentence.text)
        if value is None and last == 0 and (counted := cues.COUNTED.fullmatch(sentence.text)):
            value = self.values.alone(counted[1])
        if value is None:
            return None
        if isinstance(self.values, Words):
            is_short = len(value.split()) <= 4 and not re.search(r"\b(?:is|has|let)\b", value)
            return value if last == 0 and is_short else None
        quotes = sentence.text.count(sentence.text[0]) if sentence.text[0] in "'\"" else 0
        if last == 0:
            return None if quotes == 1 else value
        if isinstance(self.values, Letters):
            return value if position and quotes == 2 and len(value) > 1 else None
        if position == 0:
            return value if self.sentences[1].after_gap else None
        before = self.sentences[position - 1].text
        if self._may_be_a_label(position) or before.endswith(":"):
            return None
        if self.values.within(before, False) == value:
            return value if sentence.after_gap or sentence.text.endswith((".", ">")) else None
        # After a plan, or as one of the question's numbers, it starts the next sum.
        starts_a_sum = cues.NOT_A_CLAIM.match(before) or value in self.operands
        return value if sentence.after_gap and not starts_a_sum else None

    def _may_be_a_label(self, position: int) -> bool:
        """Whether a last line such as "3" could be the start of the next list item."""
        line = self.sentences[position]
        if position + 1 < len(self.sentences) or not line.text.rstrip(".)").isdigit():
            return False
        item = next((s for s in reversed(self.sentences) if s.label and s.starts_line), None)
        if item is None or item.label is None:
            above = self.sentences[position - 1].text
            settled = cues.ANSWER_IS.search(above) or above.rstrip(".").endswith("= 1")
            return line.text.rstrip(".)") == "1" and not settled
        # In a list with no blank lines between its items, a blank line ends the list.
        list_has_ended = line.after_gap and item.label > 1 and not item.after_gap
        if list_has_ended or self.sentences[position - 1].text.endswith(("is:", "answer:")):
            return False
        return str(item.label + 1).startswith(line.text.rstrip(".)"))

    def _is_a_step(self, statement: _Statement, last_work: int) -> bool:
        """Whether the working goes on after the statement."""
        position = statement.position
        if position + 1 == len(self.sentences):
            return False
        sentence, following = self.sentences[position : position + 2]
        work_follows = last_work > position
        if cues.LOOKS_BACK.search(following.text) or re.search(r"\bfinal\b", sentence.text):
            return False
        if statement.force == _Force.DECLARATION:
            return work_follows and bool(following.label and following.label > 1)
        if (following.label or 0) > 1 or cues.CARRIES_ON.match(following.text):
            return not (isinstance(self.values, Letters) and following.label is None)
        if statement.force == _Force.CONCLUSION:
            return "=" in following.text and following.label is None
        return position > 0 and (work_follows or following.label is not None)

    def _repeats_and_stops(self, earlier: _Statement, later: _Statement) -> bool:
        """Whether the text ends part of the way through saying the same value again."""
        ends_in_value = self.sentences[-1].text.endswith(later.value)
        is_last = later.position == len(self.sentences) - 1
        return is_last and ends_in_value and earlier.value.startswith(later.value)
