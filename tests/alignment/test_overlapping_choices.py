"""A user's family with no opening, digits in its names, and choices that hold one another."""

import pytest

from lm_eval_tcr.alignment import Reader
from lm_eval_tcr.alignment.answers import read_answer
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import PROPERTIES
from tests.alignment.by_template import align

FILES = {
    "tasks/compass.py": """
from lm_eval_tcr.problems import NAME, Step, choice

HOP_COUNTS = (3,)
WAYS = ["north", "north east", "east", "south-east", "south", "south west", "west", "north west"]
SLOTS = dict.fromkeys(["start", "way", "answer"], choice(*WAYS)) | {"robot": NAME}

def sample(rng, hops):
    turns = [{"by": rng.randint(1, 7)} for _ in range(hops)]
    return {"robot": rng.choice(["R2", "Big Red"]), "start": rng.choice(WAYS), "turns": turns}

def solve(robot, start, turns):
    yield Step("begin", robot=robot, start=start)
    way = start
    for turn in turns:
        way = WAYS[(WAYS.index(way) + turn["by"]) % 8]
        yield Step("turn", **turn, way=way)
    yield Step("conclusion", answer=way)
""",
    "templates/compass.jinja": """
{% set order = ["begin", "turn ...", "conclusion"] %}
{% macro question(robot, start, turns) %}
{{ robot }} faces {{ start }}.{% for t in turns %} It turns {{ t.by }}.{% endfor %} Which way now?
{% endmacro %}
{% macro begin(robot, start) %}{{ robot }} starts out {{ start }} THEN.{% endmacro %}
{% macro turn(by, way) %}Each turn of {{ by }} leaves it facing {{ way }}{% endmacro %}
{% macro conclusion(answer) %}So it ends up facing {{ answer }}.{% endmacro %}
""",
    "error_taxonomy/compass.yaml": """
types:
  - {number: 1, name: recall, slots: [robot, start, by], description: A fact is wrong.}
  - {number: 2, name: way, slots: [way, answer], description: A direction is wrong.}
  - {number: 3, name: less_hops, slots: [less_hops], description: It stops early.}
  - {number: 4, name: more_hops, slots: [more_hops], description: It goes on.}
""",
}


@pytest.fixture
def compass(tmp_path, monkeypatch, request):
    then = getattr(request, "param", "at rest")
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text.replace("THEN", then), encoding="utf-8")
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    return get_family("compass")


@pytest.mark.parametrize("holds", PROPERTIES, ids=lambda holds: holds.__name__)
def test_the_contract_holds(compass, holds):
    for seed in range(16):
        holds(compass.draw(2, seed))


@pytest.mark.parametrize("written", ["north west", "north-west", "Northwest"])
def test_the_longer_choice_is_read_however_it_is_joined(compass, written):
    problem = compass.read("R2 faces west. It turns 2. Which way now?")
    result = align(problem, problem.solution.replace("up facing north", f"up facing {written}"))
    assert (result.error.found, result.answer) == (written, "north west")


@pytest.mark.parametrize("compass", ["with no turn"], indirect=True)
def test_the_next_word_is_not_taken_for_a_longer_choice(compass):
    problem = compass.read("R2 faces north. It turns 2. Which way now?")
    assert not Reader(problem).feed("R2 starts out north w").doomed
    assert Reader(problem).feed("R2 starts out north west").doomed


def test_a_preamble_is_not_taken_for_a_wrong_name(compass):
    reader = Reader(compass.draw(1, 0))
    for char in "Okay, let us work it out.\n":
        reader = reader.feed(char)
        assert not reader.doomed


@pytest.mark.parametrize(
    ("written", "third", "answer"),
    [
        ("north-east", "north east", "north east"),
        ("northeast", "north east", "north east"),
        ("north east", "north-east", "north-east"),
        ("north", "north east", "north"),
        ("north-east", "south", None),
    ],
)
def test_a_stated_choice_is_never_read_by_its_half(written, third, answer):
    assert read_answer(f"The answer is {written}.", "choice", ["north", "east", third]) == answer
