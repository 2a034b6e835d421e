"""Which rule a run gets, what it says of that, and what it takes to add one."""

import importlib
import json

import pytest
import torch

from examples.margin_trigger import MarginTrigger
from lm_eval_tcr import CorrectedModel, DecodingStep, TcrError
from lm_eval_tcr.correction import rules
from lm_eval_tcr.correction.announcement import announcement
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.problems import get_family
from tests import oracles, tiny

PROMPTS = [get_family("moas").draw(2, 0), get_family("llc").draw(2, 0)]
UNANIMOUS = """
from lm_eval_tcr.correction.rules.majority import Majority


class Unanimous(Majority):
    def choose(self, step, votes):
        agreed = {vote.token for vote in votes}
        return agreed.pop() if len(agreed) == 1 else step.proposed
"""


def default_models_rule(**given):
    return resolve(Settings(**given), load_bundle("smollm2-360m"))


@pytest.fixture
def bundle(tmp_path):
    scales = 0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    changes = {"combine": "by-family", "scales": {"tau": 2.0, "families": ["moas"]}}
    return tiny.bundle_with_scales(tmp_path, scales, 0, **changes)


def written(corrected, budget=10):
    responses = corrected.generate(PROMPTS, demonstrations=0, max_new_tokens=budget)
    return [(response.tokens, oracles.triggers_of(response)) for response in responses]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"combine": "by-family"}, ("by-family", 0.5, 0.1)),
        ({"tau": 1}, ("by-family", 1, 1)),
        ({"scales_tau": 1}, ("by-family", 0.5, 1)),
        ({"votes": 3}, ("majority", 0.5, None)),
        ({"votes": 3, "combine": "by-family"}, ("by-family", 0.5, 0.1)),
        ({"selector": "ranked"}, ("majority", 0.5, None)),
        ({"combine": "rescale"}, ("rescale", 0.1, None)),
        ({"mode": "sham"}, ("by-family", 0.5, 0.1)),
    ],
)
def test_the_default_models_rule_and_thresholds(given, expected):
    rule = default_models_rule(**given)
    assert (rule.combine, rule.tau, rule.scales_tau) == expected


def test_a_rule_is_frozen_and_has_the_papers_defaults():
    rule = resolve(Settings(heads="0:1"), None)
    assert (rule.combine, rule.tau, rule.votes, rule.scope) == ("majority", 0.3, 3, "context")
    with pytest.raises(AttributeError):
        rule.tau = 0


def test_a_threshold_that_would_be_ignored_is_refused():
    with pytest.raises(TcrError, match="takes no `scales_tau`"):
        default_models_rule(combine="majority", scales_tau=1)


@pytest.mark.parametrize(
    ("given", "phrases"),
    [
        ({}, ["focus (ours, not the paper's)", "smollm2-360m prefers it", "no trigger"]),
        ({"combine": "by-family"}, ["by-family (ours, not the paper's)", "0.1", "0.5"]),
        ({"tau": 1}, ["by-family", "`tau`, which needs a trigger", "use focus"]),
        ({"combine": "majority"}, ["majority (the paper's)", "you gave combine=majority"]),
        ({"votes": 3}, ["majority (the paper's)", "`votes`, which changed", "use focus"]),
        ({"scope": "context"}, ["`scope`, which changed"]),
        ({"scope": "token"}, ["the paper's, but with our scope=token"]),
        ({"selector": "probe"}, ["`selector`, which changed"]),
        ({"detector": MarginTrigger()}, ["`detector`, which changed", "your examples.margin"]),
        ({"corrector": "examples.mean_ablation:MeanAblation"}, ["MeanAblation (yours)"]),
        ({"mode": "tcr-gold"}, ["by-family", "the solver"]),
        ({"mode": "rr"}, ["rr (the control of the paper's", "by-family"]),
        ({"mode": "base", "guided": True}, ["none", "guided, which is not the paper's"]),
    ],
)
def test_one_line_says_which_rule_whose_and_why(given, phrases):
    line = announcement(default_models_rule(**given))
    assert [phrase for phrase in phrases if phrase not in line] == []
    assert "\n" not in line


def test_a_run_says_its_line_once(llama, tokenizer, caplog):
    written(CorrectedModel(llama, tokenizer, heads="0:1"))
    assert caplog.text.count("Rule: majority (the paper's), because you gave `heads`") == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["base", "tcr", "tcr-gold", "sham", "rr", "dola"])
@pytest.mark.parametrize(
    "given", [{}, {"tau": 1}, {"votes": 1}, {"combine": "rescale"}, {"selector": "random"}]
)
def test_recorded_settings_can_be_passed_back(llama, tokenizer, bundle, mode, given):
    first = CorrectedModel(llama, tokenizer, bundle=bundle, mode=mode, **given)
    again = CorrectedModel(llama, tokenizer, **json.loads(json.dumps(first.settings)))
    assert again.settings == first.settings
    if mode in ("tcr", "rr"):
        assert written(again) == written(first)


def test_a_record_is_refused_with_a_bundle_that_was_fitted_again(llama, tokenizer, bundle):
    recorded = CorrectedModel(llama, tokenizer, bundle=bundle).settings
    changes = {"combine": "by-family", "scales": {"tau": 2.0, "families": ["moas"]}}
    tiny.bundle_with_scales(bundle, torch.ones(4, 4), 0, **changes)
    with pytest.raises(TcrError, match="You gave scales="):
        CorrectedModel(llama, tokenizer, **recorded)


class PublicStep:
    def __init__(self, step):
        self.step = step

    def __getattr__(self, name):
        assert not name.startswith("_"), name
        if name == "read":
            starts = self.step.state.setdefault("starts", {})
            return lambda start: self.step.read(
                starts.setdefault(start, lambda step: start(PublicStep(step)))
            )
        return getattr(self.step, name)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tcr", "tcr-gold", "sham", "rr"])
def test_built_in_parts_use_only_what_a_users_can(llama, tokenizer, bundle, mode, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, bundle=bundle, mode=mode, tau=0, guided=True)
    usual = written(corrected, 80)
    assert all(triggers for _, triggers in usual)
    monkeypatch.setattr(
        "lm_eval_tcr.decoding.iteration.DecodingStep", lambda at: PublicStep(DecodingStep(at))
    )
    assert written(corrected, 80) == usual


def test_a_new_rule_is_one_file(llama, tokenizer, tmp_path, monkeypatch, request, caplog):
    (tmp_path / "all_agree.py").write_text(UNANIMOUS, encoding="utf-8")
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    importlib.invalidate_caches()
    rules.rules.cache_clear()
    request.addfinalizer(rules.rules.cache_clear)
    corrected = CorrectedModel(llama, tokenizer, heads="0:1+1:2", tau=0, combine="all-agree")
    (response,) = corrected.generate("17 + 48 =", max_new_tokens=30)
    split = [trigger for trigger in response.triggers if len(set(trigger.vote_ids)) > 1]
    assert split and not any(trigger.changed for trigger in split)
    assert corrected.settings["combine"] == "all-agree"
    assert "Rule: all-agree (ours, not the paper's)" in caplog.text


@pytest.mark.parametrize(
    ("size", "count"),
    [("2GiB", 2**31), ("2Gi", 2**31), ("1.5m", 1_500_000), (1e9, 10**9), (1000.5, 1000)],
)
def test_sizes_of_memory(size, count):
    assert Settings(branch_memory=size).branch_memory == count
