"""Verdicts on tokens, where one token holds several digits, or a full stop and line breaks."""

from functools import cache
from types import SimpleNamespace

import pytest

from lm_eval_tcr.analysis import collecting
from lm_eval_tcr.analysis.subject import Passes, Subject
from lm_eval_tcr.correction.gold import GoldDetector
from lm_eval_tcr.decoding.guided import TokenGuide
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.step import DecodingStep, StepSource
from lm_eval_tcr.pipelines.baseline_data import solution_lessons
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
def subject_of(name, chat=False):
    model = tiny.tiny_model("llama", 1, vocab_size=tiny.FAMILY_VOCABULARY)
    return Subject(model, tiny.family_tokenizer(name), PromptStyle(chat, demonstrations=1))


def token_of(subject, text):
    (token,) = subject.vocabulary.encode(text)
    return token


def index_after(pieces, before):
    lengths = [len("".join(pieces[:count])) for count in range(len(pieces))]
    return lengths.index("".join(pieces).index(before) + len(before))


def gold_sites(subject, problem=MOAS, before=None, likeliest=None):
    """By index, for a model that predicts the solution but for one token."""
    text = collecting._written(subject, problem)
    text.likeliest, text.entropy = list(text.row.tokens), [1.0] * len(text.pieces)
    index = before and index_after(text.pieces, before)
    if before:
        text.likeliest[index] = token_of(subject, likeliest)
    return {site.index: site for site in collecting._gold_sites(subject, text)}, index, text.pieces


def fired(subject, problem, tokens, guide=None):
    """The positions at which the gold detector fires, as a response is written."""
    row, positions = Row(subject.request(problem), subject.vocabulary, (), guide), []
    gold, batch = GoldDetector(), SimpleNamespace(scores=SimpleNamespace(proposed=tokens))
    settings = {"guided": guide is not None}
    gold.prepare(SimpleNamespace(tokenizer=subject.vocabulary.tokenizer, settings=settings))
    while (position := len(row.tokens)) < len(tokens):
        step = DecodingStep(StepSource(row, position, batch, position))
        positions += [position] * gold.fires(step)
        row.push(tokens[position])
    return positions


def cut(subject, text):
    return subject.tokens_after(subject.request(MOAS), text)


@pytest.mark.parametrize(("name", "before", "wrong", "right", "kind"), WRONG_TOKENS)
def test_a_wrong_token_in_a_gold_solution(name, before, wrong, right, kind):
    subject = subject_of(name)
    sites, index, _ = gold_sites(subject, MOAS, before, wrong)
    assert [site.index for site in sites.values() if site.wrong] == [index]
    assert (sites[index].type, sites[index].right) == (kind, [token_of(subject, right)])
    avoided = gold_sites(subject)[0][index]
    assert (avoided.type, avoided.wrong) == (kind, False)
    assert token_of(subject, wrong) not in avoided.right


@pytest.mark.parametrize(("name", "before", "wrong", "right", "kind"), WRONG_TOKENS)
def test_a_response_errs_at_the_same_token(name, before, wrong, right, kind):
    subject, end = subject_of(name), MOAS.solution.index(before) + len(before)
    rest = {
        CALCULATION: ".\n",
        LESS_HOPS: MOAS.trace[-1].text,
        MORE_HOPS: "4. Add 1: 1234 + 1 = 1235.\n",
    }[kind]
    response = MOAS.solution[:end] + wrong + rest
    (passage,) = collecting.response_passages(Passes(subject), [MOAS], [response])
    site = passage.first_error
    assert "".join(passage.pieces[: site.index]) == MOAS.solution[:end]
    assert (site.type, site.written) == (kind, token_of(subject, wrong))
    assert site.right == [token_of(subject, right)]
    tokens = cut(subject, response)
    assert fired(subject, MOAS, tokens)[0] == site.index
    guide = TokenGuide(subject.vocabulary, tiny.FAMILY_VOCABULARY)
    assert fired(subject, MOAS, tokens[: site.index + 1], guide) == [site.index]


@pytest.mark.parametrize("name", ["llama3", "qwen"])
def test_the_token_after_joined_line_breaks_has_no_choice_of_hops(name):
    sites, _, pieces = gold_sites(subject_of(name))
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
    subject = subject_of("llama3")
    (passage,) = collecting.response_passages(Passes(subject), [MOAS], [response])
    assert passage.first_error is None
    assert fired(subject, MOAS, cut(subject, response)) == []


def test_a_token_that_a_comma_may_follow_is_no_site():
    sites, index, _ = gold_sites(subject_of("llama3"), MOAS, "514 = ", "1")
    assert index not in sites


def test_a_number_that_is_mended_is_closed_by_its_own_gap():
    subject = subject_of("qwen")
    response = MOAS.solution.replace("= 1234.", "= 12345.")
    (passage,) = collecting.response_passages(Passes(subject), [MOAS], [response])
    assert set(map(subject.vocabulary.text, passage.first_error.right)) == {".", ".\n\n"}


@pytest.mark.parametrize("family", families())
@pytest.mark.parametrize("name", ["llama3", "qwen"])
def test_a_right_solution_has_no_error(name, family):
    subject, problem = subject_of(name), get_family(family).draw(3, 0)
    sites, _, pieces = gold_sites(subject, problem)
    assert len(sites) == len(pieces) and not any(site.wrong for site in sites.values())
    assert fired(subject, problem, cut(subject, problem.solution)) == []


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["llama3", "qwen", "phi3", "llama2"])
def test_a_solution_is_taught_and_guided_in_the_tokens_of_a_demonstration(name, chat):
    subject = subject_of(name, chat)
    guide = TokenGuide(subject.vocabulary, tiny.FAMILY_VOCABULARY)
    for family in families().values():
        (shown,) = family.demonstrations(1)
        request = subject.request(shown)
        tokens = subject.solution_tokens(request, shown)
        assert str(tokens)[1:-1] in str(request.tokens)
        assert subject.vocabulary.response_text(tokens).strip() == shown.solution
        row = Row(request, subject.vocabulary, (), guide)
        written = subject.tokens_after(request, shown.solution)
        while len(row.tokens) < len(written):
            row.push(written[len(row.tokens)])
        assert row.tokens == written and row.tokens[:-2] == tokens[: len(written) - 2]
        assert "".join(state.piece for state in row.states) == row.response().text == shown.solution
    (lesson,) = solution_lessons(subject, ["llc_2"], 1, 0)
    first = subject.vocabulary.text(*lesson.right[0])
    assert first == (" Let" if chat and name in ("phi3", "llama2") else "Let")


def test_a_first_token_with_a_leading_space_is_the_right_one():
    subject = subject_of("phi3", chat=True)
    first = gold_sites(subject, get_family("llc").draw(2, 0))[0][0]
    assert not first.wrong and subject.vocabulary.text(first.written) == " Let"
