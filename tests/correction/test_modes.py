from collections import Counter

import pytest
import torch

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.alignment import Reader, align
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import families, get_family
from tests import oracles, tiny
from tests.decoding.puppet import script  # noqa: F401

PROMPT = "Alan got 3 pears. Lila got"
HEADS = {"heads": "0:1+2:3+3:0", "selector": "ranked"}


def objc_problem():
    return get_family("objc").problems(3, 1, "validation")[0]


def with_wrong_total(problem):
    head, _, tail = problem.solution.partition(" = ")
    return f"{head} = {'7' if tail[0] != '7' else '8'}{tail[1:]}"


@pytest.mark.slow
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("family", families())
def test_gold_changes_nothing_on_a_correct_response(llama, tokenizer, script, family, guided):  # noqa: F811
    (problem,) = get_family(family).problems(3, 1, "validation")
    corrected = CorrectedModel(llama, tokenizer, mode="tcr-gold", guided=guided, **HEADS)
    script(problem.solution, gated="nonsense " * 200)
    (response,) = corrected.generate(problem, max_new_tokens=900)
    assert (response.text, response.triggers) == (problem.solution, [])


@pytest.mark.parametrize("guided", [False, True])
def test_gold_fires_at_the_first_error_and_the_heads_say_what(llama, tokenizer, script, guided):  # noqa: F811
    problem = objc_problem()
    wrong = with_wrong_total(problem)
    corrected = CorrectedModel(llama, tokenizer, mode="tcr-gold", guided=guided, **HEADS)
    script(wrong, gated=problem.solution)
    (response,) = corrected.generate(problem, max_new_tokens=900)
    (trigger,) = response.triggers
    assert response.text == problem.solution
    assert trigger.offset == align(problem, wrong).error.start


@pytest.mark.slow
@pytest.mark.parametrize("combine", ["rescale", "by-family"])
@pytest.mark.parametrize("family", families())
def test_scales_leave_the_ending_to_the_model(llama, tokenizer, script, tmp_path, family, combine):  # noqa: F811
    (problem,) = get_family(family).problems(2, 1, "validation")
    scales = {"tau": 0, "families": [family]}
    bundle = tiny.bundle_with_scales(tmp_path, torch.ones(4, 4), 0, scales=scales)
    corrected = CorrectedModel(llama, tokenizer, bundle=bundle, combine=combine)
    script(problem.solution + "\n\nProblem:", gated=problem.solution + "\n\nQuestion:" * 200)
    (response,) = corrected.generate(problem, max_new_tokens=900)
    assert (response.text, response.stop_reason) == (problem.solution + "\n\nProblem:", "stop")
    assert response.triggers[-1].offset >= len(problem.solution) - 10


def test_gold_is_silent_after_an_error_that_stands_and_off_the_template(llama, tokenizer, script):  # noqa: F811
    problem = objc_problem()
    twice_wrong = with_wrong_total(problem).replace("3. **Sentence:** ", "3. **Sentence:** Z")
    corrected = CorrectedModel(llama, tokenizer, mode="tcr-gold", **HEADS)
    script(twice_wrong, gated=twice_wrong)
    (response,) = corrected.generate(problem, max_new_tokens=900)
    assert (response.text, len(response.triggers)) == (twice_wrong, 1)
    script("I like fruit.\nThere are 2 + 2 = 5 of them, or maybe 99.", gated="")
    assert corrected.generate(problem)[0].triggers == []


@pytest.mark.slow
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("fault", ["less", "more"])
def test_gold_fires_at_an_early_conclusion_or_extra_step(llama, tokenizer, script, guided, fault):  # noqa: F811
    problem = objc_problem()
    *lines, last, blank, conclusion = problem.solution.split("\n")
    steps = [] if fault == "less" else [last, "5" + last[1:]]
    wrong = "\n".join([*lines, *steps, blank, conclusion])
    corrected = CorrectedModel(llama, tokenizer, mode="sham", detector="gold", guided=guided)
    script(wrong)
    (response,) = corrected.generate(problem, max_new_tokens=900)
    (trigger,) = response.triggers
    error = align(problem, response.text).error
    assert fault in error.name
    assert abs(trigger.offset - error.start) <= 2


