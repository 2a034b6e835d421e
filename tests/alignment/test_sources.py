"""Where a wrong value came from, and the types that depend on it."""

import json

import pytest

from lm_eval_tcr.alignment import align
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.prompts import chat_messages, plain_prompt
from tests.problems.test_packs import tcr

FRUIT = (
    "Al got 21 plums. Bo got 32 pears. Cy got 43 lemons. Di got 54 grapes. Ed got 65 apples.\n\n"
    "How many fruit items are mentioned above? Please think step-by-step to answer the question."
)
GRAPH = (
    "A directed graph has these edges: B -> C  X -> Y  A -> B  Y -> X  C -> D  D -> A "
    "A path of length 3 starts at A. Where does it end?"
)


def error_of(family, question, old, new):
    problem = get_family(family).read(question)
    assert old in problem.solution
    return align(problem, problem.solution.replace(old, new)).error


@pytest.mark.parametrize(
    ("old", "new", "name", "source"),
    [
        ("Cy", "Bo", "name_recall", "previous_step"),
        ("Cy", "**di**", "name_recall", "next_step"),
        ("Cy", "Al", "name_recall", "earlier_step"),
        ("Cy", "Ed", "name_recall", "later_step"),
        ("Cy", "Flo", "name_recall", "invented"),
        ("got 43", "got 54", "object_information_recall", "next_step"),
        ("53 + 43", "21 + 43", "local_result_copy", "previous_step"),
        ("53 + 43", "43 + 43", "local_result_copy", "same_step"),
        ("= 96", "= 53", "local_calculation", None),
    ],
)
def test_a_built_in_family_keeps_its_type_and_gains_a_source(old, new, name, source):
    error = error_of("objc", FRUIT, old, new)
    assert (error.name, error.source) == (name, source)


def test_the_other_of_two_choices_has_no_source():
    problem = get_family("parity_nl").draw(3, 0)
    sides = {"heads": "tails", "tails": "heads"}
    start = problem.facts["start"]
    error = align(problem, problem.solution.replace(start, sides[start], 1)).error
    assert (error.name, error.source) == ("initial_state_recall", None)


@pytest.mark.parametrize(
    ("node", "name"), [("Y", "distractor"), ("Q", "invented_node"), ("D", "out_of_turn")]
)
def test_a_type_may_depend_on_the_source(node, name):
    assert error_of("graph_path", GRAPH, "leads to C", f"leads to {node}").name == name


def test_an_error_in_other_words_has_a_source_too():
    problem = get_family("moas").read("17 + 48 - 25 + 61 = ? Please think step-by-step.")
    result = align(problem, "17 + 48 = 65\n56 - 25 = 31\n31 + 61 = 92\nThe answer is 92.")
    assert (result.reader, result.error.found, result.error.source) == ("claims", "56", "invented")


def test_align_names_a_demonstration_only_if_the_prompt_shows_it(tmp_path):
    family = get_family("objc")
    problem, demos = family.read(FRUIT), family.demonstrations(2)
    earlier = {sentence["name"] for sentence in demos[0].facts["sentences"]}
    name = min({sentence["name"] for sentence in demos[1].facts["sentences"]} - earlier)
    row = {"task": "objc", "question": FRUIT, "response": problem.solution.replace("Cy", name)}
    prompts = [
        plain_prompt(demos, FRUIT),
        json.dumps(chat_messages(demos, FRUIT)),
        plain_prompt(demos[:1], FRUIT),
        None,
    ]
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row | {"prompt": p}) + "\n" for p in prompts))
    lines = tcr("align", str(path), "--json").stdout.splitlines()
    sources = [json.loads(line)["error"]["source"] for line in lines]
    assert sources == ["demonstration", "demonstration", "invented", "invented"]
    shown = tcr("align", str(path)).stdout
    assert f"expected Cy, found {name} (source: demonstration)" in shown
    assert "sources of wrong values: 2 demonstration, 2 invented" in shown
