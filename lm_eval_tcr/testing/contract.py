"""The properties. Each takes a problem, and raises AssertionError if it doesn't hold."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lm_eval_tcr.alignment import Guide, Reader, align
from lm_eval_tcr.alignment.claims.reader import read_claims
from lm_eval_tcr.alignment.conclusions import normalised, template_answers
from lm_eval_tcr.alignment.lexicon import PLAIN
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.testing.mutations import Corruption, corruptions
from lm_eval_tcr.testing.other_process import questions_of

_SAMPLED_CORRUPTIONS = 4
_HOPS = (1, 2, 3, 4, 6)


def _require(holds: object, fault: str) -> None:
    if not holds:  # not `assert`, which python -O would remove
        raise AssertionError(fault)


def _line(response: str, at: int) -> str:
    return repr(response[response.rfind("\n", 0, at) + 1 :].partition("\n")[0])


def _some_corruptions(problem: Problem) -> list[Corruption]:
    every = corruptions(problem)
    return random.Random(problem.id).sample(every, min(len(every), _SAMPLED_CORRUPTIONS))


def solver_agrees_with_oracle(problem: Problem) -> None:
    if problem.family.oracle is not None:
        with blame(problem.family.files.code):
            answer = problem.family.oracle(**copy.deepcopy(problem.facts))
        _require(
            str(answer).lower() == problem.answer,
            f"solve() answers {problem.answer!r}, but oracle() answers {answer!r}",
        )


def question_reads_back(problem: Problem) -> None:
    again = problem.family.read(problem.question, exact=True)
    _require(
        again is not None and again.solution == problem.solution,
        "the question doesn't read back as the same problem; it must print each fact that "
        "solve() needs, unchanged, with fixed text that tells one fact from the next",
    )


def solution_is_correct(problem: Problem) -> None:
    result = align(problem, problem.solution)
    _require(result.status == "correct", f"the gold solution aligns as {result.status}")
    answer = next(template_answers(problem, problem.solution.translate(PLAIN), 0), None)
    _require(
        answer is not None and answer == normalised(problem, problem.answer),
        f"the conclusion reads as the answer {answer!r}, not {problem.answer!r}",
    )


def no_prefix_shows_an_error(problem: Problem) -> None:
    reader = Reader(problem)
    for at, char in enumerate(problem.solution):
        reader = reader.feed(char)
        _require(
            reader.status in ("incomplete", "correct") and not reader.doomed,
            f"the gold solution looks wrong when cut after {problem.solution[: at + 1][-60:]!r}",
        )


def guide_accepts_the_solution(problem: Problem) -> None:
    guide = Guide(problem.family.grammar, problem.hops)
    for at, char in enumerate(problem.solution):
        following = guide.step(char)
        _require(
            following, f"guided decoding can't write {char!r} in {_line(problem.solution, at)}"
        )
        guide = following or guide
    _require(guide.finished, "guided decoding can't end where the gold solution does")


def corruptions_are_found(problem: Problem) -> None:
    for case in corruptions(problem):
        reader = Reader(problem).feed(case.response)
        error = reader.error
        fault = f"a wrong {case.slot} in {_line(case.response, case.start)}"
        if error is None:
            raise AssertionError(f"{fault} aligns as {reader.status}")
        _require(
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
        _require(placed, f"{fault} is marked at {error.found!r}")


def doom_starts_at_the_fault(problem: Problem) -> None:
    for case in _some_corruptions(problem):
        fault = f"a wrong {case.slot} in {_line(case.response, case.start)}"
        pairs = enumerate(zip(problem.solution, case.response, strict=False))
        agreed = next((at for at, (a, b) in pairs if a.lower() != b.lower()), case.start)
        reader = Reader(problem).feed(case.response[:agreed])
        doomed = [reader.doomed]
        # A value that is closed too early shows only in what follows it.
        for char in case.response[agreed : case.end + 2]:
            reader = reader.feed(char)
            doomed.append(reader.doomed)
        doomed.append(reader.feed(case.response[case.end + 2 :]).doomed)
        _require(not doomed[0], f"{fault} is called certain before it is written")
        _require(doomed[-2], f"{fault} is not called certain once it is written")
        _require(doomed == sorted(doomed), f"{fault} is called certain, and then not")


def pieces_read_as_the_whole(problem: Problem) -> None:
    rng = random.Random(problem.id)
    for response in [problem.solution, *(case.response for case in _some_corruptions(problem))]:
        reader, at = Reader(problem), 0
        while at < len(response):
            size = rng.choice((1, 3, 10, 40, 400))
            reader, at = reader.feed(response[at : at + size]), at + size
        whole = align(problem, response, "template")
        _require(
            (reader.status, reader.error) == (whole.status, whole.error),
            f"read in pieces it gives {reader.error or reader.status}, "
            f"but whole {whole.error or whole.status}",
        )


def claims_agree_with_the_template(problem: Problem) -> None:
    facts, target = problem.facts, normalised(problem, problem.answer) or problem.answer
    reading = read_claims(problem.family, problem.question, facts, target, problem.solution, target)
    if error := reading.error:
        raise AssertionError(
            f"the gold solution has a false claim in {_line(problem.solution, error.start)}"
        )
    for case in _some_corruptions(problem):
        _require(
            align(problem, case.response).error == align(problem, case.response, "template").error,
            f"follow() excuses the wrong {case.slot} in {_line(case.response, case.start)}",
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
)


@dataclass(frozen=True)
class Failure:
    property: str
    message: str
    problem: Problem | None = None  # the smallest that was found to fail


def _sampling_is_repeatable(family: Family, drawn: list[Problem]) -> None:
    draws = [(problem.hops, int(problem.id.rpartition("/")[2])) for problem in drawn]
    _require(
        [family.draw(*draw) for draw in draws] == drawn,
        "one seed gave two problems; draw only from sample()'s rng",
    )
    for hash_seed in (1, 2):
        _require(
            questions_of(family, draws, hash_seed) == [problem.question for problem in drawn],
            "one seed gave another problem in a new process; sort any set before drawing from "
            "it, and don't use hash()",
        )


def _every_type_is_reachable(family: Family, drawn: list[Problem]) -> None:
    reached = {case.type for problem in drawn for case in corruptions(problem)}
    missed = [kind.name for kind in family.error_types if kind not in reached]
    _require(not missed, f"no step that solve() yielded can show {', '.join(missed)}")


def _demonstrations_show_every_step(family: Family, drawn: list[Problem]) -> None:
    shown = {step.form.name for demo in family.demonstrations(2) for step in demo.trace}
    missed = {step.form.name for problem in drawn for step in problem.trace[:-1]} - shown
    _require(not missed, f"no demonstration shows {', '.join(sorted(missed))}; raise DEMO_HOPS")


def _long_problems_work(family: Family, drawn: list[Problem]) -> None:
    problem = family.draw(family.max_hops, 0)
    try:
        for check in (solver_agrees_with_oracle, question_reads_back, solution_is_correct):
            check(problem)
    except AssertionError as error:
        raise AssertionError(f"at {family.max_hops} hops (MAX_HOPS), {error}") from None


_FAMILY_PROPERTIES = (
    _sampling_is_repeatable,
    _every_type_is_reachable,
    _demonstrations_show_every_step,
    _long_problems_work,
)


def _failures(family: Family, examples: int) -> Iterator[Failure]:
    sizes = [hops for hops in _HOPS if hops <= family.max_hops]
    drawn = [family.draw(sizes[seed % len(sizes)], seed) for seed in range(examples)]
    drawn += [family.draw(hops, 0) for hops in family.hop_counts[:1]]
    drawn.sort(key=lambda problem: (problem.hops, len(problem.question)))
    # The first two are cheap, and a solver's slip may be rare.
    more = [
        family.draw(hops, seed) for hops in (*sizes, *family.hop_counts) for seed in range(examples)
    ]
    more = sorted(drawn + more, key=lambda problem: (problem.hops, len(problem.question)))
    failed = False
    for check in PROPERTIES:
        for problem in more if check in PROPERTIES[:2] else drawn:
            try:
                check(problem)
            except AssertionError as error:
                failed = True
                yield Failure(check.__name__, str(error), problem)
                break
    for family_check in _FAMILY_PROPERTIES[:-1] if failed else _FAMILY_PROPERTIES:
        try:
            family_check(family, drawn)
        except AssertionError as error:
            yield Failure(family_check.__name__.lstrip("_"), str(error))


def check_family(family: Family, examples: int = 20) -> list[Failure]:
    """Run the whole contract, smallest problems first. An empty list means that it holds."""
    failures: list[Failure] = []
    try:
        for failure in _failures(family, examples):
            failures.append(failure)  # one by one, to keep those found before a crash
    except TcrError as error:
        failures.append(Failure("files_work", str(error)))
    return failures
