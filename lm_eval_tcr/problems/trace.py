"""A solver's steps, and the solution that they spell."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.grammar import STEP_NUMBER, Form, Grammar, Slot
from lm_eval_tcr.problems.slots import Kind, check_value

MAX_ALTERNATIVES = 5


class Step:
    """What a solver yields: the name of a macro, and a value for each of its slots."""

    def __init__(self, macro: str, /, **values: Any) -> None:
        self.macro = macro
        self.values = values
        self.alternatives: list[dict[str, Any]] = []

    def also(self, **values: Any) -> "Step":
        """Accept the step with these values too. Several calls combine, each taken or left."""
        self.alternatives.append(values)
        return self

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
    alternatives: tuple[Mapping[str, Any], ...] = ()  # changes to the values that are equally right

    def versions(self) -> Iterator["TracedStep"]:
        """Each way to write it that is right, the solver's own first."""
        for taken in product(*(({}, change) for change in self.alternatives)):
            values = {name: v for change in (self.values, *taken) for name, v in change.items()}
            yield replace(self, values=values, alternatives=())

    def pieces(self) -> Iterator[tuple[str, Slot | None]]:
        """Its text piece by piece, each with the slot that it fills, or with that slot's part."""
        for piece in self.form.pieces:
            if isinstance(piece, str):
                yield piece, None
            elif piece.name == STEP_NUMBER:
                yield str(self.number), None
            elif piece.separator:
                yield from _listed(piece, self.values[piece.name])
            else:
                yield str(self.values[piece.name]), piece

    @property
    def text(self) -> str:
        return "".join([text for text, _ in self.pieces()])


def _listed(slot: Slot, value: Any) -> Iterator[tuple[str, Slot | None]]:
    parts = slot.parts or (slot,)
    for index, item in enumerate(value):
        if index:
            yield slot.separator, None
        yield str(item), parts[0]
        if slot.link:
            yield slot.link, None
            yield str(value[item]), parts[1]


def written(slot: Slot, value: Any) -> str:
    """A whole list or mapping, as the template prints it."""
    return "".join(text for text, _ in _listed(slot, value))


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    """A solver may go on changing a list or a dict that it has yielded."""
    return {
        name: tuple(v) if isinstance(v, list) else dict(v) if isinstance(v, dict) else v
        for name, v in values.items()
    }


def _alternatives(step: Step, kinds: Mapping[str, Kind]) -> tuple[Mapping[str, Any], ...]:
    if len(step.alternatives) > MAX_ALTERNATIVES:
        raise TcrError(f"a step may have at most {MAX_ALTERNATIVES} calls of also()")
    for name, value in (pair for change in step.alternatives for pair in change.items()):
        if name not in kinds:
            raise TcrError(f"also() gives {name}, which macro {step.macro} doesn't print")
        check_value(name, kinds[name], value)
    return tuple(map(_copied, step.alternatives))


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
        gap, others = grammar.gap(previous, stage), _alternatives(step, kinds)
        trace.append(TracedStep(form, stage, hop, number, gap, _copied(step.values), others))
        previous = stage
    if previous != len(grammar.stages) - 1:
        raise TcrError("solve() must end with the last step of the template's order")
    if trace[-1].alternatives:
        raise TcrError("the last step states the one answer, so it can't have also()")
    return tuple(trace)
