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
    """Immutable: `feed` gives a new one. A step counts once its line has ended."""

    grammar: Grammar
    steps: int = 0  # of the grammar's loop
    stage: int = -1  # of the last step
    pending: str = ""
    left_template: bool = False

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
        fed = Progress(self.grammar, self.steps, self.stage, pending)
        return fed._read() if "\n" in text or "." in text else fed

    def _read(self) -> "Progress":
        text = self.pending
        if (lead := read_lead(text, 0)).cut:
            return self
        stage, match = self._best(lead.body)
        if match.state == State.FAILED:
            return replace(self, left_template=True)
        marks = _CLOSING_MARKS.match(text, match.end)
        if match.state == State.OPEN or marks is None or marks.end() == len(text):
            return self
        steps = self.steps + (stage == self.grammar.loop)
        return Progress(self.grammar, steps, stage, text[marks.end() :])._rest()

    def _rest(self) -> "Progress":
        return self if self.concluded else self._read()

    def _best(self, at: int) -> tuple[int, Match]:
        by_stage = patterns_of(self.grammar).by_stage
        candidates = [
            (stage, match_step(pattern, self.pending, at, {}))
            for stage in self.grammar.successors(self.stage)
            for pattern in by_stage[stage]
        ]
        return max(candidates, key=lambda c: (c[1].state > 0, c[1].anchors, c[1].state, c[1].end))