@pytest.mark.parametrize("settings", [{"mode": "tcr-gold"}, {"guided": True}, {"detector": "gold"}])
def test_a_prompt_with_no_template_is_refused(llama, tokenizer, settings):
    with pytest.raises(TcrError, match="solution template"):
        CorrectedModel(llama, tokenizer, **HEADS, **settings).generate(PROMPT)


def test_greedy_sham_is_base_and_sampled_sham_takes_the_likeliest_token(llama, tokenizer):
    base = CorrectedModel(llama, tokenizer, mode="base", seed=0)
    sham = CorrectedModel(llama, tokenizer, mode="sham", tau=0, seed=0)
    greedy = base.generate(PROMPT, max_new_tokens=20)[0].tokens
    assert sham.generate(PROMPT, max_new_tokens=20)[0].tokens == greedy
    assert base.generate(PROMPT, max_new_tokens=20, do_sample=True)[0].tokens != greedy
    (sampled,) = sham.generate(PROMPT, max_new_tokens=20, do_sample=True)
    assert sampled.tokens == greedy
    assert any(trigger.changed for trigger in sampled.triggers)


def test_rr_removes_the_proposed_token(llama, tokenizer):
    rr = CorrectedModel(llama, tokenizer, mode="rr", tau=0, seed=0)
    tokens = tokenizer.encode(PROMPT)
    for token in rr.generate(PROMPT, max_new_tokens=10)[0].tokens:
        assert token == oracles.next_logits(llama, tokens).topk(2).indices[1]
        tokens.append(token)
    (sampled,) = rr.generate(PROMPT, max_new_tokens=30, do_sample=True, top_k=1)
    assert [trigger.changed for trigger in sampled.triggers] == [True] * len(sampled.tokens)


def test_processed_entropy_is_that_of_the_sampled_distribution(llama, tokenizer):
    logits = oracles.next_logits(llama, tokenizer.encode(PROMPT))
    for kind, expected in [("raw", logits), ("processed", logits.topk(3).values / 0.5)]:
        sham = CorrectedModel(llama, tokenizer, mode="sham", tau=0, entropy=kind)
        (response,) = sham.generate(PROMPT, max_new_tokens=1, temperature=0.5, top_k=3)
        assert response.triggers[0].entropy == pytest.approx(oracles.entropy(expected), abs=1e-4)


@pytest.mark.slow
def test_the_random_selector_is_uniform_and_follows_the_seed(llama, tokenizer):
    def picks(seed):
        corrected = CorrectedModel(
            llama, tokenizer, heads="3:0+3:1+3:2+3:3", votes=2, tau=0, seed=seed
        )
        responses = corrected.generate([f"{n}" for n in range(20)], max_new_tokens=20)
        return [trigger.heads for response in responses for trigger in response.triggers]

    heads = picks(0)
    assert heads == picks(0) != picks(1)
    assert all(len(set(pair)) == 2 for pair in heads)
    firsts = Counter(pair[0] for pair in heads)
    assert len(firsts) == 4
    assert all(abs(count / len(heads) - 0.25) < 0.08 for count in firsts.values())


def test_the_seed_defaults_to_torchs(llama, tokenizer):
    torch.manual_seed(41)
    assert CorrectedModel(llama, tokenizer, mode="base").settings["seed"] == 41


def test_stop_strings_and_offsets(llama, tokenizer, script):  # noqa: F811
    corrected = CorrectedModel(llama, tokenizer, mode="sham", tau=0)
    script("one two STOP three", prompt_end="Go:")
    (response,) = corrected.generate("Go:", stop="o ST")
    assert (response.text, response.stop_reason) == ("one two ST", "stop")
    assert response.triggers
    for trigger in response.triggers:
        assert response.text.startswith(trigger.after, trigger.offset)
    assert corrected.generate("Go:")[0].stop_reason == "eos"
    assert corrected.generate("Go:", max_new_tokens=2)[0].stop_reason == "length"


@pytest.mark.parametrize("special", [False, True])
def test_gold_reads_what_follows_the_thinking(special):
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    problem, vocabulary = objc_problem(), Vocabulary(tokenizer)
    text = f"<think>{with_wrong_total(problem)}</think>{problem.solution}"
    row = Row(Request("", (0,), 9999, ""), vocabulary, ())
    for token in vocabulary.encode(text):
        row.push(token)
    readers = [row.reading(n, Reader, lambda: Reader(problem)) for n in range(len(row.states))]
    assert not any(reader.doomed for reader in readers)
    assert (readers[-1].status, row.response().text) == ("correct", text)
