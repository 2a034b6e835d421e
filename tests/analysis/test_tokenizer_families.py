"""Verdicts on tokens, where one token holds several digits, or a full stop and line breaks."""

from functools import cache
from types import SimpleNamespace

import pytest

from lm_eval_tcr.analysis import collecting
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.correction.gold import GoldDetector
from lm_eval_tcr.decoding.guided import TokenGuide
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.step import DecodingStep, StepSource
from lm_eval_tcr.pipelines.baseline.data import solution_texts
from lm_eval_tcr.problems import families, get_family
from tests import tiny

MOAS = get_family("moas").read("700 + 20 + 514 = ? Please think step-by-step.")
CALCULATION, LESS_HOPS, MORE_HOPS = 5, 6, 7
# The tokenizer, the text before a wrong token, that token, the right one, and the type of error.
WRONG_TOKENS = [
    ("llama3", "20 = ", "72", "720", CALCULATION),
    ("llama3", "20 = ", "7", "720", CALCULATION),
    ("llama3", "20 = ", "721", "720", CALCULATION),
    ("llama3", "514 = ", "12", "123", CALCULATION),
    *((name, "= 720", ".\n\n", ".\n", LESS_HOPS) for name in ("llama3", "qwen")),
    *((name, "= 1234", ".\n", ".\n\n", MORE_HOPS) for name in ("llama3", "qwen")),
]


@cache
def prompted_of(name, chat=False):
    model = tiny.tiny_model("llama", 1, vocab_size=tiny.FAMILY_VOCABULARY)
    return PromptedModel(model, tiny.family_tokenizer(name), PromptStyle(chat, demonstrations=1))


def token_of(prompted, text):
    (token,) = prompted.vocabulary.encode(text)
    return token


def index_after(pieces, before):
    lengths = [len("".join(pieces[:count])) for count in range(len(pieces))]
    return lengths.index("".join(pieces).index(before) + len(before))


def gold_sites(prompted, problem=MOAS, before=None, likeliest=None):
    """By index, for a model that predicts the solution but for one token."""
    text = collecting._written(prompted, problem)
    text.likeliest, text.entropy = list(text.row.tokens), [1.0] * len(text.pieces)
    index = before and index_after(text.pieces, before)
    if before:
        text.likeliest[index] = token_of(prompted, likeliest)
    return {site.index: site for site in collecting._gold_sites(prompted, text)}, index, text.pieces


def fired(prompted, problem, tokens, guide=None):
    """The positions at which the gold detector fires, as a response is written."""
    row, positions = Row(prompted.request(problem), prompted.vocabulary, (), guide), []
    gold, batch = GoldDetector(), SimpleNamespace(scores=SimpleNamespace(proposed=tokens))
    settings = {"guided": guide is not None}
    gold.prepare(SimpleNamespace(tokenizer=prompted.vocabulary.tokenizer, settings=settings))
    while (position := len(row.tokens)) < len(tokens):
        step = DecodingStep(StepSource(row, position, batch, position))
        positions += [position] * gold.fires(step)
        row.push(tokens[position])
    return positions


def cut(prompted, text):
    return prompted.tokens_after(prompted.request(MOAS), text)


@pytest.mark.parametrize(("name", "before", "wrong", "right", "kind"), WRONG_TOKENS)
def test_a_wrong_token_in_a_gold_solution(name, before, wrong, right, kind):
    prompted = prompted_of(name)
    sites, index, _ = gold_sites(prompted, MOAS, before, wrong)
    assert [site.index for site in sites.values() if site.wrong] == [index]
    assert (sites[index].type, sites[index].right) == (kind, [token_of(prompted, right)])
    avoided = gold_sites(prompted)[0][index]
    assert (avoided.type, avoided.wrong) == (kind, False)
    assert token_of(prompted, wrong) not in avoided.right


