import csv
import io
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.reporting import exports
from lm_eval_tcr.reporting.figures import of_runs, style
from lm_eval_tcr.reporting.sections import Table
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.reading import read_runs
from lm_eval_tcr.stats import Estimate
from tests.reporting.written_runs import failing, number_of, undrawn, with_wrong_sum, write_run

MARKUP = "\U0001f600 </script><img src=x onerror=alert(1)> $\\frac{ &amp; "


def report(*arguments):
    command = ["report", *map(str, arguments)]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, tasks = tmp_path_factory.mktemp("report"), ("objc_3", "objc_4")
    first = write_run(root / "<b>=$a_$", lambda d: f"{MARKUP}\n{failing(range(6))(d)}", tasks)
    second = write_run(root / "second", failing({0, 7}, hop=3), tasks)
    report(first, second, "--out", root / "page.html", "--export", root / "files")
    return root


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("the page is tested in Chromium, which is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Any script error, dialog or request for another file fails the test."""
    context, faults = browser.new_context(offline=True), []
    page = context.new_page()
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda asked: asked.url.endswith(".html") or faults.append(asked.url))
    yield page
    context.close()
    assert not faults


def matching(page, **choices):
    for name, label in choices.items():
        page.select_option(f"#{name}", label=label)
    page.wait_for_selector('#rows[aria-busy="false"]', state="attached")
    return int(page.inner_text("#count").split()[-2])


@pytest.mark.slow
def test_filters_and_pages(folder, page):
    page.goto((folder / "page.html").as_uri())
    assert matching(page) == 40
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)") == [True] * 4
    page.click("#next")
    matching(page)
    assert page.inner_text("article strong >> nth=0") == "objc_3/test/0/10"
    assert matching(page, task="objc_4") == 20
    assert matching(page, status="error") == 7
    assert matching(page, side="the right run", type="4 local calculation") == 2
    assert matching(page, change="answer broken") == 1
    assert page.locator("article .response").count() == 2
    assert matching(page, side="either run", change="chain fixed") == 5
    assert matching(page, left="second", right="none") == 2


@pytest.mark.slow
def test_the_error_is_marked_and_text_stays_text(folder, page):
    page.goto((folder / "page.html").as_uri())
    matching(page)
    (first,) = read_runs([folder / "<b>=$a_$"])
    sample = first.tasks["objc_3"].samples[0]
    left = page.locator("article .response").first
    assert left.locator("pre").text_content() == sample.text
    assert MARKUP in sample.text
    assert left.locator("mark").all_text_contents() == [sample.error.found]
    values = [sample.error.expected, sample.error.found]
    assert left.locator(".finding code").all_text_contents() == values
    assert page.locator("#rows img, main b").count() == 0
    assert page.inner_text("td >> nth=0") == "<b>=$a_$"


@pytest.mark.slow
@undrawn()
def test_interventions_come_from_the_trace_of_that_run(saved_model, tmp_path, page):
    def decode(name, tau):
        arguments = {"pretrained": saved_model, "heads": "0:1+2:0", "selector": "ranked"}
        arguments |= {"tau": tau, "trace": str(tmp_path / "trace.jsonl")}
        options = {"model_args": arguments, "gen_kwargs": {"max_gen_toks": 12}, "num_fewshot": 0}
        return write_run(tmp_path / name, model="tcr-hf", count=2, **options)

    report(decode("run", 0.0), "--out", tmp_path / "page.html")
    row = json.loads((tmp_path / "trace.jsonl").read_bytes().splitlines()[0])
    page.goto((tmp_path / "page.html").as_uri())
    matching(page)
    response, first = page.locator(".response").first, row["triggers"][0]
    response.locator("pre .trigger").first.click()
    cells = response.locator("tr.chosen td").all_text_contents()
    assert cells[0] == f"{first['entropy']:.2f}"
    assert [vote.split()[0] for vote in cells[1].split('", ')] == first["heads"] == ["0:1", "2:0"]
    assert response.locator("tr").count() == 1 + len(row["triggers"])
    decode("later", 99)
    assert "another run's" in report(tmp_path / "run", "--out", tmp_path / "page.html").stderr


@pytest.mark.slow
def test_exports(folder):
    files = folder / "files"
    for name in ("accuracy-objc", "error-types-objc", "hop-errors-objc"):
        assert (files / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (files / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    rows = list(csv.DictReader(io.StringIO((files / "accuracy.csv").read_text("utf-8"))))
    assert [float(row["value"]) for row in rows] == [70, 90, 70, 90]
    assert float(rows[0]["value low"]) == pytest.approx(48.1, abs=0.05)
    assert "70.0 (48.1 to 85.5)" in (files / "accuracy.md").read_text("utf-8")


@pytest.mark.slow
def test_a_second_export_replaces_the_first_and_spares_the_users_files(folder, tmp_path):
    files = shutil.copytree(folder / "files", tmp_path / "files")
    (files / "notes.csv").write_text("notes", "utf-8")
    of_two_runs = {path.name for path in files.glob("*-against-*")}
    with undrawn():
        result = report(folder / "second", "--out", tmp_path / "page.html", "--export", files)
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
