"""Every fast path gives the text of its plain version."""

import json
import statistics

import pytest
import torch

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.decoding import speculative
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny
from tests.decoding import record_dola
from tests.runtime.simulated_gpu import step_of

SHARED = "Let us go through the information step by step, and count what we find there. " * 2
PROMPTS = [
    SHARED + "1. Alan got 3 pears.",
    SHARED + "1. Lila bought 12 plums. 2. Lila bought 12 plums. 3. Lila",
    "The coin",
    SHARED + "1. Alan got 3 pears. 2.",
    SHARED,
]
HEADS = "0:1+2:3+3:0"
TAU = 2.0
COUNT = 20


@pytest.fixture
def drafts_from(monkeypatch):
    """Random models are hard to guess, so this drafts known text, with some tokens wrong."""

    def install(texts):
        def draft(_, lookup, limit):
            done = len(lookup.tokens)
            text = next((text for text in texts if text[:done] == lookup.tokens), [])
            guess = text[done : done + min(limit, 7)]
            return [token if (done + i) % 9 else 5 for i, token in enumerate(guess)]

        monkeypatch.setattr(speculative.Drafter, "draft", draft)

    return install


def plain_generate(model, tokens, count, **settings):
    inputs = torch.tensor([tokens])
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        do_sample=False,
        **settings,
    )
    return output[0, len(tokens) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_base_equals_generate(any_model, tokenizer, penalty):
    responses = CorrectedModel(any_model, tokenizer, mode="base").generate(
        PROMPTS, max_new_tokens=COUNT, batch_size=3, repetition_penalty=penalty
    )
    for prompt, response in zip(PROMPTS, responses, strict=True):
        tokens = tokenizer.encode(prompt)
        assert len(tokens) + COUNT > tiny.WINDOW
        assert response.tokens == plain_generate(
            any_model, tokens, COUNT, repetition_penalty=penalty
        )
    assert len({token for response in responses for token in response.tokens}) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("any_model", "scope", "penalty"),
    [(name, "context", 1.0) for name in [*tiny.ARCHITECTURES, "adapter"]]
    # The second has a sliding window and soft caps. Rescaling tests `response` on the others.
    + [
        (name, *scope)
        for name in ("llama", "gemma2")
        for scope in [("response", 1), ("token", 1.3)]
    ],
    indirect=["any_model"],
)
def test_tcr_equals_the_uncached_oracle(any_model, tokenizer, drafts_from, scope, penalty):
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS[:3]]
    tau = statistics.median(
        oracles.entropy(oracles.next_logits(any_model, prompts[0][:n])) for n in range(20, 40)
    )
    expected = [
        oracles.tcr(any_model, prompt, parse_heads(HEADS), tau, COUNT, tiny.EOS, penalty, scope)
        for prompt in prompts
    ]
    fired = [trigger for _, triggers in expected for trigger in triggers]
    assert 0 < sum(before != after for _, _, before, after in fired) < len(fired) < 3 * COUNT
    drafts_from([prompt + tokens for prompt, (tokens, _) in zip(prompts, expected, strict=True)])
    for drafting, kind in [(False, "cpu"), (True, "cpu"), (True, "flash"), (True, "masked")]:
        corrected = CorrectedModel(
            any_model,
            tokenizer,
            heads=HEADS,
            selector="ranked",
            tau=tau,
            scope=scope,
            drafts=drafting,
        )
        with step_of(kind):
            responses = corrected.generate(
                PROMPTS[:3], max_new_tokens=COUNT, repetition_penalty=penalty
            )
        assert [(r.tokens, oracles.triggers_of(r)) for r in responses] == expected


@pytest.mark.slow
def test_rescale_equals_the_uncached_oracle(any_model, tokenizer, drafts_from, tmp_path):
    scales = 0.8 + 0.4 * torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS[:3]]
    tau = statistics.median(
        oracles.entropy(oracles.next_logits(any_model, prompts[0][:n])) for n in range(20, 40)
    )
    expected = [
        oracles.rescale(any_model, prompt, scales, tau, COUNT, tiny.EOS) for prompt in prompts
    ]
    fired = [trigger for _, triggers in expected for trigger in triggers]
    assert 0 < sum(before != after for _, _, before, after in fired) < len(fired) < 3 * COUNT
    drafts_from([prompt + tokens for prompt, (tokens, _) in zip(prompts, expected, strict=True)])
    bundle = tiny.bundle_with_scales(tmp_path, scales, tau)
    one_branch = CorrectedModel(any_model, tokenizer, mode="base")._decoder.backbone.cache_bytes(
        max(map(len, prompts)) + COUNT
    )
    tight = {"branch_memory": one_branch}
    for settings, kind in [
        ({"drafts": False}, "cpu"),
        ({}, "cpu"),
        (tight, "cpu"),
        (tight, "flash"),
    ]:
        corrected = CorrectedModel(any_model, tokenizer, bundle=bundle, transfer=True, **settings)
        with step_of(kind):
            responses = corrected.generate(PROMPTS[:3], max_new_tokens=COUNT)
        assert [(r.tokens, oracles.triggers_of(r)) for r in responses] == expected


