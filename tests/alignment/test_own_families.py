"""Users' families whose steps name a variable twice, or print a list."""

import pytest

from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import PROPERTIES
from tests.alignment.by_template import align
from tests.alignment.streaming import assert_right_at_every_character

TAXONOMY = """
types:
  - {number: 1, name: recall, slots: [%s], description: A fact is wrong.}
  - {number: 2, name: update, slots: [%s, answer], description: A result is wrong.}
  - {number: 3, name: less_hops, slots: [less_hops], description: It stops early.}
  - {number: 4, name: more_hops, slots: [more_hops], description: It goes on.}
"""
FILES = {
    "tasks/counter.py": """
from lm_eval_tcr.problems import WORD, Step

HOP_COUNTS = (3,)
SLOTS = {"name": WORD}

def sample(rng, hops):
    gains = [{"gain": rng.randint(1, 9)} for _ in range(hops)]
    return {"name": rng.choice(["hr", "k"]), "start": rng.randint(10, 60), "gains": gains}

def solve(name, start, gains):
    for item in gains:
        yield Step("add", name=name, **item, old=start, new=(start := start + item["gain"]))
    yield Step("conclusion", answer=start)
""",
    "templates/counter.jinja": """
{% set order = ["add ...", "conclusion"] %}
{% macro question(name, start, gains) %}
Set {{ name }} to {{ start }}.{% for g in gains %} Add {{ g.gain }}.{% endfor %} What is it now?
{% endmacro %}
{% macro add(n, name, gain, old, new) %}
{{ n }}. Update: {{ name }} = {{ name }} + {{ gain }} = {{ old }} + {{ gain }} = {{ new }}.
{% endmacro %}
{% macro conclusion(answer) %}So the value is {{ answer }}.{% endmacro %}
""",
    "error_taxonomy/counter.yaml": TAXONOMY % ("name, gain, old", "new"),
    "tasks/shelf.py": """
from lm_eval_tcr.problems import INTEGERS, WORD, WORDS, Step

HOP_COUNTS = (3,)
MAX_HOPS = 5
SLOTS = {"item": WORD, "row": WORDS, "sizes": INTEGERS, "answer": WORDS}

def sample(rng, hops):
    return {"things": [{"item": rng.choice(["cup", "ball", "pen"])} for _ in range(hops)]}

def solve(things):
    row = []
    for thing in things:
        row.append(thing["item"])
        yield Step("put", **thing, row=" ".join(row), sizes=[100 * len(item) for item in row])
    yield Step("conclusion", answer=" ".join(row))
""",
    "templates/shelf.jinja": """
{% set order = ["put ...", "conclusion"] %}
{% macro question(things) %}
A shelf is empty.{% for t in things %} Put up a {{ t.item }}.{% endfor %} What is on it?
{% endmacro %}
{% macro put(n, item, row, sizes) %}
{{ n }}. With the {{ item }}, the shelf holds [{{ row }}] of sizes [{{ sizes|join(", ") }}].
{% endmacro %}
{% macro conclusion(answer) %}So the shelf ends as [{{ answer }}].{% endmacro %}
""",
    "error_taxonomy/shelf.yaml": TAXONOMY % ("item", "row, sizes"),
}
QUESTIONS = {
    "counter": "Set hr to 49. Add 4. Add 7. What is it now?",
    "shelf": "A shelf is empty. Put up a cup. Put up a ball. Put up a pen. What is on it?",
}


@pytest.fixture(autouse=True)
def pack(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))


def edited(name, old, new):
    problem = get_family(name).read(QUESTIONS[name])
    assert old in problem.solution
    return problem, problem.solution.replace(old, new)


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_contract_holds(name):
    for seed, holds in enumerate(PROPERTIES * 3):
        holds(get_family(name).draw(3, seed))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("counter", "hr + 4 = 49 + 4", "49 + 4"),
        ("counter", "hr + 7 = 53 + 7", "53 + 7"),
        ("shelf", "cup ball pen", "cup, ball, pen"),
        ("shelf", "cup ball pen", "cup,ball,pen"),
        ("shelf", "cup ball pen", "cup; ball; pen"),
        ("shelf", "cup ball pen", "'cup', 'ball', 'pen'"),
        ("shelf", "300, 400, 300", "300,400,300"),
        ("shelf", "300, 400, 300", "300 400 300"),
        ("shelf", "300, 400, 300", "300, 400 and 300"),
    ],
)
def test_a_right_step_is_right_throughout(name, old, new):
    problem, response = edited(name, old, new)
    result = align(problem, response)
    assert (result.status, result.answer_correct) == ("correct", True)
    assert_right_at_every_character(problem, response)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("counter", "hr + 7 = 53 + 7 = 60", "hr + 7 = 60"),
        ("counter", "hr + 7 = 53 + 7 = 60", "60"),
        ("counter", "53 + 7", "7 + 53"),
        ("counter", "hr + 7 = 53 + 7", "7 + 53"),
        ("shelf", "holds [cup ball pen]", "holds [cup, ball and pen]"),
        ("shelf", "holds [cup ball]", "holds [cup and ball]"),
        ("shelf", "holds [cup ball]", "holds only [cup, ball]"),
        ("shelf", "as [cup ball pen]", "as now [cup, ball, pen]"),
    ],
)
def test_other_right_forms_are_no_error(name, old, new):
    result = align(*edited(name, old, new))
    assert (result.error, result.answer_correct) == (None, True)


def test_the_last_item_of_an_answer_may_follow_and():
    result = align(*edited("shelf", "as [cup ball pen]", "as [cup, ball, and pen]"))
    assert (result.status, result.answer) == ("correct", "cup ball pen")


@pytest.mark.parametrize(
    ("name", "old", "new", "found", "hop"),
    [
        ("counter", "hr + 7 = 53 + 7 = 60", "53 + 7 = 61", "61", 2),
        ("counter", "hr + 7 = 53 + 7", "52 + 7", "52", 2),
        ("counter", "hr + 7", "k + 7", "k", 2),
        ("shelf", "holds [cup ball pen]", "holds [cup, pen, ball]", "cup, pen, ball", 3),
        ("shelf", "holds [cup ball pen]", "holds [cup, ball]", "cup, ball", 3),
        ("shelf", "holds [cup ball]", "holds [cup, ball, pen]", "cup, ball, pen", 2),
        ("shelf", "300, 400, 300", "300 400 200", "200", 3),
    ],
)
def test_a_wrong_step_in_those_forms_is_found(name, old, new, found, hop):
    error = align(*edited(name, old, new)).error
    assert (error.found, error.hop) == (found, hop)
