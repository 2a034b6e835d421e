"""When a run gets focus, and what it records of that."""

import json

import pytest
import torch

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.focus import Focus
from tests import tiny
from tests.harness.evaluation import evaluate


@pytest.fixture
def bundle(tmp_path):
    return tiny.bundle_with_focus(tmp_path, tiny.random_focus())


@pytest.mark.parametrize(
    "given", [{"tau": 0.2}, {"mode": "tcr-gold"}, {"mode": "sham"}, {"entropy": "processed"}]
)
def test_a_run_that_needs_a_trigger_gets_another_rule(llama, tokenizer, bundle, given):
    assert (
        CorrectedModel(llama, tokenizer, bundle=bundle, **given).settings["combine"] == "majority"
    )
    with pytest.raises(TcrError, match="combine=focus has no trigger"):
        CorrectedModel(llama, tokenizer, bundle=bundle, combine="focus", **given)


def test_a_record_can_be_passed_back_until_the_biases_change(llama, tokenizer, bundle):
    settings = CorrectedModel(llama, tokenizer, bundle=bundle).settings
    assert (settings["combine"], settings["tau"], settings["detector"]) == ("focus", None, None)
    assert CorrectedModel(llama, tokenizer, **settings).settings == settings
    tiny.bundle_with_focus(bundle, Focus(tiny.random_focus().biases + 1, torch.ones(4, 4)))
    with pytest.raises(TcrError, match="You gave focus="):
        CorrectedModel(llama, tokenizer, **settings)


@pytest.mark.parametrize("biases", [torch.zeros(4, 4, 6), tiny.random_focus().biases * torch.nan])
def test_biases_that_are_no_table_are_refused(llama, tokenizer, tmp_path, biases):
    bundle = tiny.bundle_with_focus(tmp_path, Focus(biases, torch.ones(4, 4)))
    with pytest.raises(TcrError, match="not a table of biases"):
        CorrectedModel(llama, tokenizer, bundle=bundle)


def test_a_bundle_without_focus_is_refused(llama, tokenizer, tmp_path):
    bundle = tiny.bundle_with_scales(tmp_path, torch.ones(4, 4), 0.3)
    with pytest.raises(TcrError, match="needs a bundle with focus"):
        CorrectedModel(llama, tokenizer, bundle=bundle, combine="focus")


def test_plain_decoding_is_never_silent(llama, tokenizer, bundle, caplog):
    prompts = ["Any text", get_family("mdm").draw(2, 0), get_family("llc").draw(2, 0)]
    CorrectedModel(llama, tokenizer, bundle=bundle).generate(prompts, max_new_tokens=1)
    assert "Focus stands aside in mdm and text that has no template" in caplog.text
    assert "Focus acts in llc, but was not trained" in caplog.text


@pytest.mark.slow
def test_the_trace_and_the_results_say_where_focus_stood_aside(
    saved_model, bundle, tmp_path, caplog
):
    trace = tmp_path / "trace.jsonl"
    arguments = f"pretrained={saved_model},bundle={bundle},trace={trace}"
    asked = {"limit": 2, "gen_kwargs": "max_new_tokens=1"}
    results = evaluate("tcr-hf", ["mdm_2", "llc_2"], model_args=arguments, **asked)
    lines = map(json.loads, trace.read_bytes().splitlines())
    uses = {line["task"]: line["focus"] for line in lines}
    assert uses["llc_2"] == {"tokens": 1, "stood_aside": None}
    assert uses["mdm_2"]["stood_aside"] == "step k does not use item k in this family"
    assert results["config"]["tcr"]["stood_aside"] == {"mdm_2": 2}
    assert "mdm_2: focus stood aside in 2 of 2 responses, because step k" in caplog.text
