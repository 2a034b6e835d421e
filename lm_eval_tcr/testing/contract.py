"""The properties. Each takes a problem, and raises AssertionError if it doesn't hold."""

import copy
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from lm_eval_tcr.alignment import Guide, Reader, align
from lm_eval_tcr.alignment.claims.families import checks_of
from lm_eval_tcr.alignment.claims.reader import read_claims
from lm_eval_tcr.alignment.conclusions import normalised, template_answers
from lm_eval_tcr.alignment.lexicon import PLAIN, skip
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.testing.crossed_types import crossed_types, types_fit_their_slots
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.oracles import solver_agrees_with_oracle, steps_agree_with_oracle, waived
from lm_eval_tcr.testing.other_process import questions_of
from lm_eval_tcr.testing.relations import (
    cut_problems_give_the_running_answer,
    equations_are_true,
    false_equations,
    state_is_carried,
    unmoved_state,
)
from lm_eval_tcr.testing.requirement import line_at, require

_SAMPLED_CORRUPTIONS = 4
_HOPS = (1, 2, 3, 4, 6)
_FORMATTING = re.compile(r"""[ )\]}'"*\\]*""")


def _some_corruptions(problem: Problem) -> list[Corruption]:
    every = corruptions(problem)
    return random.Random(problem.id).sample(every, min(len(every), _SAMPLED_CORRUPTIONS))


def question_reads_back(problem: Problem) -> None:
    again = problem.family.read(problem.question, exact=True)
    require(
        again is not None and again.solution == problem.solution,
        "the question doesn't read back as the same problem; it must print each fact that "
        "solve() needs, unchanged, with fixed text that tells one fact from the next",
    )


def solution_is_correct(problem: Problem) -> None:
    result = align(problem, problem.solution)
    require(result.status == "correct", f"the gold solution aligns as {result.status}")
    answer = next(template_answers(problem, problem.solution.translate(PLAIN), 0), None)
    require(
        answer is not None and answer == normalised(problem, problem.answer),
        f"the conclusion reads as the answer {answer!r}, not {problem.answer!r}",
    )


def no_prefix_shows_an_error(problem: Problem) -> None:
    reader = Reader(problem)
    for at, char in enumerate(problem.solution):
        reader = reader.feed(char)
        require(
            reader.status in ("incomplete", "correct") and not reader.doomed,
            f"the gold solution looks wrong when cut after {problem.solution[: at + 1][-60:]!r}",
        )


def guide_accepts_the_solution(problem: Problem) -> None:
    guide = Guide(problem.family.grammar, problem.hops)
    for at, char in enumerate(problem.solution):
        following = guide.step(char)
        require(
            following, f"guided decoding can't write {char!r} in {line_at(problem.solution, at)}"
        )
        guide = following or guide
    require(guide.finished, "guided decoding can't end where the gold solution does")


def corruptions_are_found(problem: Problem) -> None:
    for case in corruptions(problem):
        reader = Reader(problem).feed(case.response)
        error = reader.error
        fault = f"a wrong {case.slot} in {line_at(case.response, case.start)}"
        if error is None:
            raise AssertionError(f"{fault} aligns as {reader.status}")
        require(
            (error.type, error.hop) == (case.type.number, case.hop),
            f"{fault} gives {error.name} at hop {error.hop}, not {case.type.name} at {case.hop}",
        )
        if case.expected is None:
            placed = case.start <= error.start < error.end <= case.end
        else:
            placed = (error.start, error.end, error.expected) == (
                case.start,
                case.end,
                case.expected,
            )
        require(placed, f"{fault} is marked at {error.found!r}")


def doom_starts_at_the_fault(problem: Problem) -> None:
    for case in _some_corruptions(problem):
        fault = f"a wrong {case.slot} in {line_at(case.response, case.start)}"
        pairs = enumerate(zip(problem.solution, case.response, strict=False))
        agreed = next((at for at, (a, b) in pairs if a.lower() != b.lower()), case.start)
        reader = Reader(problem).feed(case.response[:agreed])
        doomed = [reader.doomed]
        # A value that is closed too early shows only in what follows it. Brackets are passed over
        # as formatting, so "max(0, 0) " may yet go on as the right "max(0, 0 - 1)" does.
        shown = max(case.end + 2, skip(_FORMATTING, case.response, case.end) + 1)
        for char in case.response[agreed:shown]:
            reader = reader.feed(char)
            doomed.append(reader.doomed)
        doomed.append(reader.feed(case.response[shown:]).doomed)
        require(not doomed[0], f"{fault} is called certain before it is written")
        require(doomed[-2], f"{fault} is not called certain once it is written")
        require(doomed == sorted(doomed), f"{fault} is called certain, and then not")


