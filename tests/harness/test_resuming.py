"""Killed runs, and runs shared between processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lm_eval_tcr import Response, TcrError
from lm_eval_tcr.harness.journal import Journal
from tests.harness import launched

ROOT = Path(__file__).parents[2]
MODULE = ["-m", "tests.harness.launched"]


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def outcome(folder):
    trace = [json.loads(line) for line in (folder / "trace.jsonl").read_bytes().splitlines()]
    for trigger in (trigger for row in trace for trigger in row["triggers"]):
        trigger["entropy"] = pytest.approx(trigger["entropy"], abs=1e-4)
    return (folder / "results.json").read_text(encoding="utf-8"), trace


@pytest.mark.slow
def test_a_killed_run_resumes_on_two_machines_as_if_nothing_had_happened(saved_model, tmp_path):
    """The two "machines" are two launches on the loopback address, each with local rank 0."""
    killed = start(*MODULE, saved_model, tmp_path / "resumed", 6)
    log = killed.communicate(timeout=300)[1]
    journals = tmp_path / "user-cache" / "lm_eval_tcr" / "journal"
    assert killed.returncode != 0
    assert [len(path.read_bytes().splitlines()) for path in journals.rglob("*.jsonl")] == [6], log

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 2"
    launch += f" --same_network --main_process_ip 127.0.0.1 --main_process_port {port}"
    machines = [
        start(*launch.split(), "--machine_rank", rank, *MODULE, saved_model, tmp_path / "resumed")
        for rank in (0, 1)
    ]
    try:
        logs = [machine.communicate(timeout=300)[1] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0], logs
    assert all("Resuming" in log for log in logs)
    assert list(journals.rglob("*.jsonl")) == []

    launched.run(saved_model, tmp_path / "whole")
    results, trace = outcome(tmp_path / "whole")
    assert json.loads(results)["tcr"]["responses"] == len(trace) == 15
    resumed = (tmp_path / "resumed" / "trace.jsonl").read_bytes().splitlines()
    assert [json.loads(line) for line in resumed] == trace
    assert outcome(tmp_path / "resumed")[0] == results


def test_a_line_cut_short_loses_only_itself_and_a_newer_format_is_refused(tmp_path):
    journal, response = Journal(tmp_path, "run"), Response("text", [1, 2], "eos")
    journal.add("whole", response)
    journal.add("cut", response)
    (path,) = journal.folder.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert Journal(tmp_path, "run").read() == {"whole": response}
    assert Journal(tmp_path, "other settings").read() == {}
    path.write_text('{"format": 2}\n', encoding="ascii")
    with pytest.raises(TcrError, match="format 2"):
        journal.read()


@pytest.mark.slow
def test_a_journal_that_the_user_named_is_kept_and_keyed_by_settings(saved_model, tmp_path, caplog):
    from tests.harness.test_model import run, texts

    journal = f"journal={tmp_path / 'kept'}"
    first = run(saved_model, journal)
    for other in ("tau=2", "seed=3", "scope=token"):
        run(saved_model, f"{journal},{other}")
    run(saved_model, journal, gen_kwargs="max_new_tokens=12,repetition_penalty=2")
    assert "Resuming" not in caplog.text
    again = run(saved_model, journal, batch_size=3)
    assert "Resuming: 3 of 3" in caplog.text
    assert (texts(again), again["config"]["tcr"]) == (texts(first), first["config"]["tcr"])
