"""Lists and mappings as state, and steps that are equally right."""

import pytest

from lm_eval_tcr.alignment import Guide, Reader, align
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.testing import PROPERTIES
from tests.alignment.streaming import assert_right_at_every_character

CODE = """
from lm_eval_tcr.problems import *

HOP_COUNTS = (3,)
SIDE = choice("left", "right")
SLOTS = {"name": NAME, "coins": mapping_of(NAME, INTEGER), "sides": list_of(SIDE)}
SLOTS |= {"sizes": INTEGERS, "toys": mapping_of(WORD, WORDS)}
NAMES = ["Al", "Mary Ann", "Theo"]

def sample(rng, hops):
    return {"gifts": [{"name": rng.choice(NAMES), "gift": rng.randint(1, 99)} for _ in range(hops)]}

def solve(gifts):
    coins = dict.fromkeys(NAMES, 0)
    for gift in gifts:
        coins[gift["name"]] += gift["gift"]
        sides = [SIDE.choices[count % 2] for count in coins.values()]
        toys = {"a": "red ball", "top": "salt and pepper"}
        yield Step("give", **gift, coins=coins, sizes=[*coins.values()], sides=sides, toys=toys)
    yield Step("conclusion", answer=max(coins.values()))
"""
TEMPLATE = """
{% set order = ["give ...", "conclusion"] %}
{% macro question(gifts) %}
{% for g in gifts %}{{ g.name }} gets {{ g.gift }}. {% endfor %}What is the most that anyone has?
{% endmacro %}
{% macro give(n, name, gift, coins, sizes, sides, toys) %}
{{ n }}. Give {{ gift }} to {{ name }}, for ({{ coins.items()|map("join", ": ")|join(", ") }}).
Sizes are [{{ sizes|join(", ") }}] on sides [{{ sides|join(" / ") }}].
Shelf {{ toys.items()|map("join", " holds the ")|join("; ") }}.
{% endmacro %}
{% macro conclusion(answer) %}So the most is {{ answer }}.{% endmacro %}
"""
TAXONOMY = """
types:
  - {number: 1, name: recall, slots: [name, gift, toys], description: A fact is wrong.}
  - {number: 2, name: state, slots: [coins, sizes, sides, answer], description: A result is wrong.}
  - {number: 3, name: stale, slots: [coins], sources: [previous_step], description: It is old.}
  - {number: 4, name: less_hops, slots: [less_hops], description: It stops early.}
  - {number: 5, name: more_hops, slots: [more_hops], description: It goes on.}
"""
QUESTIONS = {
    "purses": "Al gets 5. Theo gets 8. Al gets 2. What is the most that anyone has?",
    "shuffled_objects": "Al has the cup. Bo has the red ball. Cy has the key. "
    "Then Cy and Bo swap. Then Al and Cy swap. What does Al have at the end?",
}
COINS, ITEMS = "(Al: 7, Mary Ann: 0, Theo: 8)", "[red ball, key, cup]"


@pytest.fixture(autouse=True)
def template(tmp_path, monkeypatch):
    files = {"tasks/purses.py": CODE, "error_taxonomy/purses.yaml": TAXONOMY}
    for name, text in (files | {"templates/purses.jinja": TEMPLATE}).items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    return tmp_path / "templates" / "purses.jinja"


def edited(old, new):
    problems = (get_family(name).read(question) for name, question in QUESTIONS.items())
    (problem,) = [problem for problem in problems if old in problem.solution]
    return problem, problem.solution.replace(old, new)


@pytest.mark.parametrize("hops", [1, 2])
def test_the_contract_holds_even_where_a_list_is_longer_than_the_chain(hops):
    for seed, holds in enumerate(PROPERTIES):
        holds(get_family("purses").draw(hops, seed))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (COINS, "(Theo: 8, Al: 7, Mary Ann: 0)"),
        (COINS, "(Al = 7; Mary Ann = 0 and Theo = 8)"),
        (COINS, "(**Al**: 7, **Mary Ann**: 0, **Theo**: 8)"),
        (
            "a holds the red ball; top holds the salt and pepper",
            "top: salt and pepper, a: red ball",
        ),
        (ITEMS, "['red ball', 'key', 'cup']"),
        (ITEMS, "[the Red Ball, the key, and a cup]"),
        (ITEMS, "[red ball,key and cup]"),
        (ITEMS, "red ball, key, cup"),
        ("Cy and Bo swap", "Bo and Cy swap"),
    ],
)
def test_a_right_state_is_right_at_every_character(old, new):
    problem, response = edited(old, new)
    assert align(problem, response, "template").status == "correct"
    assert_right_at_every_character(problem, response)


