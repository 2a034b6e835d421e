"""Reading a question in other words than the family's own.

A family lists them in `templates/NAME.questions.jinja`. That file is apart from the template so
that a new wording, which changes no problem, doesn't change the version that stored work checks.

- Each macro is one wording. It takes the same facts as `question`, and must print them all.
- `either("a|b|")` stands for any of those texts; the last one here is empty.
- A macro that also takes `answer` is a yes-or-no question: it asks whether the answer is that.
- The macro `restated(text)` is no wording. It may rewrite a text that has other facts into one.
- The macro `refused` is no wording either. It takes the facts, and prints something if the solver
  would get them wrong, as when a word in a free slot changes the meaning. Then nothing is read.
- A macro whose name starts with an underscore is only for the others to call.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jinja2.runtime import Macro

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.faults import PackError, blame
from lm_eval_tcr.problems.grammar import ANSWER
from lm_eval_tcr.problems.questions import MAX_QUESTION_LENGTH, Facts, QuestionReader, plain
from lm_eval_tcr.problems.slots import INTEGER, Kind

_RESTATED, _REFUSED = "restated", "refused"


class Rewordings(NamedTuple):
    path: Path
    macros: Mapping[str, Macro]

    def refuses(self, facts: Facts) -> bool:
        if _REFUSED not in self.macros:
            return False
        macro = self.macros[_REFUSED]
        with blame(self.path):
            return bool(str(macro(**{name: facts[name] for name in macro.arguments})).strip())


class RewordingReader:
    def __init__(
        self,
        own: QuestionReader,
        rewordings: Rewordings,
        kinds: Mapping[str, Kind],
        examples: Sequence[Facts],
    ) -> None:
        macros = dict(rewordings.macros)
        self._path, self._fact_names = rewordings.path, set(examples[0])
        self._restated, self._refuses = macros.pop(_RESTATED, None), rewordings.refuses
        macros.pop(_REFUSED, None)
        with blame(self._path):
            self._readers = [own, *(_reader(macro, kinds, examples) for macro in macros.values())]

    def read(self, question: str) -> tuple[Facts, str | None] | None:
        """The facts and, of a yes-or-no question, the answer that yes means."""
        if len(question) > MAX_QUESTION_LENGTH:
            return None
        texts = [question]
        if self._restated:
            with blame(self._path):
                texts.append(self._restated(plain(question)))
        for text, reader in itertools.product(texts, self._readers):
            # A macro may fail on facts that the sampler would never draw.
            with suppress(PackError), blame(self._path):
                facts = reader.read_loosely(text)
                # A restated text is the family's own work.
                if facts and not (text is question and self._refuses(facts)):
                    asks = ANSWER in facts and ANSWER not in self._fact_names
                    return facts, facts.pop(ANSWER).lower() if asks else None
        return None


def _reader(macro: Macro, kinds: Mapping[str, Kind], examples: Sequence[Facts]) -> QuestionReader:
    if ANSWER in macro.arguments and ANSWER not in examples[0]:
        choices = kinds.get(ANSWER, INTEGER).choices
        if len(choices) != 2:
            raise TcrError(f"{macro.name} asks yes or no, so the answer must be a choice() of two")
        examples = [facts | {ANSWER: c} for facts, c in itertools.product(examples, choices)]
    reader = QuestionReader(lambda facts: str(macro(**facts)), kinds, examples)
    if unprinted := reader.unprinted(examples[0]):
        raise TcrError(f"macro {macro.name} must print {unprinted[0]}")
    return reader
