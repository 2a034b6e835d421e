"""How many steps a growing response has written, by the template alone."""

import re
from dataclasses import dataclass, replace

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.matching import Match, State, match_step, read_lead
from lm_eval_tcr.alignment.patterns import patterns_of
from lm_eval_tcr.problems import Grammar

_CLOSING_MARKS = re.compile(r"[^\w\n]*")


@dataclass(frozen=True)
class Progress:
    """Immutable: `feed` gives a new one. A step counts once its line has ended.

    As for the aligner, the opening may be left out, or be a few sentences in other words.
    """

    grammar: Grammar
    steps: int = 0  # of the grammar's loop
    stage: int = -1  # of the last step
    pending: str = ""
    left_template: bool = False
    prose: int = 0  # characters of other words, while no step has followed them

    @property
    def reached_loop(self) -> bool:
        return max(self.grammar.successors(self.stage), default=self.stage) >= self.grammar.loop

    @property
    def concluded(self) -> bool:
        return self.stage == len(self.grammar.stages) - 1

    def feed(self, text: str) -> "Progress":
        """Matches only where a sentence or a line may end, so most tokens cost next to nothing."""
        if self.left_template or self.concluded:
            return self
        pending = self.pending + text.translate(lexicon.PLAIN)
        fed = Progress(self.grammar, self.steps, self.stage, pending, False, self.prose)
        return fed._read() if "\n" in text or "." in text else fed

    def _read(self) -> "Progress":
        text = self.pending
        if (lead := read_lead(text, 0)).cut:
            return self
        stage, match = self._best(lead.body)
        if match.state == State.FAILED:
            return self._past_prose(lead.body)
        marks = _CLOSING_MARKS.match(text, match.end)
        if match.state == State.OPEN or marks is None or marks.end() == len(text):
            return self
        steps = self.steps + (stage == self.grammar.loop)
        return Progress(self.grammar, steps, stage, text[marks.end() :])._rest()

    def _past_prose(self, at: int) -> "Progress":
        has_begun = self.stage >= self.grammar.has_opening
        if has_begun or self.prose + len(self.pending) > lexicon.LONG_SENTENCE:
            return replace(self, left_template=True)
        if (ending := lexicon.SENTENCE_BREAK.search(self.pending, at)) is None:
            return self
        stage, rest = self.grammar.has_opening - 1, self.pending[ending.end() :]
        return Progress(self.grammar, 0, stage, rest, False, self.prose + ending.end())._read()

    def _rest(self) -> "Progress":
        return self if self.concluded else self._read()

    def _best(self, at: int) -> tuple[int, Match]:
        by_stage = patterns_of(self.grammar).by_stage
        due = self.grammar.successors(self.stage)
        if self.stage < 0 and self.grammar.has_opening:
            due += self.grammar.successors(0)
        candidates = [
            (stage, match_step(pattern, self.pending, at, {}))
            for stage in due
            for pattern in by_stage[stage]
        ]
        return max(candidates, key=lambda c: (c[1].state > 0, c[1].anchors, c[1].state, c[1].end))
