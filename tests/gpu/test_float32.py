"""On the device, every fast path gives the text of its plain version."""

import statistics
from functools import partial

import pytest

from benchmarks.random_model import write_random_scales
from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import parse_heads
from tests import oracles, tiny
from tests.decoding import test_focus
from tests.decoding.test_equivalence import HEADS, PROMPTS, drafts_from  # noqa: F401
from tests.decoding.test_focus import any_text_has_steps  # noqa: F401
from tests.gpu import plain

COUNT = 24


@pytest.fixture(autouse=True)
def _pooled_on_any_device(monkeypatch):
    monkeypatch.setattr(Backbone, "on_accelerator", True)


@pytest.fixture
def prompts(tokenizer):
    return [tokenizer.encode(prompt) for prompt in PROMPTS]


@pytest.fixture
def tau(model, prompts):
    logits = [oracles.next_logits(model, prompts[0][:n]) for n in range(20, 40)]
    return statistics.median(map(oracles.entropy, logits))


@pytest.fixture
def check(model, tokenizer, prompts, drafts_from):  # noqa: F811
    """`expected` is each prompt's tokens and triggers, for any batch size and drafts."""

    def check(expected, settings, **asked):
        assert len({token for tokens, _ in expected for token in tokens}) > 10
        drafts_from([p + tokens for p, (tokens, _) in zip(prompts, expected, strict=True)])
        passes = {}
        for way in [(1, False), (3, False), (3, True), (len(PROMPTS), True)]:
            corrected = CorrectedModel(model, tokenizer, drafts=way[1], **settings)
            responses = corrected.generate(
                PROMPTS, max_new_tokens=COUNT, batch_size=way[0], **asked
            )
            assert [(r.tokens, oracles.triggers_of(r)) for r in responses] == expected
            passes[way] = corrected._decoder.work.passes
        assert passes[3, True] < passes[3, False] < passes[1, False]

    return check


def assert_votes_matter(expected, record_property):
    fired = [trigger for _, triggers in expected for trigger in triggers]
    changed = sum(before != after for _, _, before, after in fired)
    written = sum(len(tokens) for tokens, _ in expected)
    record_property("changed, triggers, tokens", (changed, len(fired), written))
    assert 0 < changed < len(fired) < written


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_base_equals_generate(model, prompts, check, penalty):
    texts = [plain.generate(model, p, COUNT, repetition_penalty=penalty) for p in prompts]
    check([(text, []) for text in texts], {"mode": "base"}, repetition_penalty=penalty)


@pytest.mark.parametrize("scope", ["context", "response", "token"])
def test_tcr_equals_the_uncached_oracle(model, prompts, check, tau, scope, record_property):
    heads = parse_heads(HEADS)
    expected = [oracles.tcr(model, p, heads, tau, COUNT, tiny.EOS, 1.0, scope) for p in prompts]
    assert_votes_matter(expected, record_property)
    check(expected, {"heads": HEADS, "selector": "ranked", "tau": tau, "scope": scope})


def test_rescale_equals_the_uncached_oracle(model, prompts, check, tau, tmp_path, record_property):
    scales = write_random_scales(model, tmp_path)
    expected = [oracles.rescale(model, p, scales, tau, COUNT, tiny.EOS) for p in prompts]
    assert_votes_matter(expected, record_property)
    check(expected, {"bundle": str(tmp_path), "combine": "rescale", "tau": tau, "transfer": True})


@pytest.mark.usefixtures("any_text_has_steps")
def test_focus_equals_the_uncached_oracle(model, tokenizer, drafts_from, tmp_path):  # noqa: F811
    focus = tiny.random_focus(model.config.num_hidden_layers, model.config.num_attention_heads)
    texts = test_focus.plain_responses(model, tokenizer, focus)
    drafts_from([prompt + response for prompt, response in texts])
    bundle = tiny.bundle_with_focus(tmp_path, focus)
    for drafts in (False, True):
        corrected = CorrectedModel(model, tokenizer, bundle=bundle, transfer=True, drafts=drafts)
        responses = corrected.generate(
            test_focus.PROBLEMS, max_new_tokens=test_focus.COUNT, demonstrations=1
        )
        assert [r.tokens for r in responses] == [response for _, response in texts]
        assert responses[0].focus.tokens > 0


def test_dola_equals_the_uncached_oracle(model, prompts, check):
    layers = list(range(1, model.config.num_hidden_layers, 2))
    choose = partial(plain.dola_token, model, layers=layers)
    texts = [plain.decode(prompt, COUNT, choose) for prompt in prompts]
    assert texts[0] != plain.generate(model, prompts[0], COUNT, repetition_penalty=1.2)
    check([(text, []) for text in texts], {"mode": "dola", "dola_layers": layers})


def test_sampling_draws_what_the_processor_would(model, prompts, check):
    asked = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    choose = partial(plain.sampled_token, model, seed=7, settings=asked)
    texts = [
        plain.decode(prompt, COUNT, partial(choose, prompt_text=text))
        for prompt, text in zip(prompts, PROMPTS, strict=True)
    ]
    assert texts[0] != plain.generate(model, prompts[0], COUNT, repetition_penalty=1.1)
    check([(text, []) for text in texts], {"mode": "base", "seed": 7}, **asked)


def test_guided_votes_are_the_best_tokens_that_the_template_allows(model, tokenizer):
    problems = [get_family(name).problems(2, 1, "train")[0] for name in ("parity_nl", "moas")]
    corrected = CorrectedModel(model, tokenizer, heads=HEADS, selector="ranked", tau=0, guided=True)
    responses = corrected.generate(problems, max_new_tokens=60, demonstrations=0)
    guide = corrected._decoder._token_guide
    for problem, response in zip(problems, responses, strict=True):
        request = PromptStyle(demonstrations=0).request(tokenizer, problem)
        places = [guide.start(request)]
        for token in response.tokens[:-1]:
            places.append(guide.advance(places[-1], token))
        assert response.triggers
        for trigger in response.triggers:
            tokens = [*request.tokens, *response.tokens[: trigger.position]]
            logits = [oracles.next_logits(model, tokens)]
            for head in parse_heads(HEADS):
                with oracles.columns_zeroed(model, head):
                    logits.append(oracles.next_logits(model, tokens))
            allowed = guide.mask(places[trigger.position], (tiny.EOS,), logits[0].device)
            best = [int(row.masked_fill(~allowed, -1e9).argmax()) for row in logits]
            assert [trigger.before_id, *trigger.vote_ids] == best
            assert trigger.entropy == pytest.approx(oracles.entropy(logits[0]), abs=1e-3)
