"""SmolLM2 responses with model-labelled first errors: 59 of the 312 that docs/errors.md counts.

They answer validation problems, with two demonstrations (1.7B: one). The prompts had the paper's
blank line before step 1, which makes these models leave the template more often. 135M and 360M ran
with chat and plain prompts, greedy and sampled (temperature 0.7, top-p 0.95). 1.7B ran plain and
greedy, on two families. The labeller had read the rules, and for 172 rows the aligner's code too.

The odd rows were held out. Of their seven disagreements, one was a slip in a label, four labels
called a conclusion with no steps `less_hops`, one left an extra step's number out of its span, and
one response had Roman step numbers, which the aligner now reads. The even rows agreed in 144 of 156
at first look, and 7 of their 131 readable chains are `off_template`. Of ten further sampled chat
responses by 1.7B, eight agree; the other two reword every step, and get `off_template`.

The label of 360M/plain/sampled/45 was corrected after those counts: "no change" for '../' at depth
0 is right, so its first error is the extra step.
"""

import json
from pathlib import Path

import pytest

from lm_eval_tcr.problems import get_family
from tests.alignment.by_template import align

LINES = Path(__file__).with_name("real_responses.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("row", [*map(json.loads, LINES)], ids=lambda row: row["id"])
def test_the_verdict_matches_the_label(row):
    problem = get_family(row["task"].rpartition("_")[0]).read(row["question"])
    result = align(problem, row["response"])
    error = result.error and {key: getattr(result.error, key) for key in ("type", "start", "end")}
    assert (result.status, error) == (row["status"], row["error"])
