import csv
import io
import shutil
from itertools import pairwise

import pytest

from lm_eval_tcr import TcrError
from lm_eval_tcr.reporting import exports
from lm_eval_tcr.reporting.figures import of_runs, style
from lm_eval_tcr.reporting.run_view import run_sections
from lm_eval_tcr.reporting.sections import Finding, Table
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.reading import read_runs
from lm_eval_tcr.stats import Estimate
from tests.reporting.written_runs import (
    number_of,
    report,
    undrawn,
    with_wrong_sum,
    write_run,
)


@pytest.mark.slow
def test_exports(two_runs):
    files = two_runs / "files"
    for name in ("accuracy-objc", "error-types-objc", "hop-errors-objc"):
        assert (files / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (files / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    rows = list(csv.DictReader(io.StringIO((files / "accuracy.csv").read_text("utf-8"))))
    assert [float(row["value"]) for row in rows] == [70, 90, 70, 90]
    assert [row["hops"] for row in rows] == ["3", "3", "4", "4"]
    assert float(rows[0]["value low"]) == pytest.approx(48.1, abs=0.05)
    assert "70.0 (48.1 to 85.5)" in (files / "accuracy.md").read_text("utf-8")


@pytest.mark.slow
def test_a_second_export_replaces_the_first_and_spares_the_users_files(two_runs, tmp_path):
    files = shutil.copytree(two_runs / "files", tmp_path / "files")
    (files / "notes.csv").write_text("notes", "utf-8")
    of_two_runs = {path.name for path in files.glob("*-against-*")}
    with undrawn():
        result = report(two_runs / "second", "--out", tmp_path / "page.html", "--export", files)
    assert of_two_runs
    assert not of_two_runs & {path.name for path in files.iterdir()}
    assert (files / "notes.csv").read_text("utf-8") == "notes"
    assert "not this report's, such as notes.csv" in result.stderr


@pytest.mark.parametrize("option", ["--out", "--export"])
def test_where_output_goes_is_checked_before_a_run_is_read(tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(TcrError, match=f"{option} .* can't be written"):
        report("no-such-run", option, "file/page.html")


def test_cells_stay_text_in_each_format():
    table = Table("t", "c", ["a_b", "x"], [["=1+1 | <i> & 5% \\x\n#", Estimate(-0.25, (-0.5, 0))]])
    assert exports.as_csv(table).splitlines()[1] == "'=1+1 | <i> & 5% \\x #,-25,-50,0"
    assert r"| =1+1 \| \<i\> \& 5% \\x # | -25.0 (-50.0 to 0.0) |" in exports.as_markdown(table)
    assert r"a\_b & x \\" in exports.as_latex(table)
    assert r"\textgreater{} \& 5\% \textbackslash{}x \# & -25.0" in exports.as_latex(table)


def test_the_error_rate_counts_only_chains_that_reach_a_hop(tmp_path):
    def answer(doc):
        solution = doc["solution"]
        start, _, end = solution.rpartition(doc["answer"])
        two_hops = solution[: solution.index("\n4.") + 1]
        return {
            0: with_wrong_sum(doc, 2),
            1: with_wrong_sum(doc, 2),
            2: with_wrong_sum(doc, 3),
            3: f"{start}9{doc['answer']}{end}",
            4: two_hops,
            5: two_hops + "4. Nothing else matters, I think.",
            6: "No idea.",
        }.get(number_of(doc), solution)

    (run,) = read_runs([write_run(tmp_path, answer, count=10)])
    rates = estimates.error_rates(run.tasks["objc_3"])
    counts = {hop: (round(rate.value * count), count) for hop, (rate, count) in rates.items()}
    assert counts == {1: (0, 9), 2: (2, 9), 3: (1, 5), 4: (1, 4)}
    shares = estimates.error_shares(run.tasks["objc_3"])
    assert (len(shares), estimates.key_types(shares)) == (2, ["err_4_local_calculation"])


def test_the_last_survivors_do_not_make_a_steady_rate_climb():
    reached = [100, 88, 77, 68, 60, 53, 46, 41, 36, 32, 28, 25, 22, 19, 17, 15, 13, 11, 10, 9, 8]
    reached += [7, 6, 5, 5, 4, 4, 3, 3, 2, 2, 2, 2, 1, 1, 1, 1, 0]
    rates = {h: (Estimate(1 - b / a), a) for h, (a, b) in enumerate(pairwise(reached), 1)}
    pooled = estimates.pooled_rates(rates, hops=50)
    assert rates[37][0].value == 1
    assert [hop for hops, _ in pooled for hop in hops] == list(rates)
    assert all(r.value < 0.2 and r.interval[0] < 0.12 < r.interval[1] for _, r in pooled)


def test_points_stand_at_their_hop_counts_and_ticks_stand_apart():
    counts = [2, 3, 4, 5, 6, 7, 8, 10, 20, 40, 50]
    figure, (axes,) = style.panels(1, size=(3, 3))
    lines = {name: dict.fromkeys(counts, Estimate(0.5, (0.4, 0.6))) for name in "abcdef"}
    style.shares_against_hops(axes, "", counts, lines)
    figure.draw_without_rendering()
    assert {hops for line in axes.lines for hops in line.get_xdata()} == set(counts)
    boxes = [tick.get_window_extent() for tick in axes.get_xticklabels()]
    assert len(boxes) > 4
    assert all(right.x0 - left.x1 > 5 for left, right in pairwise(boxes))


@pytest.mark.slow
def test_the_page_opens_with_the_answer(two_runs):
    second, first = read_runs([two_runs / "second", two_runs / "<b>=$a_$"])
    first.name = "first"

    def opening(*runs):
        blocks = run_sections(list(runs), None, False)[0].blocks
        return [block.text for block in blocks if isinstance(block, Finding)]

    horizon, verdict, error = opening(first, second)
    assert "The horizon of second is above 4 hops in objc." in horizon
    assert verdict.startswith(
        'Over all 2 tasks, second is better than first: "whole chain right" goes from 70.0% to 90.0'
    )
    assert error.startswith("The leading error of first is local calculation in objc, with 100%")
    assert "did worse; second made no clear difference" in opening(second, first, first, second)[1]


def test_runs_that_cannot_be_compared_are_still_shown(tmp_path):
    first, other = write_run(tmp_path / "first"), write_run(tmp_path / "other", num_fewshot=1)
    with undrawn():
        result = report(first, other, "--out", tmp_path / "page.html")
    assert "prompts differ" in result.stderr
    assert "prompts differ" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(TcrError, match="must name an HTML file"):
        report(other, "--out", tmp_path / "results.json")


def test_one_function_and_one_line_put_a_figure_on_the_page_and_in_the_export(
    tmp_path, monkeypatch
):
    def lengths(family):
        figure, (axes,) = style.panels(1)
        axes.hist([len(sample.text) for sample in family.by_hops(family.runs[0])[3].samples])
        return figure

    line = of_runs.FamilyFigure(lengths, "lengths", "Lengths", "characters of a response.")
    monkeypatch.setattr("lm_eval_tcr.reporting.run_view.FIGURES", [line])
    report(write_run(tmp_path / "run"), "--out", tmp_path / "page.html", "--export", tmp_path)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.index("<h2>Lengths</h2>") < page.index('alt="objc: characters of a response."')
    assert (tmp_path / "lengths-objc.png").read_bytes().startswith(b"\x89PNG")
