"""The decoding benchmark reaches into the harness's model, where mypy can't follow it."""

import pytest

from benchmarks import comparisons
from benchmarks.loaded_model import LoadedModel


@pytest.mark.slow
def test_the_comparisons_run_and_agree_with_their_peers(saved_model, monkeypatch):
    monkeypatch.setattr(LoadedModel, "ceiling", lambda _: 1.0)
    loaded = LoadedModel(saved_model, "0:1+2:3+3:0", "cpu")
    assert comparisons.with_hf(loaded, "llc_2", 4, with_tcr=False, twice=False)["same_text"] == 4
    assert comparisons.with_rereading(loaded, "llc_2", 2)["same_votes"] == 2
    for row in comparisons.scaling(loaded, "llc", (2, 3)).values():
        assert row["peak_branch_bytes"] <= row["branch_budget"]
