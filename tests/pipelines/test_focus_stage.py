import json
from dataclasses import replace

import pytest
import torch

from lm_eval_tcr import CorrectedModel, Fit, TcrError
from lm_eval_tcr.alignment.progress import Progress
from lm_eval_tcr.analysis.attention import attention_to_items
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.pipelines.fit.focus_stage import FocusStage, focus_tasks
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.problems import get_family
from tests import tiny

FOCUS = {"focus": 3, "focus_tasks": "parity_nl_3", "demonstrations": 0}


@pytest.fixture
def scaled(tmp_path):
    (tmp_path / "scaled").mkdir()
    return tiny.bundle_with_scales(tmp_path / "scaled", torch.full((4, 4), 0.9), 0.3)


@pytest.mark.parametrize(("winner", "default"), [("focus", "focus"), (None, "rescale")])
def test_focus_joins_a_bundle_and_is_its_default_only_if_it_wins(
    llama, tokenizer, scaled, tmp_path, monkeypatch, winner, default
):
    monkeypatch.setattr(FocusStage, "_right_chains", lambda *given: [given[2] == winner, False])
    out = tmp_path / "out"
    report = Fit(llama, tokenizer, out, bundle=scaled, **FOCUS).calibrate()["focus"]
    assert report["validation"][0]["fixed"] == (winner == "focus")
    assert f"The default is `combine={default}`" in (out / "README.md").read_text()
    assert CorrectedModel(llama, tokenizer, bundle=out).settings["combine"] == default
    assert CorrectedModel(llama, tokenizer, bundle=out, tau=1).settings["combine"] == "rescale"
    assert load_bundle(out).scale_tensor().equal(load_bundle(scaled).scale_tensor())
    assert (load_bundle(out).focus_tensors().scales != 1).all()
    with pytest.raises(TcrError, match="has other weights"):
        CorrectedModel(tiny.tiny_model("llama", seed=1), tokenizer, bundle=out)


@pytest.mark.slow
def test_a_plain_fit_trains_focus_and_validates_it_by_decoding(model, tokenizer, tmp_path):
    settings = {"tasks": "parity_nl_2", "problems": 16, "heads": 3, "scales": 2} | FOCUS
    report = Fit(model, tokenizer, tmp_path, **settings).calibrate()
    assert report["focus"] == json.loads((tmp_path / "focus.json").read_bytes())
    assert report["focus"]["rival"] == report["combine"]
    assert [check["problems"] for check in report["focus"]["validation"]] == [2]
    assert CorrectedModel(model, tokenizer, bundle=tmp_path, combine="focus").settings["focus"]


def test_what_a_fit_trains_focus_on_by_default(llama, tokenizer):
    prompted, settings = (
        PromptedModel(llama, tokenizer),
        FitSettings.of({"tasks": "objc_4,mdm,llc"}),
    )
    llama.config.max_position_embeddings = 10**5
    assert focus_tasks(prompted, settings) == ["objc_30", "llc_10"]
    llama.config.max_position_embeddings = 2000
    assert 4 < int(focus_tasks(prompted, settings)[0].removeprefix("objc_")) < 30
    assert settings.focus is None
    assert [FitSettings.of(given).focus for given in ({"scales": 0}, {"preset": "paper"})] == [0, 0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"focus_tasks": "mdm_3"}, "Focus can't act in mdm"),
        ({"focus_tasks": "llc_3", "focus": 0}, "trains no focus"),
        ({"bundle": "smollm2-135m", "budget": 5}, "Leave `budget` out"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(TcrError, match=message):
        FitSettings.of(given)


def test_a_large_bias_takes_all_of_one_heads_attention(llama, tokenizer):
    prompted = PromptedModel(llama, tokenizer, PromptStyle(demonstrations=0))
    problem = get_family("objc").draw(3, 0)
    before = attention_to_items(prompted, problem, None)
    after = attention_to_items(prompted, problem, tiny.focus_on_the_item(2, 1))
    torch.testing.assert_close(after[2, 1], torch.eye(3))
    torch.testing.assert_close(after[:2], before[:2])
    assert before[2, 1].diagonal().max() < 0.5


def test_problems_that_overflow_the_context_are_left_out(llama, tokenizer, scaled, tmp_path):
    problem, style = get_family("llc").draw(4, 0), PromptStyle(demonstrations=0)
    request = style.request(tokenizer, problem)
    llama.config.max_position_embeddings = len(request.tokens) + request.max_new_tokens
    fit = Fit(
        llama, tokenizer, tmp_path / "out", bundle=scaled, tasks="llc_4", focus=8, demonstrations=0
    )
    assert fit.focus()["tasks"] == ["llc_4"]
    assert 0 < fit.focus()["problems"] < 8


def test_a_family_whose_right_solutions_lose_focus_is_refused(llama, tokenizer, monkeypatch):
    monkeypatch.setattr(Progress, "feed", lambda this, _: replace(this, left_template=True))
    with pytest.raises(TcrError, match="in a right solution of llc, because the response left"):
        focus_tasks(PromptedModel(llama, tokenizer), FitSettings.of({"focus_tasks": "llc_3"}))