def pieces_read_as_the_whole(problem: Problem) -> None:
    rng = random.Random(problem.id)
    for response in [problem.solution, *(case.response for case in _some_corruptions(problem))]:
        reader, at = Reader(problem), 0
        while at < len(response):
            size = rng.choice((1, 3, 10, 40, 400))
            reader, at = reader.feed(response[at : at + size]), at + size
        whole = align(problem, response, "template")
        require(
            (reader.status, reader.error) == (whole.status, whole.error),
            f"read in pieces it gives {reader.error or reader.status}, "
            f"but whole {whole.error or whole.status}",
        )


def follow_confirms_the_solution(problem: Problem) -> None:
    """`follow` reads the text by itself, so it sees a template that misplaces right values."""
    family = problem.family
    if not checks_of(family).path.exists():
        return
    target = normalised(problem, problem.answer) or problem.answer
    reading = read_claims(family, problem.question, problem.facts, target, problem.solution, target)
    if error := reading.error:
        raise AssertionError(
            f"follow() finds a false claim in the gold {line_at(problem.solution, error.start)}"
        )
    require(
        # One hop may have no working to follow.
        reading.status == "correct"
        or problem.hops == 1
        or "follow_confirms_the_solution" in waived(family),
        "follow() can't follow the gold solution from the question to the answer",
    )


def claims_agree_with_the_template(problem: Problem) -> None:
    for case in _some_corruptions(problem):
        require(
            align(problem, case.response).error == align(problem, case.response, "template").error,
            f"follow() excuses the wrong {case.slot} in {line_at(case.response, case.start)}",
        )


PROPERTIES: tuple[Callable[[Problem], None], ...] = (
    solver_agrees_with_oracle,
    question_reads_back,
    solution_is_correct,
    no_prefix_shows_an_error,
    guide_accepts_the_solution,
    corruptions_are_found,
    doom_starts_at_the_fault,
    pieces_read_as_the_whole,
    claims_agree_with_the_template,
    equations_are_true,
    steps_agree_with_oracle,
    cut_problems_give_the_running_answer,
    follow_confirms_the_solution,
)
# These are cheap, and a solver's slip may be rare, so they come first and see more problems.
_OF_VALUES = (
    equations_are_true,
    solver_agrees_with_oracle,
    steps_agree_with_oracle,
    cut_problems_give_the_running_answer,
    question_reads_back,
    follow_confirms_the_solution,
)


@dataclass(frozen=True)
class Failure:
    property: str
    message: str
    problem: Problem | None = None  # the smallest that was found to fail


def _sampling_is_repeatable(family: Family, drawn: list[Problem]) -> None:
    draws = [(problem.hops, int(problem.id.rpartition("/")[2])) for problem in drawn]
    require(
        [family.draw(*draw) for draw in draws] == drawn,
        "one seed gave two problems; draw only from sample()'s rng",
    )
    for hash_seed in (1, 2):
        require(
            questions_of(family, draws, hash_seed) == [problem.question for problem in drawn],
            "one seed gave another problem in a new process; sort any set before drawing from "
            "it, and don't use hash()",
        )


def _every_type_is_reachable(family: Family, drawn: list[Problem]) -> None:
    reached = {case.type for problem in drawn for case in corruptions(problem)}
    missed = [kind.name for kind in family.error_types if kind not in reached]
    require(not missed, f"no step that solve() yielded can show {', '.join(missed)}")


def _demonstrations_show_every_step(family: Family, drawn: list[Problem]) -> None:
    shown = {step.form.name for demo in family.demonstrations(2) for step in demo.trace}
    missed = {step.form.name for problem in drawn for step in problem.trace[:-1]} - shown
    require(not missed, f"no demonstration shows {', '.join(sorted(missed))}; raise DEMO_HOPS")


