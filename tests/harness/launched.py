"""A sampled run for test_resuming.py to launch: MODEL OUT [RESPONSES TO DIE AFTER]."""

import json
import sys
from pathlib import Path

import psutil

from lm_eval_tcr.harness.journal import Journal
from tests.harness.evaluation import evaluate


def run(model, out):
    results = evaluate(
        "tcr-hf",
        [{"task": "moas_2", "repeats": 2}, "llc_2"],
        model_args=f"pretrained={model},heads=0:1+2:3+3:0+1:1,tau=1.5,trace={out}/trace.jsonl",
        gen_kwargs="do_sample=true,max_new_tokens=16",
        limit=5,
        batch_size=2,
        bootstrap_iters=0,
    )
    if results:
        samples = [sample for task in results["samples"].values() for sample in task]
        kept = {
            "results": results["results"],
            "tcr": results["config"]["tcr"],
            "responses": sorted([sample["doc"]["id"], sample["resps"]] for sample in samples),
        }
        Path(out, "results.json").write_text(json.dumps(kept), encoding="utf-8")


def die_after(count):
    add, added = Journal.add, []

    def add_then_die(*arguments):
        added.append(add(*arguments))
        if len(added) == count:
            psutil.Process().kill()

    Journal.add = add_then_die


if __name__ == "__main__":
    import lm_eval.evaluator

    lm_eval.evaluator.add_env_info = lambda results: None
    if len(sys.argv) > 3:
        die_after(int(sys.argv[3]))
    run(*sys.argv[1:3])
