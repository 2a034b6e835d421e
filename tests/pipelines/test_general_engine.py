"""The commands that work on the general engine, and those that refuse it."""

import json

import pytest

from lm_eval_tcr import CorrectedModel, Fit, TcrError, inspect_model, train_baseline
from lm_eval_tcr.pipelines.inspect import plan as inspect_plan
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.reporting import inspection_view
from tests import tiny
from tests.harness.evaluation import evaluate
from tests.pipelines.conftest import torn

SETTINGS = {"tasks": "parity_nl_2", "demonstrations": 0, "problems": 12, "heads": 2, "scales": 2}


@pytest.fixture(scope="module")
def gpt2(tokenizer):
    return torn(tiny.tiny_model("gpt2", 2, tie_word_embeddings=False), tokenizer)


@pytest.mark.slow
def test_a_fit_of_a_hybrid_leaves_focus_out_and_its_bundle_decodes(tokenizer, tmp_path, caplog):
    changes = {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}
    model = torn(tiny.tiny_model("lfm2", 2, **changes), tokenizer)
    report = Fit(model, tokenizer, tmp_path, **SETTINGS).calibrate()
    assert "Focus needs the fast engine, so it is left out" in caplog.text
    assert {head[:2] for head in report["heads"].split("+")} == {"1:"}
    for combine in ("majority", "rescale"):
        corrected = CorrectedModel(model, tokenizer, bundle=tmp_path, combine=combine, tau=0)
        (response,) = corrected.generate(get_family("parity_nl").draw(2, 0), max_new_tokens=2)
        assert len(response.triggers) == 2


@pytest.mark.slow
def test_gpt2_is_inspected(gpt2, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect_plan, "MOST_PROBLEMS", 8)
    monkeypatch.setattr(inspection_view, "write_views", lambda *_: None)
    report = inspect_model(gpt2, tokenizer, "parity_nl_2", tmp_path, demonstrations=0)
    assert any(effect["on_wrong"] for effect in report["roles"]["effects"].values())
    assert report["answer_writing"]["errors"]


@pytest.mark.slow
def test_a_run_records_its_engine_and_can_be_repeated(gpt2, tokenizer, saved_model, tmp_path):
    def recorded(arguments):
        options = {"limit": 1, "num_fewshot": 0, "gen_kwargs": "max_gen_toks=2"}
        results = evaluate("tcr-hf", ["moas_2"], model_args=arguments, **options)
        return json.loads(json.dumps(results["config"]["tcr"]))

    for part in (gpt2, tokenizer):
        part.save_pretrained(tmp_path)
    first = recorded({"pretrained": str(tmp_path), "heads": "0:1", "journal": False})
    assert first["engine"] == "general"
    assert recorded(first) == first
    assert recorded({"pretrained": saved_model, "mode": "base"})["engine"] == "fast"


def test_what_needs_the_fast_engine_is_refused(gpt2, llama, tokenizer, tmp_path):
    with pytest.raises(TcrError, match=r"Focus needs the fast engine.*--focus 0"):
        Fit(gpt2, tokenizer, tmp_path / "fit", **SETTINGS, focus=5)
    for part in (gpt2, tokenizer):
        part.save_pretrained(tmp_path / "gpt2")
    with pytest.raises(TcrError, match="LoRA selector needs the fast engine"):
        Fit(
            llama,
            tokenizer,
            tmp_path / "lora",
            **SETTINGS,
            selector="lora",
            backbone=tmp_path / "gpt2",
        )
    gpt2.name_or_path = str(tmp_path / "gpt2")
    with pytest.raises(TcrError, match="baseline needs the fast engine"):
        train_baseline(gpt2, tokenizer, "lofit", tmp_path / "lofit", tasks="objc_2")
