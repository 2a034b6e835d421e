"""Which slot a growing response is at, by the template alone."""

import copy
from dataclasses import dataclass

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.matching import Match, State, match_step, read_lead
from lm_eval_tcr.alignment.patterns import patterns_of
from lm_eval_tcr.alignment.thinking import Visible
from lm_eval_tcr.problems import Grammar


@dataclass(frozen=True)
class _Following:
    grammar: Grammar
    pending: str = ""
    stage: int = -1  # of the last step before `pending`
    slot: str | None = None
    begun: bool = False
    stated: bool = False  # a conclusion stands before `pending`
    concluded: bool = False

    def feed(self, text: str) -> "_Following":
        text = self.pending + text.translate(lexicon.PLAIN)
        at, stage, slot, begun = 0, self.stage, None, self.begun
        stated, concluded = self.stated, self.concluded or (self.stated and "\n" in text)
        settled = at, stage, stated
        while not (lead := read_lead(text, at)).cut:
            found, match = self._best(text, lead.body, stage)
            plain = begun or match.anchors > 0 or lead.number is not None or match.end == lead.body
            if match.state == State.OPEN:
                slot = match.slot if plain else None
                break
            if match.state == State.COMPLETE:
                at, stage = match.end, found
                begun = begun or found >= self.grammar.has_opening
                if stage == len(self.grammar.stages) - 1 and match.is_full:
                    stated, concluded = True, concluded or "\n" in text[at:]
            else:  # take up the template again at the next sentence
                ending = lexicon.SENTENCE_BREAK.search(
                    text, lead.body, lead.body + lexicon.LONG_SENTENCE
                )
                at = ending.end() if ending else min(len(text), lead.body + lexicon.LONG_SENTENCE)
            if max(at, match.reach) + lexicon.LOOKAHEAD < len(text):
                settled = at, stage, stated
        at, stage, stated = settled
        return _Following(self.grammar, text[at:], stage, slot, begun, stated, concluded)

    def _best(self, text: str, at: int, stage: int) -> tuple[int, Match]:
        """The stage that fits best; of equals, one that is due."""
        due = self.grammar.successors(stage)
        candidates = [
            (index, match_step(pattern, text, at, {}))
            for index, patterns in enumerate(patterns_of(self.grammar).by_stage)
            for pattern in patterns
        ]
        return max(
            candidates,
            key=lambda c: (
                c[1].state > 0,
                c[1].anchors,
                c[0] in due,
                c[1].end,
                c[1].slot is not None,
            ),
        )


class Follower:
    """The tolerant reading with no solver values. Immutable: `feed` gives a new one."""

    def __init__(self, grammar: Grammar) -> None:
        blank = _Following(grammar)
        self._visible = Visible(blank, blank)

    def feed(self, text: str) -> "Follower":
        fed = copy.copy(self)
        fed._visible = self._visible.feed(text)
        return fed

    @property
    def slot(self) -> str | None:
        """The slot that is open or opens next, allowing for a space before it."""
        return self._visible.reading.slot

    @property
    def concluded(self) -> bool:
        """Whether the template's conclusion has been written, and its line has ended."""
        return self._visible.reading.concluded
