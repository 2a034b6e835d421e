"""The first error of a response, found as the response grows."""

import copy
from dataclasses import dataclass, field, replace

from lm_eval_tcr.alignment.conclusions import stated_answer
from lm_eval_tcr.alignment.lexicon import LONG_SENTENCE, LOOKAHEAD
from lm_eval_tcr.alignment.scan import Place, scan
from lm_eval_tcr.alignment.thinking import Visible
from lm_eval_tcr.alignment.verdict import FirstError, Status, Verdict
from lm_eval_tcr.problems import Problem


def _shifted(error: FirstError | None, offset: int) -> FirstError | None:
    return error and replace(error, start=error.start + offset, end=error.end + offset)


@dataclass(frozen=True)
class _Reading:
    """Keeps only the text since the last settled place, and reads that again on each feed."""

    problem: Problem
    pending: str = ""
    offset: int = 0  # of `pending`
    place: Place = field(default_factory=Place)
    verdict: Verdict = field(default_factory=lambda: Verdict("incomplete"))
    begun: bool = False
    final: bool = False
    head: str = ""  # the start of the text, which is all of a bare answer

    def feed(self, text: str) -> "_Reading":
        if self.final:
            return self
        raw = self.pending + text
        verdict, place, begun = scan(self.problem, raw, self.place)
        head = (self.head + text)[:LONG_SENTENCE]
        if verdict.status == "incomplete" and not (begun or verdict.doomed) and self._is_bare(head):
            verdict = verdict._replace(status="off_template")
        final = verdict.reach + LOOKAHEAD < len(raw)
        verdict = verdict._replace(error=_shifted(verdict.error, self.offset))
        kept = max(place.at - 1, 0)  # some patterns look back by one character
        pending = "" if final else raw[kept:]
        place = place._replace(at=place.at - kept)
        offset = self.offset + kept
        return _Reading(self.problem, pending, offset, place, verdict, begun, final, head)

    def _is_bare(self, text: str) -> bool:
        """Whether text that could still grow into a step, such as "1", is an answer as it is."""
        if len(text) == LONG_SENTENCE or self.problem.solution.startswith(text.lstrip()):
            return False
        return stated_answer(self.problem, text) is not None


class Reader:
    """Reads a growing response against a problem's trace. Immutable: `feed` gives a new one.

    However the text is cut into pieces, the result is that of `align` on the whole of it. If
    the prompt opens a thinking block, feed its opening marker first.
    """

    def __init__(self, problem: Problem) -> None:
        blank = _Reading(problem)
        self._visible = Visible(blank, blank)

    def feed(self, text: str) -> "Reader":
        fed = copy.copy(self)
        fed._visible = self._visible.feed(text)
        return fed

    @property
    def status(self) -> Status:
        """The status if the response ended here."""
        return self._visible.reading.verdict.status

    @property
    def error(self) -> FirstError | None:
        return _shifted(self._visible.reading.verdict.error, self._visible.start)

    @property
    def slot(self) -> str | None:
        """The slot that is open or opens next, up to the step of the first error."""
        return self._visible.reading.verdict.slot

    @property
    def doomed(self) -> bool:
        """Whether an error is certain so long as the text keeps to the template.

        It turns true at the first such character, and false again if the text then leaves the
        template before the error is confirmed.
        """
        return self._visible.reading.verdict.doomed
