"""What an author knows of the right values, and the properties that hold the solver to it."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.problems.grammar import STEP_NUMBER
from lm_eval_tcr.problems.loading import read_source, run_source
from lm_eval_tcr.problems.taxonomy import VARIANT
from lm_eval_tcr.problems.trace import TracedStep
from lm_eval_tcr.testing.requirement import require

# These rest on a guess at what the author means, so a right family may have to waive them.
WAIVABLE = (
    "equations_are_true",
    "state_is_carried",
    "types_fit_their_slots",
    "follow_confirms_the_solution",
)


class Declared(NamedTuple):
    """One of a family's optional names: its value, and the file that gives it."""

    value: Any
    path: Path


@lru_cache(maxsize=64)
def _names_in(path: Path, source: str) -> dict[str, Any]:
    with blame(path):
        return run_source(path, source)


def declared(family: Family, name: str) -> Declared | None:
    """From `tasks/oracles/NAME.py`, which is in no version, or else from `tasks/NAME.py`."""
    code = family.files.code
    for path in filter(Path.exists, (code.parent / "oracles" / code.name, code)):
        if (value := _names_in(path, read_source(path)).get(name)) is not None:
            return Declared(value, path)
    return None


def declared_names(family: Family, name: str, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """A setting that holds one of `allowed`, or a list of them."""
    if (found := declared(family, name)) is None:
        return ()
    names = tuple(found.value) if isinstance(found.value, list | tuple | set) else (found.value,)
    with blame(found.path):
        if strays := [given for given in names if given not in allowed]:
            raise TcrError(f"{name} has {strays[0]!r:.60}; choose from {', '.join(allowed)}")
    return names


def waived(family: Family) -> tuple[str, ...]:
    return declared_names(family, "WAIVED_CHECKS", WAIVABLE)


def spelled(value: object) -> str:
    """Alike for values that a solution prints alike."""
    if isinstance(value, Mapping):
        value = tuple(value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spelled, value))}]"
    return str(value).lower()


def solver_agrees_with_oracle(problem: Problem) -> None:
    family = problem.family
    oracle = Declared(family.oracle, family.files.code) if family.oracle else None
    if oracle := oracle or declared(family, "oracle"):
        with blame(oracle.path):
            answer = oracle.value(**copy.deepcopy(problem.facts))
        require(
            str(answer).lower() == problem.answer,
            f"solve() answers {problem.answer!r}, but oracle() answers {answer!r}",
        )


@lru_cache(maxsize=64)
def _arguments(family: Family) -> dict[str, set[str]]:
    """Of each macro, printed or not."""
    macros = jinja2.Environment().parse(read_source(family.files.template)).find_all(nodes.Macro)
    return {macro.name: {argument.name for argument in macro.args} for macro in macros}


def _due(problem: Problem, oracle: Callable[..., object], hop: int) -> Mapping[str, object]:
    values = oracle(hop, **copy.deepcopy(problem.facts))
    if not isinstance(values, Mapping):
        raise TcrError(f"step_oracle() must return a dict of slots' values, not {values!r:.60}")
    grammar, arguments = problem.family.grammar, _arguments(problem.family)
    known = {VARIANT}
    for macro in grammar.forms:
        slots = {VARIANT, *grammar.slots_of(macro), *arguments.get(macro, ())}
        known |= slots | {f"{macro}.{slot}" for slot in slots}
    if strays := [name for name in values if name not in known]:
        raise TcrError(f"step_oracle() gives {strays[0]!r:.60}, but no step has such a slot")
    return values


def _compare(family: Family, step: TracedStep, due: Mapping[str, object]) -> None:
    macro, grammar = step.form.name, family.grammar
    place = f"at hop {step.hop}, {step.text!r}"
    variant = due.get(VARIANT, macro) if grammar.stages[step.stage].is_hop else macro
    require(variant == macro, f"{place} is the step {macro}, but step_oracle() gives {variant}")
    for slot in grammar.slots_of(macro):
        value = due.get(f"{macro}.{slot}", due.get(slot))
        require(
            value is None or spelled(step.values[slot]) == spelled(value),
            f"{place} has {slot} = {step.values[slot]!r}, but step_oracle() gives {value!r}",
        )


def steps_agree_with_oracle(problem: Problem) -> None:
    if oracle := declared(problem.family, "step_oracle"):
        with blame(oracle.path):
            due = {hop: _due(problem, oracle.value, hop) for hop in range(1, problem.hops + 1)}
        named = {name.rpartition(".")[2] for values in due.values() for name in values}
        for step in problem.trace:
            taken = named & _arguments(problem.family).get(step.form.name, set())
            if lost := taken - {slot.name for slot in step.form.slots} - {STEP_NUMBER}:
                raise AssertionError(
                    f"{step.text!r} leaves out {min(lost)}, which its macro takes and "
                    "step_oracle() gives"
                )
            _compare(problem.family, step, due.get(step.hop, {}))
