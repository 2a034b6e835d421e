"""The benchmarks reach into the package where mypy can't follow them."""

import pytest

from benchmarks import comparisons, focus_controls
from benchmarks.loaded_model import LoadedModel
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family


@pytest.mark.slow
def test_the_comparisons_run_and_agree_with_their_peers(saved_model, monkeypatch):
    monkeypatch.setattr(LoadedModel, "ceiling", lambda _: 1.0)
    loaded = LoadedModel(saved_model, "0:1+2:3+3:0", "cpu")
    assert comparisons.with_peers(loaded, "llc_2", 4, with_tcr=False)["same_text"] == 4
    assert comparisons.with_rereading(loaded, "llc_2", 2)["same_votes"] == 2
    for row in comparisons.scaling(loaded, "llc", (2, 3)).values():
        assert row["peak_branch_bytes"] <= row["branch_budget"]


@pytest.mark.slow
def test_each_control_of_focus_starts_as_the_plain_model_and_learns(llama, tokenizer, tmp_path):
    prompted = PromptedModel(llama, tokenizer, PromptStyle(demonstrations=0), {"do_sample": False})
    problem = get_family("llc").draw(2, 0)
    plain = focus_controls.forced(prompted)(problem)
    for method in ("scales", "lofit", "lora"):
        for rate in (0, 30):
            study = focus_controls.Study(prompted, StageRunner(tmp_path, ""), [[problem]] * 3, rate)
            assert (focus_controls.METHODS[method](study)(problem) == plain) == (rate == 0)


def test_an_item_is_numbered_as_its_step_is(tokenizer):
    problem = get_family("objc").draw(2, 0)
    prompt = focus_controls.NumberedItems().text(tokenizer, problem.question, problem.family)
    names = [sentence["name"] for sentence in problem.facts["sentences"]]
    assert f"Problem:\n(2) {names[0]} " in prompt
    assert f". (3) {names[1]} " in prompt.rpartition("Problem:")[2]
