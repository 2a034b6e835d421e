"""A solver's steps, and the solution that they spell."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.grammar import STEP_NUMBER, Form, Grammar, Slot
from lm_eval_tcr.problems.slots import check_value


class Step:
    """What a solver yields: the name of a macro, and a value for each of its slots."""

    def __init__(self, macro: str, /, **values: Any) -> None:
        self.macro = macro
        self.values = values

    def __repr__(self) -> str:
        return f"Step({self.macro!r}, **{self.values!r})"


@dataclass(frozen=True)
class TracedStep:
    """A step in its place. Steps after the last hop carry that hop's number."""

    form: Form
    stage: int
    hop: int
    number: int
    gap: str
    values: Mapping[str, Any]

    def pieces(self) -> Iterator[tuple[str, Slot | None]]:
        """Its text piece by piece, each with the slot that it fills."""
        for piece in self.form.pieces:
            if isinstance(piece, str):
                yield piece, None
            elif piece.name == STEP_NUMBER:
                yield str(self.number), None
            elif piece.separator:
                for index, item in enumerate(self.values[piece.name]):
                    if index:
                        yield piece.separator, None
                    yield str(item), piece
            else:
                yield str(self.values[piece.name]), piece

    @property
    def text(self) -> str:
        return "".join([text for text, _ in self.pieces()])


def build_trace(grammar: Grammar, steps: Iterable[Step]) -> tuple[TracedStep, ...]:
    """Place each step, checking it against the template."""
    known = {
        form.name: (form, index, form.numbered, grammar.slots_of(form.name))
        for index, stage in enumerate(grammar.stages)
        for form in stage.forms
    }
    allowed = {index: grammar.successors(index) for index in range(-1, len(grammar.stages))}
    trace: list[TracedStep] = []
    previous, hop, number = -1, 0, 0
    for step in steps:
        if not isinstance(step, Step):
            raise TcrError(f"solve() must yield Step objects, not {step!r:.60}")
        if step.macro not in known:
            raise TcrError(f"solve() yields {step.macro!r}, which the template's order lacks")
        form, stage, numbered, kinds = known[step.macro]
        if stage not in allowed[previous]:
            place = f"after {trace[-1].form.name!r}" if trace else "first"
            raise TcrError(f"solve() yields {step.macro!r} {place}, against the template's order")
        for name, kind in kinds.items():
            if name not in step.values:
                raise TcrError(f"Step({step.macro!r}) needs a value for {name}")
            check_value(name, kind, step.values[name])
        hop += grammar.stages[stage].is_hop
        number += numbered
        # A solver may go on changing a list that it has yielded.
        values = {k: tuple(v) if isinstance(v, list) else v for k, v in step.values.items()}
        trace.append(TracedStep(form, stage, hop, number, grammar.gap(previous, stage), values))
        previous = stage
    if previous != len(grammar.stages) - 1:
        raise TcrError("solve() must end with the last step of the template's order")
    return tuple(trace)
