"""What no property can judge, for the author to read."""

from collections.abc import Iterator

from lm_eval_tcr.alignment.progress import Progress
from lm_eval_tcr.problems import ErrorType, Family, Problem
from lm_eval_tcr.problems.items import find_items, stepwise_lists
from lm_eval_tcr.problems.taxonomy import LESS_HOPS, MORE_HOPS, VARIANT
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.oracles import declared, waived

_SEEDS = 12


def _examples(family: Family) -> list[Problem]:
    return [family.draw(min(3, family.max_hops), seed) for seed in range(_SEEDS)]


def marked(case: Corruption) -> str:
    """The line at fault on one line, with what is wrong in it set off."""
    text = case.response
    before = text[: case.start].rpartition("\n")[2]
    after = text[case.end :].partition("\n")[0]
    line = f"{before}>>{text[case.start : case.end]}<<{after}".replace("\n", " ")
    remarks = {
        LESS_HOPS: f"where hop {case.hop} is due",
        MORE_HOPS: "after the last hop",
        VARIANT: "the wrong variant",
    }
    return f"{line}  ({remarks.get(case.slot) or f'{case.slot} should be {case.expected}'})"


def type_examples(family: Family) -> Iterator[tuple[ErrorType, Corruption]]:
    """One planted error of each type, from the second hop where it can be."""
    cases = [case for problem in _examples(family) for case in corruptions(problem)]
    for kind in family.error_types:
        if own := [case for case in cases if case.type == kind]:
            yield kind, min(own, key=lambda case: abs(case.hop - 2))


def _step_that_loses_focus(problem: Problem) -> str | None:
    grammar = problem.family.grammar
    progress, done = Progress(grammar), 0
    for step in problem.trace[:-1]:
        for line in step.text.split("\n"):
            if progress.steps != done:  # A step's first lines were taken for the whole of it.
                return step.form.name
            progress = progress.feed(line + "\n")
        done += step.stage == grammar.loop
        if progress.left_template or progress.steps != done:
            return step.form.name
    return None


def _focus_outlook(family: Family) -> str:
    if not (lists := stepwise_lists(family)):
        return "Focus stands aside, since no list in the question has its item k printed in step k."
    for problem in _examples(family):
        if not find_items(family, problem.question):
            return "Focus stands aside, since it can't find the items in the question."
        if macro := _step_that_loses_focus(problem):
            return (
                f"Focus loses its place at the step {macro}. This happens where one variant is "
                "the first line of another; end the two lines differently."
            )
    return f"Focus can follow the items of {' and '.join(lists)}."


def notes(family: Family) -> Iterator[str]:
    for oracle, part in (("oracle", "answers"), ("step_oracle", "steps")):
        if not declared(family, oracle):
            yield f"No {oracle}() checks the solver's {part}."
    if names := waived(family):
        yield f"Waived: {', '.join(names)}."
    yield _focus_outlook(family)