@pytest.mark.parametrize(
    ("old", "new", "name", "expected", "found", "element"),
    [
        (COINS, "(Theo: 8, Al: 5, Mary Ann: 0)", "stale", "7", "5", "Al"),
        (COINS, "(Al: 7, Mary Ann: 0, Theo: 5)", "state", "8", "5", "Theo"),
        (COINS, "(Al: 7, Al: 7, Theo: 8)", "state", "Mary Ann", "Al", None),
        (COINS, "(Al: 7, Theo: 8)", "state", COINS[1:-1], "Al: 7, Theo: 8", "Mary Ann"),
        (COINS, COINS[:-1] + ", Bo: 1)", "state", "", "Bo", None),
        ("[7, 0, 8]", "[7, 1, 8]", "state", "0", "1", 2),
        (ITEMS, "[cup, key, red ball]", "missed_swap", "red ball", "cup", 1),
        (ITEMS, "[red ball, cup, key]", "state_update", "key", "cup", 2),
        (ITEMS, "[red ball, key]", "state_update", ITEMS[1:-1], "red ball, key", 3),
        (ITEMS, "[red ball, key, cup, cup]", "state_update", "", "cup", 4),
        ("Cy and Bo swap", "Bo and Al swap", "name_recall", "Cy", "Al", None),
        ("Cy and Bo swap", "Bo and Bo swap", "name_recall", "Cy", "Bo", None),
        ("Cy and Bo swap", "Al and Bo swap", "name_recall", "Cy", "Al", None),
    ],
)
def test_the_wrong_element_is_located(old, new, name, expected, found, element):
    problem, response = edited(old, new)
    error = align(problem, response).error
    assert (error.name, error.expected, error.found) == (name, expected, found)
    assert error.element == element
    assert Reader(problem).feed(response[: error.end + 2]).doomed


@pytest.mark.parametrize(
    "new",
    [
        "[Al: red ball, Bo: key, Cy: cup]",
        "[red ball, brass key, cup]",
        "[red ball (Al), key (Bo), cup (Cy)]",
        "[red ball, ..., cup]",
        "Al the red ball, Bo the key, and Cy the cup",
        "us the new list",
        "the same list",
        "this:\n- red ball\n- key\n- cup",
        "red ball, key, cup, as we wanted",
    ],
)
def test_a_state_in_another_form_is_no_error(new):
    assert align(*edited(ITEMS, new)).error is None


@pytest.mark.parametrize(
    ("old", "new"), [(COINS, "(Theo: 8, Al: 7)"), ("Cy and Bo swap", "Bo and Cy swap")]
)
def test_guided_decoding_leaves_the_order_and_the_length_to_the_model(old, new):
    problem, response = edited(old, new)
    guide = Guide(problem.family.grammar, problem.hops)
    for char in response:
        guide = guide.step(char)
    assert guide.finished


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('sides|join(" / ")', 'sides|join(" ")', "must print its list"),
        ('coins.items()|map("join", ": ")', "coins", "must print its mapping"),
        ('" / ") }}]', '" / ") }}, then', "must end sides with a closing bracket"),
        ("{{ g.gift }}", "{{ g.gif }}", "line 4: UndefinedError"),
        ("{{ gift }}", "{{ gift + 1 }}", "line 7: a step may only print gift"),
        ("Sizes are", "{{ size }}", "line 8: UndefinedError"),
        ('"conclusion"] %}', '"conclusion"] %}\n{{ 1 // 0 }}', "line 3: ZeroDivisionError"),
    ],
)
def test_a_fault_in_a_template_is_named_with_its_own_line(template, old, new, fault):
    template.write_text(TEMPLATE.replace(old, new), encoding="utf-8")
    with pytest.raises(TcrError, match=fault):
        get_family("purses")
