"""What the pipelines accept, and what they make of it. No model is loaded."""

from pathlib import Path

import pytest

from lm_eval_tcr import TcrError
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.inspect.settings import InspectSettings
from lm_eval_tcr.pipelines.settings import PromptOptions

PIPELINES = {
    "fit": FitSettings.of,
    "inspect": lambda options: InspectSettings.of({"task": "objc_4"} | options),
    "baseline": lambda options: BaselineSettings.of("lofit", {"tasks": "objc_4"} | options),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "seed=-1 must be"),
        ({"seed": True}, "seed=True must be"),
        ({"demonstrations": 101}, "demonstrations=101 must be"),
        ({"sytem": "Count."}, "Did you mean `system`"),
        ({"sytem": None}, "Did you mean `system`"),
    ],
)
def test_every_pipeline_refuses_the_same_mistakes(pipeline, options, cause):
    with pytest.raises(TcrError, match=cause):
        PIPELINES[pipeline](options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tasks": "nope"}, "nope"),
        ({"tasks": "mdm_0"}, "mdm"),
        ({"budget": 0}, "budget=0 must be"),
        ({"budget": float("inf")}, "budget=inf must be"),
        ({"budget": 1, "problems": 1}, "Give one of them"),
        ({"loss": "l2"}, "loss='l2' must be 'softmax'"),
        ({"heads": 0}, "heads=0 must be"),
        ({"epochs": 1}, "`epochs` is not a setting of a fit"),
        ({"gen_kwargs": {"until": ["."]}}, "Leave `until` out"),
    ],
)
def test_a_fit_names_a_mistake(options, cause):
    with pytest.raises(TcrError, match=cause):
        FitSettings.of(options)


@pytest.mark.parametrize(
    "tasks", ["objc_4,moas", " objc_4  moas,", ["objc_4", "moas,objc_4"], ("objc_4 moas",)]
)
def test_every_way_to_list_tasks(tasks):
    assert FitSettings.of({"tasks": tasks}).tasks == ["objc_4", "moas"]


def test_a_misspelt_task_gets_a_plain_question():
    with pytest.raises(TcrError, match=r"Did you mean objc_4\?$"):
        InspectSettings.of({"task": "objk_4"})


def test_any_path_like_object_names_a_path(tmpdir):
    tmpdir.join("work", "fit.json").write('{"format": 1, "settings": {}}', ensure=True)
    assert InspectSettings.of({"task": "objc_4", "fit": tmpdir}).fit == Path(tmpdir)
    with pytest.raises(TcrError, match="check the path"):
        FitSettings.of({"run": tmpdir / "absent.jsonl"})
    with pytest.raises(TcrError, match="not the folder of a finished"):
        BaselineSettings.of("exp3", {"fit": tmpdir})


def test_only_the_prompt_options_that_were_given_replace_a_default():
    default = PromptStyle(chat=True, system="Count.", demonstrations=3)
    given = PromptOptions(system="", demonstrations=0, chat=None)
    assert given.prompt_style(default) == PromptStyle(chat=True, demonstrations=0)
    assert PromptOptions().prompt_style() == PromptStyle()


def test_an_option_beats_the_preset_unless_it_is_none():
    settings = FitSettings.of({"preset": "paper", "scan": "screened", "source": None})
    assert (settings.scan, settings.source) == ("screened", "sampled")
    assert BaselineSettings.of("lofit", {"tasks": "objc_4", "epochs": None}).epochs == 5


def test_the_paper_preset_holds_out_no_task_that_is_named():
    paper = FitSettings.of({"preset": "paper"})
    assert (paper.held_out, paper.hops["parity_nl"], paper.problems) == (
        ["objc", "nums"],
        [50],
        20000,
    )
    named = FitSettings.of({"preset": "paper", "tasks": ["objc_4,moas"], "budget": 5})
    assert (named.held_out, named.hops["objc"], named.problems) == (["nums"], [4], None)


@pytest.mark.parametrize(
    ("given", "held_out", "hops"),
    [
        ({"preset": "paper", "tasks": "llc_3", "hold_out": "none"}, [], {"llc": [3]}),
        (
            {"preset": "paper", "tasks": "llc_3", "hold_out": "objc_4,nums"},
            ["objc", "nums"],
            {"llc": [3], "objc": [4], "nums": [10]},
        ),
        ({"tasks": "llc_3", "hold_out": "objc"}, ["objc"], {"llc": [3], "objc": []}),
    ],
)
def test_the_tasks_to_hold_out_can_be_named(given, held_out, hops):
    settings = FitSettings.of(given)
    assert (settings.held_out, settings.hops) == (held_out, hops)
    assert settings.identity() != FitSettings.of(given | {"hold_out": None}).identity()


def test_a_family_is_not_both_fitted_and_held_out():
    assert FitSettings.of({"preset": "paper", "hold_out": "moas_4"}).hops["moas"] == [4]
    for given in ({"tasks": "moas_6"}, {"focus_tasks": "moas_6"}):
        with pytest.raises(TcrError, match="moas can't be both"):
            FitSettings.of(given | {"hold_out": "moas_4"})


def test_no_final_norm_may_be_given_as_none():
    assert InspectSettings.of({"task": "objc_4", "final_norm": None}).final_norm is False
