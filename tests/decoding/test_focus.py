"""Decoding under focus gives the text of its plain version."""

from dataclasses import replace
from functools import partial

import pytest

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.alignment.progress import Progress
from lm_eval_tcr.decoding import labels
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.rows import label_text
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import get_family
from tests import oracles, tiny
from tests.decoding.test_equivalence import drafts_from  # noqa: F401
from tests.runtime.simulated_gpu import step_of

COUNT = 16
# Two share their demonstration, one has too few items for its steps, and one has none.
PROBLEMS = [
    *get_family("llc").problems(9, 2, "train"),
    *get_family("moas").problems(2, 1, "train"),
    *get_family("mdm").problems(2, 1, "train"),
]


@pytest.fixture
def any_text_has_steps(monkeypatch):
    """A random model would leave the template at once. Here a token with an "e" ends a step."""

    def feed(progress, text):
        if "e" not in text:
            return progress
        steps = progress.steps + progress.reached_loop
        return replace(progress, stage=progress.grammar.loop, steps=steps)

    monkeypatch.setattr(Progress, "feed", feed)


def plain_responses(model, tokenizer, focus):
    """Each problem's prompt and response."""
    texts = []
    for problem in PROBLEMS:
        request = PromptStyle(demonstrations=1).request(tokenizer, problem)
        labels_of = partial(label_text, request, Vocabulary(tokenizer))
        response = oracles.focus(model, request.tokens, focus, labels_of, COUNT, tiny.EOS)
        texts.append((list(request.tokens), response))
    return texts


@pytest.mark.slow
@pytest.mark.usefixtures("any_text_has_steps")
def test_focus_equals_the_uncached_oracle(any_model, tokenizer, drafts_from, tmp_path):  # noqa: F811
    focus = tiny.random_focus()
    texts = plain_responses(any_model, tokenizer, focus)
    drafts_from([prompt + response for prompt, response in texts])
    asked = {"max_new_tokens": COUNT, "demonstrations": 1}
    plain = CorrectedModel(any_model, tokenizer, mode="base").generate(PROBLEMS, **asked)
    differs = [r.tokens != response for r, (_, response) in zip(plain, texts, strict=True)]
    assert differs == [True, True, True, False]
    bundle = tiny.bundle_with_focus(tmp_path, focus)
    for drafts, kind in [(False, "cpu"), (True, "cpu"), (True, "flash"), (True, "masked")]:
        corrected = CorrectedModel(
            any_model, tokenizer, bundle=bundle, transfer=True, drafts=drafts
        )
        with step_of(kind):
            responses = corrected.generate(PROBLEMS, **asked)
        assert [r.tokens for r in responses] == [response for _, response in texts]
        assert responses[3].focus.stood_aside == labels.NOT_STEPWISE


@pytest.mark.usefixtures("any_text_has_steps")
def test_focused_text_is_no_prefix_for_another_prompt(llama, tokenizer, tmp_path):
    bundle = tiny.bundle_with_focus(tmp_path, tiny.random_focus())
    decoder = CorrectedModel(llama, tokenizer, bundle=bundle)._decoder
    first = PromptStyle(demonstrations=1).request(tokenizer, PROBLEMS[0], COUNT)
    ((_, response),) = decoder.decode([first], decoder.policy({}), 1)
    second = replace(first, tokens=(*first.tokens, *response.tokens), task=None, question=None)
    ((_, alone),) = decoder.decode([second], decoder.policy({}), 1)
    assert dict(decoder.decode([first, second], decoder.policy({}), 1))[1] == alone