@pytest.mark.parametrize(("name", "before", "wrong", "right", "kind"), WRONG_TOKENS)
def test_a_response_errs_at_the_same_token(name, before, wrong, right, kind):
    prompted, end = prompted_of(name), MOAS.solution.index(before) + len(before)
    rest = {
        CALCULATION: ".\n",
        LESS_HOPS: MOAS.trace[-1].text,
        MORE_HOPS: "4. Add 1: 1234 + 1 = 1235.\n",
    }[kind]
    response = MOAS.solution[:end] + wrong + rest
    (trajectory,) = collecting.response_trajectories(TeacherForcing(prompted), [MOAS], [response])
    site = trajectory.first_error
    assert "".join(trajectory.pieces[: site.index]) == MOAS.solution[:end]
    assert (site.type, site.written) == (kind, token_of(prompted, wrong))
    assert site.right == [token_of(prompted, right)]
    tokens = cut(prompted, response)
    assert fired(prompted, MOAS, tokens)[0] == site.index
    guide = TokenGuide(prompted.vocabulary, tiny.FAMILY_VOCABULARY)
    assert fired(prompted, MOAS, tokens[: site.index + 1], guide) == [site.index]


@pytest.mark.parametrize("name", ["llama3", "qwen"])
def test_the_token_after_joined_line_breaks_has_no_choice_of_hops(name):
    sites, _, pieces = gold_sites(prompted_of(name))
    of_hops = [pieces[i] for i, site in sites.items() if site.type in (LESS_HOPS, MORE_HOPS)]
    assert of_hops == [".\n", ".\n", ".\n\n"]


@pytest.mark.parametrize(
    "response",
    [
        MOAS.solution.replace("1234", "1,234"),
        MOAS.solution.replace("\n\n", "\n").replace("\n", "\n\n"),
    ],
)
def test_commas_and_blank_lines_are_no_errors(response):
    prompted = prompted_of("llama3")
    (trajectory,) = collecting.response_trajectories(TeacherForcing(prompted), [MOAS], [response])
    assert trajectory.first_error is None
    assert fired(prompted, MOAS, cut(prompted, response)) == []


def test_a_token_that_a_comma_may_follow_is_no_site():
    sites, index, _ = gold_sites(prompted_of("llama3"), MOAS, "514 = ", "1")
    assert index not in sites


def test_a_number_that_is_mended_is_closed_by_the_gap_of_its_step():
    prompted = prompted_of("qwen")
    response = MOAS.solution.replace("= 1234.", "= 12345.")
    (trajectory,) = collecting.response_trajectories(TeacherForcing(prompted), [MOAS], [response])
    assert set(map(prompted.vocabulary.text, trajectory.first_error.right)) == {".", ".\n\n"}


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
@pytest.mark.parametrize("name", ["llama3", "qwen"])
def test_a_right_solution_has_no_error(name, family):
    prompted, problem = prompted_of(name), get_family(family).draw(3, 0)
    sites, _, pieces = gold_sites(prompted, problem)
    assert len(sites) == len(pieces) and not any(site.wrong for site in sites.values())
    assert fired(prompted, problem, cut(prompted, problem.solution)) == []


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["llama3", "qwen", "phi3", "llama2"])
def test_a_solution_is_taught_and_guided_in_the_tokens_of_a_demonstration(name, chat):
    prompted = prompted_of(name, chat)
    guide = TokenGuide(prompted.vocabulary, tiny.FAMILY_VOCABULARY)
    for family in families().values():
        (shown,) = family.demonstrations(1)
        request = prompted.request(shown)
        tokens = prompted.solution_tokens(request, shown)
        assert str(tokens)[1:-1] in str(request.tokens)
        assert prompted.vocabulary.response_text(tokens).strip() == shown.solution
        row = Row(request, prompted.vocabulary, (), guide)
        written = prompted.tokens_after(request, shown.solution)
        while len(row.tokens) < len(written):
            row.push(written[len(row.tokens)])
        assert row.tokens == written and row.tokens[:-2] == tokens[: len(written) - 2]
        assert "".join(state.piece for state in row.states) == row.response().text == shown.solution
    (text,) = solution_texts(prompted, ["llc_2"], 1, 0)
    first = prompted.vocabulary.text(*text.right[0])
    assert first == (" Let" if chat and name in ("phi3", "llama2") else "Let")


def test_a_first_token_with_a_leading_space_is_the_right_one():
    prompted = prompted_of("phi3", chat=True)
    first = gold_sites(prompted, get_family("llc").draw(2, 0))[0][0]
    assert not first.wrong and prompted.vocabulary.text(first.written) == " Let"
