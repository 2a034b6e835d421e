"""SmolLM2 responses with model-labelled first errors; docs/errors.md says how they were made."""

import json
from pathlib import Path

import pytest

from lm_eval_tcr.alignment import align
from lm_eval_tcr.problems import get_family

LINES = Path(__file__).with_name("real_responses.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("row", [*map(json.loads, LINES)], ids=lambda row: row["id"])
def test_the_verdict_matches_the_label(row):
    problem = get_family(row["task"].rpartition("_")[0]).read(row["question"])
    result = align(problem, row["response"])
    error = result.error and {key: getattr(result.error, key) for key in ("type", "start", "end")}
    assert (result.status, error) == (row["status"], row["error"])
