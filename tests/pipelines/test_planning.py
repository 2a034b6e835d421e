"""The hop search and the cost model, on made-up trials."""

import pytest

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.pipelines import hop_search
from lm_eval_tcr.pipelines.costs import Timing
from lm_eval_tcr.pipelines.fit.plan import FitCosts, sized
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.storage.measurements import Trial


def trial(hops=4, right=4):
    lengths = {"shared_tokens": 400, "distinct_tokens": 150, "tokens_read": 1600}
    return Trial(hops=hops, right=right, problems=8, errors=2, seconds=8, **lengths)


def test_the_search_stops_where_the_model_starts_to_fail(llama, tokenizer):
    prompted, family = PromptedModel(llama, tokenizer), get_family("moas")

    def hops_found(right):
        chosen = hop_search.search(prompted, family, lambda hops: trial(hops, right(hops)))
        return [result.hops for result in chosen]

    assert hops_found(lambda hops: min(8, max(0, 12 - hops))) == [6, 8]
    assert hops_found(lambda hops: 0) == [5]
    assert hops_found(lambda hops: 3 * (hops <= 3)) == [3]
    # A model that copies the demonstrations' length fails on shorter problems.
    assert hops_found(lambda hops: 4 * (hops >= 4)) == [5]


def test_a_plan_fills_its_budget():
    sizes = []
    for minutes in (5, 20, 200):
        settings = FitSettings.of({"tasks": "objc", "budget": minutes})
        cost_of = FitCosts(settings, {"objc": [trial()]}, 30, 9, 0, 1)
        plan = sized(cost_of, Timing(trial().tokens_read, trial().seconds))
        assert plan.minutes == pytest.approx(minutes, rel=0.05)
        sizes.append((plan.scan_sites, plan.problems))
    assert sizes == sorted(set(sizes))


def test_a_timing_turns_tokens_into_time():
    timing = Timing(tokens=3000, seconds=30, decoding=5)
    assert timing.affordable(2) == 9000
    assert timing.minutes_in_all(9000) == 2
    assert timing.response_seconds("base", read=200, written=60) == 5
    assert timing.response_seconds("tcr", read=200, written=60) == 15
