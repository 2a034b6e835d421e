"""A reproduction's figures, from cells whose right and wrong responses are known."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from lm_eval_tcr import stats
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.reproduction_view import write_report
from lm_eval_tcr.reporting.sections import Table, cell_text
from lm_eval_tcr.runs.cells import Cell
from lm_eval_tcr.runs.reproduction import compute_report
from lm_eval_tcr.storage.reproductions import CELL_FILE, LAYOUT_FILE, CellRecord, Layout
from tests.reporting.written_runs import failing, write_run

TASKS = ["objc_30", "objc_4"]
# For each cell: its problems, those that it gets wrong, and its seconds.
CELLS = {
    ("base", "objc_30", 0): (10, range(6), 10),
    ("base", "objc_4", 0): (20, range(4), 60),
    ("tcr", "objc_30", 0): (10, range(2), 20),
    ("tcr", "objc_30", 1): (10, range(4), 40),
    ("tcr", "objc_4", 0): (10, [0, 9], 70),
    ("rr", "objc_4", 0): (20, range(4), 90),
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("reproduction")
    for key, (count, wrong, seconds) in CELLS.items():
        cell = Cell(*key)
        write_run(cell.folder(out), failing(wrong), [cell.task], count=count, seed=cell.seed)
        record = {
            "problems": count,
            "data": "v1",
            "settings": {"rr": {"tau": 0.5}, "tcr": {"tau": 0.3}}.get(cell.method, {}),
            "time": {"responses": count, "wall": seconds, "processor": seconds / 2},
            "hit_at_1": None,
        }
        CellRecord(**cell._asdict() | record).write(cell.folder(out) / CELL_FILE)
    layout = {"model": "scripted", "protocol": "qwen2.5-7b", "split": "test", "data_seed": 0}
    layout |= {"guided": False, "generation": {"do_sample": True}, "prompt": "plain"}
    layout |= {"tasks": TASKS, "error_tasks": TASKS, "sweep_tasks": [], "other_tasks": []}
    layout |= {"departures": [], "searches": {}, "left_out": {}, "cells": {}}
    Layout(**layout).write(out / LAYOUT_FILE)
    return out


def test_tasks_weigh_the_same_and_a_problem_counts_once(out):
    report = compute_report(out).to_json()
    shares, changes = report["table_2"]["chain_correct"].values()
    assert shares["base"]["average"]["value"] == pytest.approx((0.4 + 0.8) / 2)
    pooled = shares["tcr"]["objc_30"]
    assert (pooled["value"], pooled["n"], pooled["responses"]) == (0.7, 10, 20)
    assert tuple(pooled["ci"]) == stats.wilson(0.7, 10)
    # In objc_4 only the ten problems that both have are compared.
    by_problem = [[0, 0, 0.5, 0.5, 1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0, 0, 0, 0, -1]]
    average = changes["tcr less base"]["average"]
    assert (average["value"], average["n"]) == (pytest.approx(0.25), 20)
    assert average["ci"] == pytest.approx(stats.average_interval(by_problem, paired=True))
    assert "average" not in shares["rr"] | changes["rr less base"]
    assert "warning: rr and tcr were run with different tau." in report["notices"]
    errors = report["table_4"]["objc_30"]
    assert [name[:5] for name in errors["key_types"]] == ["err_4"]
    assert (errors["key_share"]["value"], errors["key_share"]["n"]) == (1, 6)
    over_base = {name: cost["wall_over_base"] for name, cost in report["cost"].items()}
    assert over_base == {"base": 1, "rr": 4.5 / 3, "tcr": (3 + 7) / (1 + 3)}


@pytest.mark.parametrize(
    ("ours", "warned"),
    [
        ({"tau": 0.5, "scales_tau": 0.1, "scaled_families": "clf+objc"}, True),
        ({"tau": 0.5, "scales_tau": 0.1, "scaled_families": "clf"}, False),
        ({"tau": 0.3, "scales_tau": 0.5, "scaled_families": "objc"}, False),
        ({"tau": 0.1, "scaled_families": "objc"}, True),
    ],
)
def test_a_sham_that_triggers_elsewhere_than_ours_is_pointed_out(out, tmp_path, ours, warned):
    copy = shutil.copytree(out, tmp_path / "copy")
    for method, settings in (("sham", {"tau": 0.5}), ("ours", ours)):
        folder = Cell(method, "objc_4", 0).folder(copy)
        shutil.copytree(Cell("rr", "objc_4", 0).folder(copy), folder)
        record = CellRecord.read(folder / CELL_FILE)
        record.model_copy(update={"method": method, "settings": settings}).write(folder / CELL_FILE)
    caveats = [text for text in compute_report(copy).caveats if "ours less sham" in text]
    assert ["a tau of 0.5 where ours has 0.1" in text for text in caveats] == [True] * warned


def test_the_papers_values_stand_apart_and_only_beside_the_same_task(out):
    sections = write_report(compute_report(out), out)
    tables = {b.name: b for s in sections for b in s.blocks if isinstance(b, Table)}
    rows = [[*map(cell_text, row)] for row in tables["table-2-exact_match_valid"].rows]
    assert rows[0][:3] == ["base", "measured here", "40.0 (16.8 to 68.7)"]
    assert rows[1] == ["base", "THE PAPER", "52.0", "-", "-"]
    assert "source" not in tables["table-2-chain_correct"].header
    stored = json.loads((out / "report.json").read_bytes())
    assert stored["format"] == 1
    column = tables["cost"].header.index("CPU")
    assert tables["cost"].rows[0][column] == stored["cost"]["base"]["processor"] == 1


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("{", "is damaged. Delete it"),
        ('{"format": 1, "method": "rr"}', "is damaged. Delete it"),
        ('{"format": 2}', "has format 2, and this release reads 1. Upgrade"),
    ],
)
def test_a_record_that_cannot_be_read_says_what_to_do(tmp_path, content, advice):
    (tmp_path / CELL_FILE).write_text(content, encoding="ascii")
    with pytest.raises(TcrError, match=advice):
        CellRecord.read(tmp_path / CELL_FILE)


@pytest.mark.slow
def test_the_report_alone_imports_no_model_code(out):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "lm_eval_tcr",
        "reproduce",
        "m",
        "--report",
    ]
    done = subprocess.run([*command, "--out", out], capture_output=True, check=True)
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"Table 2" in done.stdout and b"scipy" in imported
    assert not imported & {b"torch", b"lm_eval", b"transformers"}


def test_the_average_of_one_task_has_the_usual_paired_interval():
    changes = [1, 1, 0, -1, 0.5, 0, 0]
    assert stats.average_interval([changes], True) == pytest.approx(stats.paired_interval(changes))


@pytest.mark.parametrize("seeds", [1, 3])
def test_the_interval_of_an_average_covers_the_truth(seeds):
    """Some problems are easier than others under every seed, so responses are not independent."""
    rng, draws, covered = np.random.default_rng(0), 1000, np.zeros(2)
    tasks = [(30, 0.2, 0.1), (100, 0.5, 0.0), (60, 0.7, 0.25), (30, 0.05, 0.05)]
    for _ in range(draws):
        shares, changes = [], []
        for count, accuracy, mended in tasks:
            ease = rng.beta(accuracy, 1 - accuracy, count)
            before = rng.binomial(seeds, ease) / seeds
            shares.append(before)
            changes.append(rng.binomial(seeds, ease + mended * (1 - ease)) / seeds - before)
        truths = np.mean([(accuracy, mended * (1 - accuracy)) for _, accuracy, mended in tasks], 0)
        ends = stats.average_interval(shares, False), stats.average_interval(changes, True)
        covered += [low <= truth <= high for truth, (low, high) in zip(truths, ends, strict=True)]
    assert all(0.935 <= share <= 0.99 for share in covered / draws)
