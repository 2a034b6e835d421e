import re

import pytest

from lm_eval_tcr.alignment import align
from lm_eval_tcr.analysis import collecting
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.analysis.token_verdicts import Point
from lm_eval_tcr.problems import families, get_family
from tests import oracles, tiny

MOAS = get_family("moas").read("17 + 48 - 25 = ? Please think step-by-step.")


@pytest.fixture(scope="module")
def forcing(tokenizer):
    return TeacherForcing(PromptedModel(tiny.tiny_model("llama"), tokenizer))


@pytest.mark.parametrize("name", list(families()))
def test_every_value_is_a_site_of_the_type_of_its_slot(forcing, name):
    family = get_family(name)
    problem, offset, checked = family.draw(3, 0), 0, 0
    point = Point.start(problem, forcing.prompted.vocabulary)
    for step in problem.trace:
        for text, slot in [(step.gap, None), *step.pieces()]:
            kind = slot and family.taxonomy.type_of(step.form.name, slot.name)
            if kind and not slot.kind.choices and not slot.separator:
                kinds = {k.number for k in family.taxonomy.types_of(step.form.name, slot.name)}
                assert point.possible_error_type(text, problem.solution[offset:]) in kinds
                checked += 1
            point, offset = point.after(text), offset + len(text)
    assert checked >= 3


@pytest.mark.parametrize(
    ("before", "token", "kind"),
    [
        ("17 + 48 = 6", "6", 5),
        ("17 + 48 = 6", ".", 5),
        ("2. ", "Sub", 2),
        ("= 65.\n", "\n", 6),
        ("= 40.\n", "4", 7),
        ("17 + 48 = ", "6", None),
        ("Certainly", ",", None),
        ("the final answer", " 7", None),
    ],
)
def test_the_type_of_a_wrong_token(forcing, before, token, kind):
    end = MOAS.solution.index(before) + len(before)
    point = Point.start(MOAS, forcing.prompted.vocabulary).after(MOAS.solution[:end])
    assert point.error_type(token, MOAS.solution[end:]) == kind


def test_gold_sites_hold_what_a_plain_pass_predicts(forcing):
    prompted = forcing.prompted
    problems = get_family("moas").problems(3, 3, "train")
    trajectories = collecting.gold_trajectories(forcing, problems)
    assert any(trajectory.first_error for trajectory in trajectories)
    for problem, trajectory in zip(problems, trajectories, strict=True):
        assert "".join(trajectory.pieces) == problem.solution
        for site in trajectory.sites:
            before = trajectory.prompt + trajectory.tokens[: site.index]
            logits = oracles.next_logits(prompted.backbone.model, before)
            assert site.written == site.likeliest == int(logits.argmax())
            assert site.entropy == pytest.approx(oracles.entropy(logits), abs=1e-4)
            rest = "".join(trajectory.pieces[site.index :])
            assert all(rest.startswith(prompted.vocabulary.text(token)) for token in site.right)
            assert site.wrong != rest.startswith(prompted.vocabulary.text(site.written))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "before", "written", "right"),
    [
        ("= 65.", "= 66.", "= 6", "6", "5"),
        ("= 65.", "= 6.", "= 6", ".", "5"),
        ("= 65.", "= 651.", "= 65", "1", "."),
        ("3. Subtract 25: 65 - 25 = 40.\n", "", "= 65.\n\n", "So", "3"),
        ("Subtract 25: 65 - 25 = 40.\n\n", "", "\n3. S", "o", "u"),
        ("40.\n\n", "40.\n4. Add 1: 40 + 1 = 41.\n\n", "= 40.\n", "4", "S\n"),
    ],
)
def test_a_responses_site_is_its_first_wrong_token(forcing, old, new, before, written, right):
    response, text = MOAS.solution.replace(old, new), forcing.prompted.vocabulary.text
    (trajectory,) = collecting.response_trajectories(forcing, [MOAS], [response])
    site = trajectory.sites[-1]
    assert trajectory.first_error == site
    assert site.type == align(MOAS, response).error.type
    start, fork = (
        len("".join(trajectory.pieces[: site.index])),
        response.index(before) + len(before),
    )
    assert start <= fork
    assert text(site.written)[fork - start] == written[0]
    assert {text(token)[fork - start] for token in site.right} == set(right)


def test_a_value_that_stands_twice_in_a_hop_is_closed_as_it_is_in_that_place():
    family = get_family("nums")
    problem = next(
        p for p in family.problems(2, 50) if re.search(r"\[(\d), \d\], \1 is", p.solution)
    )
    at = re.search(r"\[(\d), \d\], \1(?= is)", problem.solution).end()
    response = problem.solution[:at] + "0" + problem.solution[at:]
    (ending,) = collecting._right_endings(problem, response, align(problem, response).error)
    assert problem.solution.startswith(ending.rstrip())


def test_a_token_that_runs_past_the_right_one_is_mended_by_it(forcing):
    (token,) = collecting._repairs(forcing.prompted, "12", "1 + 5")
    assert forcing.prompted.vocabulary.text(token) == "1"


def test_another_tokenisation_is_no_error_and_other_text_gives_no_trajectory(forcing):
    by_character = [t for char in MOAS.solution for t in forcing.prompted.vocabulary.encode(char)]
    lost = "1. Start with 17.\nI would rather sing a song about the sea.\nLa la la."
    (trajectory,) = collecting.response_trajectories(forcing, [MOAS, MOAS], [by_character, lost])
    assert trajectory.sites
    assert trajectory.first_error is None
