"""Whether some text, written at a point of a right solution, makes an error, and of which type.

A token that spells the start of the right text is right, unless it ends a number or a run of line
breaks where the tokenizer would never cut one. Fits, inspections, baselines and `tcr-gold` share
this rule, through `token_ends`.

- With Llama-3, `72` for 720 is wrong, but `1` for 1234 is not yet, since `1,234` may follow.
- With one digit a token, `7` for 720 is right.
- Where a full stop takes the line breaks after it, two breaks for one are `less_hops`, and one for
  two is `more_hops`.
"""

import re
from typing import NamedTuple

from lm_eval_tcr.alignment import Guide, Reader
from lm_eval_tcr.decoding import token_ends
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import Problem

_LONGEST_STEP = 400
_WORD = re.compile(r"\W?\w*")


class Point(NamedTuple):
    """`guide` is None once the text has left the template's strict form."""

    reader: Reader
    guide: Guide | None
    vocabulary: Vocabulary
    offset: int = 0
    last_token: str = ""

    @classmethod
    def start(cls, problem: Problem, vocabulary: Vocabulary) -> "Point":
        return cls(Reader(problem), Guide(problem.family.grammar, problem.hops), vocabulary)

    def after(self, text: str) -> "Point":
        # Some chat templates put a space before a response.
        guide = _stepped(self.guide, text if self.offset else text.removeprefix(" "))
        return Point(self.reader.feed(text), guide, self.vocabulary, self.offset + len(text), text)

    def error_type(self, text: str, right_text: str) -> int | None:
        """None unless `text` commits to an error, given what the template makes follow it."""
        if right_text.lower().startswith(text.lower()):
            return self._error_of_stopping(text, right_text)
        guide = _stepped(self.guide, text)
        forced = ""
        while guide and not guide.finished and len(guide.next_chars) == 1:
            (char,) = guide.next_chars
            forced, guide = forced + char, guide.step(char)
        reader = self.reader.feed(text + forced)
        if guide is None and not (reader.doomed and self._at_a_value(right_text)):
            return None
        # A type is certain only once the step is whole.
        for rest in (_any_ending(guide), _WORD.sub("", right_text, count=1)):
            error = reader.feed(rest).error
            if error and error.start < self.offset + len(text + forced):
                return error.type
        return None

    def _error_of_stopping(self, text: str, right_text: str) -> int | None:
        """A token that begins the right text is still wrong if it ends a number or gap early."""
        following, guide = right_text[len(text) :], _stepped(self.guide, text)
        if guide is None or not token_ends.stops_short(self.vocabulary, text, following):
            return None
        if token_ends.may_precede_comma(self.last_token, text, following):
            return None
        others = [char for char in guide.next_chars if not token_ends.rest_of_run(text, char)]
        return self.error_type(text + min(others), right_text) if others else None

    def _at_a_value(self, right_text: str) -> bool:
        """Other words in place of fixed text may be a rewording, whatever they begin with."""
        guide = _stepped(self.guide, " " * right_text.startswith(" "))
        return any(state and state.slot for state in (self.guide, guide))

    def possible_error_type(self, piece: str, right_text: str) -> int | None:
        """The error that the right `piece` avoids at its first open choice, if it has one."""
        guide = self.guide
        # Where a token holds all of a gap's line breaks, it makes the choice, and the next doesn't.
        decided = {"\n"} if token_ends.joins_line_breaks(self.vocabulary, self.last_token) else ()
        for index, char in enumerate(piece):
            if guide is None:
                break
            closes_value = guide.in_open_slot and not char.isalnum()
            if not closes_value and (others := guide.next_chars - {char, *decided}):
                alike = min(
                    others, key=lambda other: (_char_class(other) != _char_class(char), other)
                )
                if kind := self.error_type(piece[:index] + alike, right_text):
                    return kind
            guide, decided = guide.step(char), ()
        if guide and token_ends.joins_line_breaks(self.vocabulary, piece):
            return self.error_type(piece + "\n", right_text) if "\n" in guide.next_chars else None
        return None


def _char_class(char: str) -> tuple[bool, ...]:
    return char.isdigit(), char.islower(), char.isupper()


def _stepped(guide: Guide | None, text: str) -> Guide | None:
    for char in text:
        guide = guide and guide.step(char)
    return guide


def _any_ending(guide: Guide | None) -> str:
    """Text that the template accepts from here, with each value closed as soon as it can be."""
    text = ""
    while guide and guide.next_chars and len(text) < _LONGEST_STEP:
        onward = {char: state for char in guide.next_chars if (state := guide.step(char))}
        char = min(onward, key=lambda char: (onward[char].in_open_slot, char))
        text, guide = text + char, onward[char]
    return text
