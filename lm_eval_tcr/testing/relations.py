"""Properties of a solution's values that need no oracle."""

import re
from collections.abc import Iterator
from itertools import combinations

from lm_eval_tcr.alignment.claims.arithmetic import check
from lm_eval_tcr.alignment.claims.equations import read_arithmetic
from lm_eval_tcr.alignment.claims.text import Span, Text
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem
from lm_eval_tcr.problems.faults import PackError
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.problems.trace import TracedStep
from lm_eval_tcr.testing.oracles import declared_names, spelled, waived
from lm_eval_tcr.testing.requirement import Finding, line_at, refuse_plain, require

# A problem in which "9 + 5 = 2" may be right.
_OTHER_ARITHMETIC = re.compile(
    r"\b(?:mod(?:ulo|ular|ulus)?|base.\d+|binary|octal|hexadecimal|xor|o'clock|clock|dial"
    r"|wrap\w*|remainder|last digit|defined?|means|stands for|operator|concatenat\w+)\b|% ?\d"
    r"|\b[a-z] ?[-+*] ?[a-z] ?=",
    re.I,
)
_ROUND_NUMBERS = {2, 7, 10, 12, 24, 26, 60, 100, 360, 1000}  # of cycles, limits and units
_NUMBER = re.compile(r"\d+")
_BETWEEN = r"\D{1,4}"
_EXTREME = re.compile(
    r"(?<![-+*/] )\b(max|min)\((-?\d+(?:, ?-?\d+)+)\) = (-?\d+)(?=[.,;]?$|\. )", re.M
)
_NAMES_STATE = re.compile(r"(?:^|_)(?:prev|previous|running|track\w*|update\w*)(?:_|$)")
_ENOUGH_TRIALS = 30


def _false_results(solution: str) -> Iterator[tuple[Span, str]]:
    """Each with the value that is due there."""
    for equation in read_arithmetic(Text.of(solution)).equations:
        claim = check(equation)
        is_rounded = abs(equation.left.value - equation.right.value) < 1  # as in "7 / 2 = 3"
        if claim and claim.sure and not (claim.holds or is_rounded):
            yield claim.span, claim.expected
    for found in _EXTREME.finditer(solution):
        due = {"max": max, "min": min}[found[1]](map(int, found[2].split(",")))
        if due != int(found[3]):
            yield found.span(3), str(due)


def _may_be_meant(problem: Problem, span: Span, due: str) -> bool:
    """A slip may look so by chance, but it won't in every problem."""
    question, solution = problem.question, problem.solution
    if _OTHER_ARITHMETIC.search(f"{question}\n{solution}"):
        return True
    claimed = _NUMBER.findall(solution[: span[1]])[-3:]
    if re.search(rf"(?<!\d){_BETWEEN.join(claimed)}(?!\d)", question) and "=" in question:
        return True  # It is quoted, to be judged.
    if not all(re.fullmatch(r"-?\d+", text) for text in (due, solution[slice(*span)])):
        return False
    result, exact = int(solution[slice(*span)]), int(due)
    stated = set(map(int, _NUMBER.findall(question)))
    is_clamped = (exact < result and result in (0, 1)) or (
        exact > result and result in stated | _ROUND_NUMBERS
    )
    wraps = any(
        0 <= result <= size and not 0 < exact < size and (exact - result) % size == 0
        for size in (stated | _ROUND_NUMBERS) - {0}
    )
    return is_clamped or wraps or any(exact * unit == result for unit in _ROUND_NUMBERS)


def false_equations(problem: Problem) -> Iterator[Finding]:
    solution = problem.solution
    for (start, end), due in _false_results(solution):
        yield Finding(
            f"the gold solution has a false equation in {line_at(solution, start)}: "
            f"{solution[start:end]} should be {due}",
            not _may_be_meant(problem, (start, end), due),
        )


def equations_are_true(problem: Problem) -> None:
    if "equations_are_true" not in waived(problem.family):
        refuse_plain(false_equations(problem))


