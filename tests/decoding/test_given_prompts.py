"""Each form of a prompt, against the `Problem` or the text that it stands for."""

import numpy as np
import pytest
import torch

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.decoding.given_prompts import request_for
from lm_eval_tcr.decoding.prompting import PromptStyle, encode_prompt
from lm_eval_tcr.problems import families, get_family
from lm_eval_tcr.problems.prompts import chat_messages, plain_prompt
from tests import oracles, tiny


def forms(problem, tokenizer, chat):
    text = PromptStyle(chat).text(tokenizer, problem.question, problem.family)
    messages = chat_messages(problem.family.demonstrations(2), problem.question)
    return [text, encode_prompt(tokenizer, text), *[messages] * chat]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("rule", ["focus", "by-family"])
def test_every_form_of_a_problem_gets_its_rule(llama, tokenizer, tmp_path, rule, chat):
    if rule == "focus":
        tiny.bundle_with_focus(tmp_path, tiny.random_focus())
    else:
        described = {"tau": 0.0, "families": ["objc"]}
        tiny.bundle_with_scales(tmp_path, tiny.random_focus().scales, 0.0, scales=described)
    corrected = CorrectedModel(llama, tokenizer, bundle=tmp_path, combine=rule)
    problem = get_family("objc").draw(2, 0)
    (expected,) = corrected.generate(problem, chat=chat, max_new_tokens=4)
    prompts = [problem.question, *forms(problem, tokenizer, chat)]
    bare, *whole = corrected.generate(prompts, max_new_tokens=4)
    for response in whole:
        assert (response.tokens, response.focus) == (expected.tokens, expected.focus)
        assert oracles.triggers_of(response) == oracles.triggers_of(expected)
    for response in (bare, expected):
        if rule == "focus":
            assert response.focus.tokens > 0
        else:
            assert {head for t in response.triggers for head in t.heads} == {"16 rescaled"}


@pytest.mark.parametrize("name", families())
def test_a_question_is_told_from_those_of_other_families(tokenizer, name):
    for hops in (1, 2, 9):
        problem = get_family(name).draw(hops, 0)
        request = request_for(problem.question, tokenizer, PromptStyle(), None, ())
        assert (request.task, request.prompt) == (problem.task, problem.question)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3", "phi3", "llama2"])
def test_a_question_is_found_under_other_tokenizers(family):
    tokenizer, problem = tiny.family_tokenizer(family), get_family("objc").draw(3, 0)
    for chat in (False, True):
        expected = PromptStyle(chat).request(tokenizer, problem)
        for prompt in forms(problem, tokenizer, chat):
            request = request_for(prompt, tokenizer, PromptStyle(), None, ())
            assert (request.task, request.tokens) == (problem.task, expected.tokens)


def test_a_question_that_is_not_the_last_thing_asked_is_plain_text(tokenizer):
    problem = get_family("objc").draw(2, 0)
    begun = [*chat_messages([], problem.question), {"role": "assistant", "content": "Let"}]
    for prompt in (
        plain_prompt([problem], "Why?"),
        plain_prompt([], problem.question) + "Let",
        f"Translate this.\n{problem.question}",
        chat_messages([problem], "Why?"),
        begun,
    ):
        assert request_for(prompt, tokenizer, PromptStyle(), None, ()).task is None
    assert request_for(begun, tokenizer, PromptStyle(), None, ()).prompt.endswith("assistant: Let")


def test_token_ids_come_in_any_container_and_are_read_as_given(llama, tokenizer):
    def generate(prompts):
        return [response.tokens for response in corrected.generate(prompts, max_new_tokens=5)]

    corrected, texts = (
        CorrectedModel(llama, tokenizer, mode="base"),
        ["Alan got", "Lila got 3 more"],
    )
    expected, ids = generate(texts), tokenizer(texts)["input_ids"]
    for side in ("left", "right"):
        padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        assert generate(padded) == expected
    assert generate(ids) == generate(map(torch.tensor, ids)) == expected
    for one in (ids[0], np.array(ids[0]), torch.tensor(ids[:1]), tokenizer(texts[0])):
        assert generate(one) == expected[:1]
    odd = torch.tensor([[70, 71, 300, 5]])
    assert generate(odd) == llama.generate(odd, max_new_tokens=5)[:, 4:].tolist()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([3, 512], {}, "token id 512"),
        ([-1], {}, "token id -1"),
        ([[]], {}, "empty"),
        ([3, 4], {"chat": True}, "as they are"),
        ([3, "a"], {}, "not a prompt"),
        ([{"role": "user"}], {}, "not a prompt"),
        ({"role": "user", "content": "Hi"}, {}, "not a prompt"),
        (torch.ones(3), {}, "not a prompt"),
        (None, {}, "not a prompt"),
    ],
)
def test_what_is_no_prompt_is_refused(llama, tokenizer, prompts, options, message):
    with pytest.raises(TcrError, match=message):
        CorrectedModel(llama, tokenizer, mode="base").generate(prompts, **options)
