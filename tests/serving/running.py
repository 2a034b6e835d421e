"""A small evaluation, and its comparison with that of `tcr-hf`."""

import json
from dataclasses import replace

import pytest

from lm_eval_tcr.storage.traces import TraceLine
from tests.harness.evaluation import evaluate


def run(model, folder, generation=None, limit=2, **model_args):
    """The trace's lines, and `config.tcr`."""
    trace = folder / f"{model}.jsonl"
    results = evaluate(
        model,
        ["llc_2"],
        {"num_problems": 3},
        model_args={"journal": False, "trace": trace} | model_args,
        gen_kwargs={"max_gen_toks": 3} | (generation or {}),
        limit=limit,
        num_fewshot=0,
        bootstrap_iters=0,
    )
    lines = [TraceLine.from_json(json.loads(line)) for line in trace.read_bytes().splitlines()]
    return lines, results["config"]["tcr"]


def assert_same_as_tcr_hf(url, model, folder, generation=None, **model_args):
    """Token for token and vote for vote, with each entropy within the error that was recorded."""
    generation = {"max_gen_toks": 10} | (generation or {})
    model_args = {"num_concurrent": 1} | model_args
    served, record = run("tcr-server", folder, generation, base_url=url, **model_args)
    model_args.pop("num_concurrent")
    ours, _ = run("tcr-hf", folder, generation, pretrained=model, dtype="float32", **model_args)
    assert [(x.key, x.text, x.tokens, x.stop_reason) for x in served] == [
        (x.key, x.text, x.tokens, x.stop_reason) for x in ours
    ]
    for estimated, exact in zip(served, ours, strict=True):
        for first, second in zip(estimated.triggers, exact.triggers, strict=True):
            assert replace(first, entropy=0) == replace(second, entropy=0)
            error = estimated.entropy_doubt.error + 1e-3
            assert first.entropy == pytest.approx(second.entropy, abs=error)
    return record
