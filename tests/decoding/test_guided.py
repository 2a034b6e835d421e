import dataclasses

import pytest
from transformers import AutoTokenizer

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.alignment import Guide, align
from lm_eval_tcr.decoding.guided import Place, TokenGuide
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import Family, families, get_family
from tests import oracles, tiny

HEADS = {"heads": "0:1+2:3+3:0", "selector": "ranked"}


@pytest.fixture(
    scope="module", params=["bytes", "spaces", pytest.param("smollm", marks=pytest.mark.slow)]
)
def token_guide(request):
    if request.param == "smollm":
        tokenizer = AutoTokenizer.from_pretrained(tiny.SMALL_REAL_MODEL)
    else:
        tokenizer = tiny.tiny_tokenizer(request.param)
    vocabulary = Vocabulary(tokenizer)
    return vocabulary, TokenGuide(vocabulary, len(tokenizer))


def walk(token_guide, guide, text):
    """Follows the tokenizer's own cut of `text`; returns how many tokens were a choice."""
    vocabulary, guided = token_guide
    tokens = vocabulary.encode("Answer:\n" + text)[len(vocabulary.encode("Answer:\n")) :]
    place, choices = Place(guide), 0
    for index, token in enumerate(tokens):
        written = guided.fixed_tokens(place)
        assert written == tokens[index : index + len(written)]
        assert guided.allows(place, token), vocabulary.text(*tokens[: index + 1])
        choices += not written
        place = guided.advance(place, token)
    assert place.guide.finished
    return choices, len(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_the_usual_tokenisation_is_the_one_written_and_allowed(token_guide, family):
    for hops in (1, 11):
        for problem in get_family(family).problems(hops, 2, "train"):
            choices, tokens = walk(
                token_guide, Guide(problem.family.grammar, hops), problem.solution
            )
            assert 0 < choices < tokens - 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "do_sample"),
    [(mode, False) for mode in ("base", "tcr", "dola")]
    + [(mode, True) for mode in ("tcr", "tcr-gold", "sham", "rr")],
)
def test_a_random_model_stays_on_the_template_in_every_mode(llama, tokenizer, mode, do_sample):
    problems = [get_family(name).problems(2, 1, "train")[0] for name in ("parity_nl", "moas")]
    corrected = CorrectedModel(llama, tokenizer, mode=mode, guided=True, seed=0, **HEADS)
    asked = {"max_new_tokens": 120, "do_sample": do_sample, "demonstrations": 0}
    responses = corrected.generate(problems, **asked)
    for problem, response in zip(problems, responses, strict=True):
        guide = Guide(problem.family.grammar, 2)
        for char in response.text:
            guide = guide.step(char)
            assert guide is not None
        assert guide.finished == (response.stop_reason == "template")
        assert align(problem, response.text).status != "correct"
        assert response.tokens == corrected.generate(problem, **asked)[0].tokens


def test_written_text_never_triggers_and_entropy_is_taken_before_the_mask(llama, tokenizer):
    (problem,) = get_family("parity_nl").problems(2, 1, "train")
    corrected = CorrectedModel(llama, tokenizer, guided=True, tau=0, **HEADS)
    (response,) = corrected.generate(problem, demonstrations=0, max_new_tokens=80)
    first = response.triggers[0]
    assert response.text[: first.offset].rstrip().endswith("1. The coin starts")
    prompt = tokenizer.encode(f"Problem:\n{problem.question}\n\nAnswer:\n")
    logits = oracles.next_logits(llama, prompt + response.tokens[: first.position])
    assert first.entropy == pytest.approx(oracles.entropy(logits), abs=1e-4)
    assert all(text.strip() and f"{text}"[1] in "ht" for text in first.votes)
    # Fixed text is read in chunks: one intact pass and one gated pass for each choice.
    assert corrected._decoder.work.passes == 2 * len(response.triggers) < 2 * len(response.tokens)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"guided": True}, {"drafts": True}, {"detector": "slots"}])
def test_no_solver_value_reaches_the_guide_a_draft_or_a_part(
    llama, tokenizer, monkeypatch, settings
):
    class InSlots:
        def fires(self, step):
            return step.slot is not None

    (problem,) = get_family("objc").problems(3, 1, "train")
    settings = {"detector": InSlots()} if "detector" in settings else settings
    corrected = CorrectedModel(llama, tokenizer, **HEADS, **settings)
    asked = {"max_new_tokens": 100, "demonstrations": 0}
    (expected,) = corrected.generate(problem, **asked)

    def forbidden(*_, **__):
        raise AssertionError("the solver ran")

    for name in ("read", "problems", "stream", "solve"):
        monkeypatch.setattr(Family, name, forbidden, raising=False)
    blinded = dataclasses.replace(problem, solution=None, answer=None, trace=None)
    assert corrected.generate(blinded, **asked)[0].tokens == expected.tokens
    with pytest.raises(AssertionError, match="the solver ran"):
        CorrectedModel(llama, tokenizer, mode="tcr-gold", **HEADS).generate(blinded, **asked)


def test_a_corrector_cannot_leave_the_template(llama, tokenizer):
    class Rogue:
        def gates(self, step):
            return []

        def choose(self, step, votes):
            return tokenizer.convert_tokens_to_ids("%")

    (problem,) = get_family("parity_nl").problems(2, 1, "train")
    with pytest.raises(TcrError, match="template does not allow"):
        CorrectedModel(llama, tokenizer, guided=True, tau=0, corrector=Rogue).generate(problem)