def test_rescaled_rows_share_no_keys_past_the_end_of_a_prompt(llama, tokenizer, tmp_path):
    scales = 3 * torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    bundle = tiny.bundle_with_scales(tmp_path, scales, 0)
    corrected = CorrectedModel(llama, tokenizer, bundle=bundle, drafts=False)
    backbone, gate = corrected._decoder.backbone, corrected._decoder.rule.gate
    tokens = tokenizer.encode(PROMPTS[1])[:80]
    lengths = (66, 76)
    runner = Runner(backbone)
    contexts = [runner.open(tokens, 80, length) for length in lengths]
    with runner.computing():
        runner.read([Query(context, None, [79]) for context in contexts])
        for position in (78, 79):
            states = runner.read([Query(context, gate, [position]) for context in contexts])
        for length, logits in zip(lengths, backbone.logits(states[:, -1]), strict=True):
            with oracles.rescaled(llama, scales, tokens[:length]):
                assert logits.allclose(oracles.next_logits(llama, tokens), atol=1e-3)


TCR = {"heads": HEADS + "+1:2+1:3", "selector": "random", "tau": TAU}
OTHER_MODES = [
    {"mode": "base"},
    {"mode": "dola"},
    {"mode": "rr", "tau": TAU},
    {"mode": "sham", "tau": 1.0, "entropy": "processed"},
]


@pytest.mark.slow
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    ("any_model", "settings"),
    [(name, TCR) for name in [*tiny.ARCHITECTURES, "adapter"]]
    + list(zip(tiny.ARCHITECTURES, OTHER_MODES, strict=False)),
    indirect=["any_model"],
    ids=lambda value: value.get("mode", "tcr") if isinstance(value, dict) else value,
)
def test_a_drafted_batch_equals_its_rows_alone(
    any_model, tokenizer, drafts_from, settings, do_sample
):
    asked = {"max_new_tokens": 16, "do_sample": do_sample, "top_p": 0.9, "repetition_penalty": 1.1}
    plain = CorrectedModel(
        any_model, tokenizer, seed=7, drafts=False, fast_linear=False, **settings
    )
    alone = [plain.generate(prompt, **asked)[0] for prompt in PROMPTS]
    drafts_from([tokenizer.encode(p) + r.tokens for p, r in zip(PROMPTS, alone, strict=True)])
    fast = CorrectedModel(any_model, tokenizer, seed=7, **settings)
    together = fast.generate(PROMPTS, batch_size=3, **asked)
    assert [(r.tokens, oracles.triggers_of(r)) for r in together] == [
        (r.tokens, oracles.triggers_of(r)) for r in alone
    ]
    assert fast._decoder.work.passes < plain._decoder.work.passes / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    json.loads(record_dola.RECORD.read_text(encoding="ascii")),
    ids=lambda case: f"{case['model']}-{case['layers']}-{case['dola_layers']}",
)
def test_dola_equals_transformers_4_55(case, tokenizer, request):
    if case["model"] == tiny.SMALL_REAL_MODEL:
        model, tokenizer = request.getfixturevalue("smollm")
    else:
        model = record_dola.load(case)
    decoder = CorrectedModel(
        model, tokenizer, mode="dola", dola_layers=case["dola_layers"]
    )._decoder
    requests = [Request("", tuple(prompt), 24, "") for prompt in case["prompts"]]
    responses = dict(decoder.decode(requests, decoder.policy({}), batch_size=3))
    assert [responses[i].tokens for i in range(len(requests))] == case["outputs"]
    assert case["outputs"] != [plain_generate(model, prompt, 24) for prompt in case["prompts"]]


REAL_PROMPTS = [
    "1. Alan got 4 pears. Total: 0 + 4 = 4.\n2. Lila got 6 plums. Total: 4 + 6 = 10.\n3.",
    "1. Alan got 4 pears. Total: 0 + 4 = 4.\n2. Ava got 9 figs. Total:",
]


def test_smollm_base_equals_generate(smollm):
    model, tokenizer = smollm
    responses = CorrectedModel(model, tokenizer, mode="base").generate(
        REAL_PROMPTS, max_new_tokens=24
    )
    for prompt, response in zip(REAL_PROMPTS, responses, strict=True):
        assert response.tokens == plain_generate(model, tokenizer.encode(prompt), 24)


def test_smollm_tcr_equals_the_uncached_oracle(smollm):
    model, tokenizer = smollm
    heads = "14:3+0:8+28:2"
    corrected = CorrectedModel(model, tokenizer, heads=heads, selector="ranked")
    responses = corrected.generate(REAL_PROMPTS, max_new_tokens=12)
    for prompt, response in zip(REAL_PROMPTS, responses, strict=True):
        tokens, eos = tokenizer.encode(prompt), tokenizer.eos_token_id
        expected = oracles.tcr(model, tokens, parse_heads(heads), 0.3, 12, eos)
        assert (response.tokens, oracles.triggers_of(response)) == expected
        assert response.triggers


def test_smollm_sampled_batch_equals_its_rows_alone(smollm):
    corrected = CorrectedModel(
        *smollm, heads="14:3+0:8+28:2+20:1", selector="random", tau=2, seed=3
    )
    asked = {"max_new_tokens": 12, "temperature": 0.8}
    together = corrected.generate(REAL_PROMPTS, **asked)
    alone = [corrected.generate(prompt, **asked)[0] for prompt in REAL_PROMPTS]
    assert [response.tokens for response in together] == [response.tokens for response in alone]
