"""Where else in a problem a wrong value occurs, and so where it may have come from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lm_eval_tcr.problems.trace import TracedStep

# The nearest first, since a value may occur in several places.
SOURCES = (
    *("previous_step", "next_step", "same_step", "earlier_step", "later_step"),
    *("distractor", "invented"),
)
INVENTED = SOURCES[-1]
Element = int | str | None  # a position in a list from 1, or a key of a mapping


def leaves(value: Any) -> Iterator[str]:
    """Each number and text in a value, a step's values or a problem's facts."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield str(value)


def printed(*steps: TracedStep) -> Iterator[str]:
    return (text for step in steps for text, slot in step.pieces() if slot)


def _in_the_same_place(steps: Sequence[TracedStep], slot: str, element: Element) -> list[str]:
    """What the first of these steps that has the slot holds there."""
    value = next((s.values[slot] for s in steps if slot in [p.name for p in s.form.slots]), ())
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if str(key) == element]
    elif isinstance(value, tuple) and isinstance(element, int):
        value = value[element - 1 : element]
    return list(leaves(value))


def values_by_source(
    trace: Sequence[TracedStep],
    facts: Mapping[str, Any],
    step: TracedStep,
    slot: str,
    element: Element,
) -> Iterator[tuple[str, list[str]]]:
    """In the order of `SOURCES`. A value belongs to the first that has it."""
    index = next(index for index, other in enumerate(trace) if other is step)
    earlier, later = trace[:index][::-1], trace[index + 1 :]
    yield "previous_step", _in_the_same_place(earlier, slot, element)
    yield "next_step", _in_the_same_place(later, slot, element)
    yield "same_step", list(printed(step))
    yield "earlier_step", list(printed(*earlier))
    yield "later_step", list(printed(*later))
    yield "distractor", list(leaves(facts))