def _long_problems_work(family: Family, drawn: list[Problem]) -> None:
    problem = family.draw(family.max_hops, 0)
    try:
        for check in (solver_agrees_with_oracle, question_reads_back, solution_is_correct):
            check(problem)
    except AssertionError as error:
        raise AssertionError(f"at {family.max_hops} hops (MAX_HOPS), {error}") from None


def _settings_are_read_back(family: Family, drawn: list[Problem]) -> None:
    if family.difficulty_of is None:
        return
    ends = [end.draw(hops, 0) for end in family.extremes() for hops in _short_lengths(family)[::2]]
    for problem in drawn + ends:
        with blame(family.files.code):
            shown = family.difficulty_of(**copy.deepcopy(problem.facts))
        require(
            shown == problem.family.difficulty,
            f"a problem sampled with {problem.family.difficulty} has the difficulty_of() {shown}",
        )
    for problem in ends:
        for check in (solver_agrees_with_oracle, question_reads_back, solution_is_correct):
            check(problem)


def _smallest_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: (problem.hops, len(problem.question)))


def _of_each(check: Callable[[Problem], None], problems: list[Problem]) -> Iterator[Failure]:
    for problem in problems:
        try:
            check(problem)
        except AssertionError as error:
            yield Failure(check.__name__, str(error), problem)
            return


def _of_all(
    check: Callable[[Family, list[Problem]], None], family: Family, problems: list[Problem]
) -> Iterator[Failure]:
    name = check.__name__.lstrip("_")
    try:
        if name not in waived(family):
            check(family, problems)
    except AssertionError as error:
        yield Failure(name, str(error))


def _short_lengths(family: Family) -> list[int]:
    return [hops for hops in _HOPS if hops <= family.max_hops]


def _of_each_length(family: Family, examples: int) -> list[Problem]:
    lengths = dict.fromkeys((*_short_lengths(family), *family.hop_counts))
    return _smallest_first(family.draw(hops, seed) for hops in lengths for seed in range(examples))


def doubts(family: Family, examples: int) -> Iterator[Failure]:
    """What looks wrong in a family that passes, though it may be meant."""
    drawn = _of_each_length(family, examples)
    findings = {
        "equations_are_true": chain.from_iterable(map(false_equations, drawn)),
        "state_is_carried": unmoved_state(drawn),
        "types_fit_their_slots": crossed_types(family, drawn),
    }
    for name, found in findings.items():
        if name not in waived(family) and (finding := next(found, None)):
            yield Failure(name, finding.fault)


def value_failures(family: Family, examples: int) -> Iterator[Failure]:
    drawn = _of_each_length(family, examples)
    yield from _of_each(equations_are_true, drawn)
    yield from _of_all(state_is_carried, family, drawn)
    for check in _OF_VALUES[1:]:
        yield from _of_each(check, drawn)
    yield from _of_all(types_fit_their_slots, family, drawn)


def failures_of(family: Family, examples: int) -> Iterator[Failure]:
    """Lazily, and the cheapest checks first."""
    sizes = _short_lengths(family)
    drawn = [family.draw(sizes[seed % len(sizes)], seed) for seed in range(examples)]
    drawn = _smallest_first(drawn + [family.draw(hops, 0) for hops in family.hop_counts[:1]])
    failed = False
    for failure in chain(
        value_failures(family, examples),
        *(_of_each(check, drawn) for check in PROPERTIES if check not in _OF_VALUES),
    ):
        failed = True
        yield failure
    yield from _of_all(_settings_are_read_back, family, drawn)
    if family is family.base:  # A setting may rule a type out, as when there are no distractors.
        yield from _of_all(_every_type_is_reachable, family, drawn)
    yield from _of_all(_demonstrations_show_every_step, family, drawn)
    if not failed:
        yield from _of_all(_long_problems_work, family, drawn)
    yield from _of_all(_sampling_is_repeatable, family, drawn)


def check_family(family: Family, examples: int = 20) -> list[Failure]:
    """Run the whole contract, smallest problems first. An empty list means that it holds."""
    failures: list[Failure] = []
    try:
        for failure in failures_of(family, examples):
            failures.append(failure)  # one by one, to keep those found before a crash
    except TcrError as error:
        failures.append(Failure("files_work", str(error)))
    return failures
