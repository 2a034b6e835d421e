"""Runs the commands of docs/tutorial.md, as the page has them, on a tiny model and small sizes."""

import json
import re
import runpy
import shlex
import sys
from functools import partialmethod
from pathlib import Path

import pytest
from lm_eval.tasks import TaskManager

import lm_eval_tcr
from tests.released.public import RELEASES, no_housekeeping

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
# It writes only a coin's two sides, so the coin's task stands in for the page's.
MODEL, TASK = RELEASES[0] / "finished" / "model", "parity_nl_2"
SMALLER = {
    "$MODEL": shlex.quote(str(MODEL)),
    "objc_4": TASK,
    "--limit 8": "--limit 2 --num_fewshot 0 --gen_kwargs max_gen_toks=4",
    "--budget 10": "--budget 0.001 --demonstrations 0",
    "--budget 20": "--problems 8 --heads 3 --scales 12 --focus 2 --demonstrations 0",
}
MODULES = {"lm_eval": "lm_eval", "tcr": "lm_eval_tcr"}


def commands():
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    for old, new in SMALLER.items():
        assert old in script
        script = script.replace(old, new)
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line) for line in lines if not line.startswith("MODEL=")]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    lm_eval_tcr.register()
    # Indexing lm-eval's built-in tasks takes many seconds.
    without_built_ins = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", without_built_ins)

    def run(command):
        monkeypatch.setattr(sys, "argv", command)
        try:
            runpy.run_module(MODULES[command[0]], run_name="__main__")
        except SystemExit as end:
            assert not end.code, capsys.readouterr().err
        return capsys.readouterr().out

    with no_housekeeping():
        yield run


def read(path):
    return Path(path).read_text("utf-8")


def test_each_step_writes_what_the_page_says(run, caplog):
    plain, align, inspect, fit, corrected, compare, report = commands()

    table = run(plain)
    assert "exact_match" in table and "chain_correct" in table

    counts = run(align)
    assert re.search(rf"{TASK}: \d of 2 answers right.*\nchains: \d correct, \d error", counts)

    run(inspect)
    assert "Processing heads" in read("runs/heads/report.html")

    summary = run(fit)
    assert summary.strip() == read("runs/bundle/README.md").strip()
    assert re.search(r"fixes \d+ tokens and breaks \d+", summary)

    caplog.clear()
    run(corrected)
    assert re.search(r"Rule: .*(the paper's|ours)", caplog.text)
    (results,) = Path("runs/corrected").rglob("results_*.json")
    record = json.loads(read(results))["config"]["tcr"]
    assert record["heads"] == json.loads(read("runs/bundle/bundle.json"))["heads"]
    trace = [json.loads(line) for line in read("runs/corrected/trace.jsonl").splitlines()]
    assert len(trace) == 2
    assert sum(len(response["triggers"]) for response in trace) == record["triggers"] > 0

    comparison = run(compare)
    assert all(word in comparison for word in ("chain_correct", "fixed", "broken"))

    run(report)
    page = read("runs/report.html")
    assert "Transcripts" in page and "Processing heads" in page