def _loop(problem: Problem) -> list[TracedStep]:
    return [step for step in problem.trace if step.stage == problem.family.grammar.loop]


def _with_items(problem: Problem, items: list[int]) -> Problem | None:
    """The problem with just these items, counted from 0, unless the solver refuses it."""
    family, facts = problem.family, dict(problem.facts)
    for name in stepwise_lists(family):
        facts[name] = [facts[name][index] for index in items]
    try:
        return family._solve(facts, "", problem.id)
    except PackError:
        return None


def _item_count(problem: Problem) -> int:
    return min((len(problem.facts[name]) for name in stepwise_lists(problem.family)), default=0)


def cut_problems_give_the_running_answer(problem: Problem) -> None:
    family, grammar = problem.family, problem.family.grammar
    slots = {slot.name for form in grammar.stages[grammar.loop].forms for slot in form.slots}
    if not (names := declared_names(family, "RUNNING_ANSWER", tuple(sorted(slots)))):
        return
    if not stepwise_lists(family):
        raise TcrError(
            f"RUNNING_ANSWER needs a list whose item k is printed in step k, and {family.name} "
            "has none; give a step_oracle() instead"
        )
    cuts = [_with_items(problem, list(range(count))) for count in range(_item_count(problem) + 1)]
    for before, cut, step in zip(cuts, cuts[1:], _loop(problem), strict=False):
        shown = [spelled(step.values[slot.name]) for slot in step.form.slots if slot.name in names]
        # Of several slots, none need hold an answer that the step leaves alone.
        is_due = (len(names) == 1 and shown) or (before and cut and before.answer != cut.answer)
        if cut and is_due:
            require(
                cut.answer in shown,
                f"cut after hop {step.hop}, the problem has the answer {cut.answer!r}, but "
                f"{step.text!r} doesn't give that as its {' or '.join(names)}",
            )


def _state_names(problem: Problem) -> list[str]:
    """The loop's slots, and their error types, that a name or a kind shows to hold a state."""
    family, names, compound = problem.family, [], set()
    items = [problem.facts[name][0] for name in stepwise_lists(family)]
    # A slot such as `track` or `update` may only repeat a part of the question.
    stated = {*problem.facts, *(key for item in items if isinstance(item, dict) for key in item)}
    for form in family.grammar.stages[family.grammar.loop].forms:
        for slot in form.slots:
            kind = family.taxonomy.type_of(form.name, slot.name)
            if not {slot.name, f"{slot.name}s"} & stated:
                names += [slot.name, *([kind.name] if kind else [])]
                compound |= {slot.name} if slot.kind.item else set()
    return sorted({*filter(_NAMES_STATE.search, names), *compound})


def unmoved_state(drawn: list[Problem]) -> Iterator[Finding]:
    """Puts a later item in the place of an earlier one, and sees what else changes."""
    trials, steps_follow, answer_follows = 0, False, False
    for problem in drawn:
        count, steps = _item_count(problem), [step.text for step in _loop(problem)]
        for early, late in combinations(range(min(count, 6)), 2):
            items = [late if index == early else index for index in range(count)]
            other = _with_items(problem, items)
            if other is None or other.solution == problem.solution:
                continue
            trials += 1
            steps_follow |= [step.text for step in _loop(other)][early + 1 :] != steps[early + 1 :]
            answer_follows |= other.answer != problem.answer
            if steps_follow and answer_follows:
                return
    if trials >= _ENOUGH_TRIALS and ((names := _state_names(drawn[-1])) or not answer_follows):
        unmoved = "the answer" if steps_follow else "any later step"
        yield Finding(
            f"the state never updates: in {trials} trials, changing a hop never changed {unmoved}"
            + (f", though {names[0]} seems to hold a state" if names else ""),
            # Steps may stand alone, and a search may end on the last item whatever came before.
            bool(names) and not answer_follows,
        )


def state_is_carried(family: Family, drawn: list[Problem]) -> None:
    refuse_plain(unmoved_state(drawn))
