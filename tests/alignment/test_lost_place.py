"""Text that the reader can't follow is `off_template`, and never the cause of a first error."""

import random

import pytest

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import corruptions
from tests.alignment.by_template import align
from tests.alignment.styles import STYLES
from tests.alignment.test_aligner import edited
from tests.problems.figures import BUILT_IN, figure

# Each says something true in place of a step. The last value of a step is its outcome.
REWORDINGS = [
    "That one is easy.",
    "{first} leads to {last}.",
    "After {first}, we have {last}.",
    "Now it stands at {last}.",
    "So we get {last}.",
    "Let's take {first}, which gives {last}.",
    "We'll begin with {first}: {last}.",
]
LAYOUTS = ["no labels", "bullets", "step labels", "one line", "preamble", "no bold"]


def hops_of(problem):
    stages = problem.family.grammar.stages
    return [step for step in problem.trace if stages[step.stage].is_hop]


def reworded(problem, rng):
    """The solution with a run of steps, most often the first, in other words."""
    steps = [step for step in problem.trace[1:-1] if step.values]
    start = rng.choice((0, 0, 1, rng.randrange(len(steps))))
    text = problem.solution
    for step in steps[start : start + rng.choice((1, 1, 2, 12))]:
        values = [step.values[slot.name] for slot in step.form.slots if slot.name != "n"]
        label = step.text.partition(" ")[0] + " " if step.text[0].isdigit() else ""
        words = rng.choice(REWORDINGS).format(first=values[0], last=values[-1])
        text = text.replace(step.text, label + words, 1)
    if rng.random() < 0.5:
        text = text.removeprefix(problem.trace[0].text).lstrip()
    for layout in rng.sample(LAYOUTS, rng.randint(0, 2)):
        text = STYLES[layout](text)
    return text


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_right_chain_with_steps_in_other_words_has_no_error(name):
    rng = random.Random(0)
    for seed in range(150):
        problem = get_family(name).draw(rng.choice((2, 3, 5, 14)), seed)
        response = reworded(problem, rng)
        assert align(problem, response).error is None, response


@pytest.mark.parametrize("name", BUILT_IN)
def test_pieces_agree_with_the_whole_where_steps_are_in_other_words(name):
    rng = random.Random(1)
    for seed in range(12):
        problem = get_family(name).draw(rng.randint(2, 4), seed)
        text, reader, at = reworded(problem, rng), Reader(problem), 0
        while at < len(text):
            size = rng.choice((1, 9, 60))
            reader, at = reader.feed(text[at : at + size]), at + size
            whole = Reader(problem).feed(text[:at])
            for field in ("status", "error", "doomed", "slot"):
                assert getattr(reader, field) == getattr(whole, field), text[:at]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (
            "llc",
            "1. The last letter of 'garden' is 'n'. The current concatenating result is 'n'.\n2.",
            "Garden closes on an n.\n",
        ),
        (
            "mdm",
            "Multiply 326 by 9 (units place of 3589)**\n\\[326 * 9 = 2934\\]",
            "The units**\nThey give 2934.",
        ),
        ("parity_nl", "becomes tails up", "becomes heads down"),
        ("parity_nl", "3. Daniel flips", "3. He flips"),
        ("moas", "17 + 48 = 65", "48 + 17 = 65"),
        ("moas", "10. Subtract...", "So we get 18."),
        ("moas", "65 - 25 = 40", "65 + (-25) = 40"),
        ("moas", "Subtract 25: 65 - 25", "Add -25: 65 + -25"),
        ("moas", "Add 48: 17 + 48 = 65.\n3. Subtract 25: 65", "Add 48, less 25: 17 + 48"),
        ("moas", "17 + 48 = 65.\n3. Subtract 25: 65", "17 + 48"),
        ("mdm", "326 * 8 =", "8 * 326 ="),
        ("llc", "\n\nTherefore...", "\n11. The last letter of each word is now in place."),
    ],
)
def test_a_right_step_put_another_way_is_no_error(name, old, new):
    problem, response, _ = edited(name, old, new)
    result = align(problem, response)
    assert (result.status, result.error) == ("off_template", None)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("opening", ["", "Happy to help.\n", "First, a look at the facts.\n\n"])
def test_another_opening_hides_no_error(name, opening):
    problem = get_family(name).draw(3, 1)
    for case in corruptions(problem):
        if case.start > len(first := problem.trace[0].text):
            error = align(problem, opening + case.response[len(first) :].lstrip()).error
            assert error and (error.type, error.hop) == (case.type.number, case.hop), case.response


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("layout", ["no bold", "no labels", "preamble"])
def test_a_skipped_step_is_still_an_error(name, layout):
    problem = figure(name)
    for step in hops_of(problem)[name == "moas" :]:  # its first only restates the starting point
        response = STYLES[layout](problem.solution.replace(f"{step.text}\n", "", 1))
        error = align(problem, response).error
        assert error and error.hop >= step.hop, response


@pytest.mark.parametrize("name", ["parity_nl", "llc", "moas", "clf", "objc", "nums"])
@pytest.mark.parametrize("ending", ["The answer is %s.", "\\boxed{%s}\n\nI hope that helps!"])
def test_a_right_answer_does_not_stand_for_the_last_step(name, ending):
    problem = figure(name)
    steps = problem.solution.rpartition(problem.trace[-2].text)[0]
    assert align(problem, f"{steps}\n{ending % problem.answer}").error.name == "less_hops"


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        *(("moas", number) for number in ("34", "1", "0", "2.", "-3", "**18**", "18\n", "1,204")),
        *(("llc", letters) for letters in ("ne", "s", "t", "n e")),
        ("parity_nl", "Heads up."),
        ("mdm", "1170014"),
        ("clf", "<think>Two in, one out.</think>\n\n1"),
    ],
)
def test_a_bare_answer_has_no_step(name, answer):
    result = align(figure(name), answer)
    assert result.status == "off_template" and result.answer is not None


@pytest.mark.parametrize("question", ["47 * 86", "326 * 3589"])
@pytest.mark.parametrize("opens", [True, False])
def test_another_route_to_a_product_is_no_error(question, opens):
    def problem_of(product):
        return get_family("mdm").read(f"{product} = ? please think step-by-step.")

    problem = problem_of(question)
    steps = [step.text for step in hops_of(problem)]
    a, b = question.split(" * ")
    product = 8 * int(a)
    routes = [
        problem_of(f"{b} * {a}").solution,
        problem.solution.replace("\n\n".join(steps), "\n\n".join(reversed(steps))),
        problem.solution.replace("by 8 ", "by 80 ").replace(f"8 = {product}", f"80 = {product}0"),
    ]
    for response in routes:
        response = response if opens else response.partition("\n\n")[2]
        reader = Reader(problem)
        for at in range(0, len(response), 7):
            reader = reader.feed(response[at : at + 7])
        assert align(problem, response).status == reader.status == "off_template", response


def test_an_error_carried_forward_is_not_taken_for_two_steps_exchanged():
    flips = "Then Uma flips. " * 2
    problem = get_family("parity_nl").read(
        f"The coin is initially heads up. {flips}Is the coin finally heads up or tails up?"
    )
    response = "".join(
        f"Uma flips the coin. (Coin becomes {side} up.)\n" for side in ("heads", "tails")
    )
    assert align(problem, response).error.name == "state_update"
