import json

import pytest

from lm_eval_tcr import CorrectedModel, Fit, TcrError
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.pipelines.fit import scale_stage
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.fit.site_stages import part_of
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.training.scales import ScaleTrainer
from tests import oracles

SETTINGS = {"tasks": "parity_nl_2", "demonstrations": 0, "problems": 16, "heads": 3, "focus": 0}


@pytest.fixture(scope="module")
def fit(tmp_path_factory, model, tokenizer):
    return Fit(model, tokenizer, tmp_path_factory.mktemp("scales"), **SETTINGS)


@pytest.mark.slow
def test_the_card_counts_what_the_rescaled_model_plainly_says(model, tokenizer, fit):
    report = fit.calibrate()
    scales, expected = load_bundle(fit._work.out).tensors("scales")["scales"], [0, 0]
    assert (scales != 1).all()
    labels = fit._selectors
    gold = (example.trajectory for unit in labels.units for example in labels.gold_examples(unit))
    for trajectory in (trajectory for trajectory in gold if part_of(trajectory, []) == "check"):
        for site in (site for site in trajectory.sites if site.entropy > 0.3):
            with oracles.rescaled(model, scales, trajectory.prompt):
                vote = oracles.next_logits(
                    model, trajectory.prompt + trajectory.tokens[: site.index]
                )
            expected[0] += site.wrong and int(vote.argmax()) in site.right
            expected[1] += not site.wrong and int(vote.argmax()) not in site.right
    (row,) = (row for row in report["scales"]["by_tau"]["check"] if row["tau"] == 0.3)
    assert [row["fixed"], row["broken"]] == expected != [0, 0]
    settings = CorrectedModel(model, tokenizer, bundle=fit._work.out, combine="rescale").settings
    assert settings["tau"] == report["scales"]["tau"]


@pytest.mark.parametrize(("fixed", "rule"), [(0, "majority"), (10**6, "by-family")])
@pytest.mark.slow
def test_the_bundle_records_the_rule_that_validates_better(
    model, tokenizer, fit, monkeypatch, fixed, rule
):
    calibrate = scale_stage.ScaleStage.calibrate

    def rigged(*arguments):
        result = calibrate(*arguments)
        for part, sign in (("validation", 1), ("check", -1)):
            counts = {"fixed": sign * fixed, "broken": sign * 1000, "right_chains": sign * fixed}
            result.by_tau[part] = [row.model_copy(update=counts) for row in result.by_tau[part]]
        return result

    monkeypatch.setattr(scale_stage.ScaleStage, "calibrate", rigged)
    fit.calibrate()
    assert CorrectedModel(model, tokenizer, bundle=fit._work.out).settings["combine"] == rule


@pytest.mark.slow
def test_stopped_training_goes_on_to_the_same_scales(model, tokenizer, fit, monkeypatch):
    def stage(work):
        hops = {"clf": [2, 3], "moas": [2]}
        return scale_stage.ScaleStage(
            fit._prompted, StageRunner(fit._work.out / work, "fit"), hops, 5, 0
        )

    whole, stopped = stage("work/whole"), stage("work/stopped")
    take_step, seen = ScaleTrainer.take_step, []
    about = whole.train()

    def failing_once(trainer, problems):
        seen.append(trainer.step)
        assert {split_of(problem.question) for problem in problems} == {"train"}
        if seen == [0, 1, 2]:
            raise KeyboardInterrupt
        return take_step(trainer, problems)

    monkeypatch.setattr(ScaleTrainer, "take_step", failing_once)
    monkeypatch.setattr("lm_eval_tcr.training.trainer.SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert stopped.train().curve == pytest.approx(about.curve, rel=1e-4)
    assert (seen, about.problems) == ([0, 1, 2, 2, 3], 10)
    first, second = (run.work.read_tensors(run.name)["scales"] for run in (whole, stopped))
    assert first.allclose(second, atol=1e-4)


@pytest.mark.slow
def test_a_folder_that_was_planned_without_scales_gets_them_only_if_asked(model, tokenizer, fit):
    fit.calibrate()
    path = fit._work.out / "work" / "plan.json"
    plan = path.read_bytes()
    path.write_text(json.dumps({k: v for k, v in json.loads(plan).items() if k != "scales"}))
    try:
        assert "scales" not in Fit(model, tokenizer, fit._work.out, **SETTINGS).calibrate()
        assert load_bundle(fit._work.out).scales_tau is None
        more = Fit(model, tokenizer, fit._work.out, **SETTINGS, scales=3, scale_tasks="parity_nl_3")
        assert more.calibrate()["scales"]["tasks"] == ["parity_nl_3"]
    finally:
        path.write_bytes(plan)


@pytest.mark.slow
def test_scales_are_judged_on_the_families_that_they_were_trained_on(model, tokenizer, tmp_path):
    settings = SETTINGS | {"tasks": "parity_nl_2,llc_2", "scales": 3, "scale_tasks": "llc_3"}
    report = Fit(model, tokenizer, tmp_path, **settings).calibrate()
    halves, elsewhere = report["scales"]["by_tau"].values(), report["scales"]["elsewhere"]
    assert sum(half[0]["problems"] for half in halves) == elsewhere[0]["problems"] == 8
    assert load_bundle(tmp_path).scales.families == ["llc"]
    assert "On the other families" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_when_scales_are_trained():
    assert FitSettings.of({}).scales is None
    assert FitSettings.of({"preset": "paper"}).scales == 0
    assert FitSettings.of({"source": "sampled"}).scales == 0
    for bad, message in (
        ({"scale_tasks": "objc"}, "hop counts"),
        ({"scale_tasks": "objc_4", "scales": 0}, "trains no scales"),
        ({"tasks": "moas", "scale_tasks": "objc_4"}, "no problems of it"),
        ({"preset": "paper", "scale_tasks": "objc_4"}, "no problems of it"),
        ({"scales": -1}, "scales=-1 must be"),
    ):
        with pytest.raises(TcrError, match=message):
            FitSettings.of(bad)
