"""The report's page, in a browser."""

import base64
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from lm_eval_tcr.runs.reading import read_runs
from tests.reporting.written_runs import (
    MARKUP,
    add_trace,
    number_of,
    only,
    report,
    undrawn,
    with_wrong_sum,
    write_run,
)

pytestmark = pytest.mark.slow
# The least contrast of any text against what lies behind it, as WCAG defines it.
LEAST_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.endsWith(", 0)") && colour.startsWith("rgba") ? behind(node.parentNode) : colour;
  };
  return Math.min(...[...document.querySelectorAll("nav *, section *:not(:disabled, option)")]
    .filter((node) => [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""
IS_IN_ITS_PANE = """(node) => {
  const [box, pane] = [node, node.closest("pre")].map((each) => each.getBoundingClientRect());
  return box.top >= pane.top && box.bottom <= pane.bottom;
}"""


def trigger_at(text, offset, before):
    fields = {"position": 0, "entropy": 1.5, "heads": ["0:1"], "vote_ids": [1], "before_id": 0}
    return (
        fields
        | {"offset": offset, "before": before, "after_id": 1}
        | {"after": text[offset], "votes": [text[offset]]}
    )


@pytest.fixture(scope="module")
def long_runs(tmp_path_factory):
    """`plain` has two seeds, and no opening. `traced` goes wrong later, at a token it changed."""

    def plain(doc):
        if doc["task"] == "clf_3":
            return " \n" if number_of(doc) else doc["solution"]
        free = "I add 3 + 4 = 8. Then 8 + 2 = 10.\nSo the answer is 10."
        return free if number_of(doc) else with_wrong_sum(doc, 25).partition("\n")[2]

    root, tasks = tmp_path_factory.mktemp("long"), ("objc_50", "clf_3")
    for seed in (0, 1):
        write_run(root / "plain", plain, tasks, count=2, seed=seed)
    traced = write_run(root / "traced", lambda doc: with_wrong_sum(doc, 45), tasks[:1], count=2)
    lines = []
    for row in map(json.loads, only(traced, "samples_*").read_bytes().splitlines()):
        text, solution = row["resps"][0][0], row["doc"]["solution"]
        wrong = next(n for n, (a, b) in enumerate(zip(text, solution, strict=False)) if a != b)
        use = {"triggers": [trigger_at(text, 0, "A"), trigger_at(text, wrong, "1")]}
        if number_of(row["doc"]):
            use = {"focus": {"tokens": 7, "stood_aside": "the text left the template"}}
        line = {"task": "objc_50", "doc_hash": row["doc_hash"], "text": text, "stop_reason": "eos"}
        lines.append(line | use)
    add_trace(traced, lines)
    with undrawn():
        report(root / "plain", traced, "--out", root / "page.html")
    return (root / "page.html").as_uri()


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
    return int(page.inner_text("#count").split()[0])


def test_filters_and_pages(two_runs, page):
    page.goto((two_runs / "page.html").as_uri())
    assert matching(page) == 40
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


def test_the_error_is_marked_and_text_stays_text(two_runs, page):
    page.goto((two_runs / "page.html").as_uri())
    matching(page)
    (first,) = read_runs([two_runs / "<b>=$a_$"])
    sample = first.tasks["objc_3"].samples[0]
    left = page.locator("article .response").first
    assert left.locator("pre").text_content() == sample.text
    assert MARKUP in sample.text
    assert left.locator("mark").all_text_contents() == [sample.error.found]
    values = [sample.error.expected, sample.error.found]
    assert left.locator(".finding code").all_text_contents() == values
    assert page.locator("#rows img, main b").count() == 0
    assert page.inner_text("#runs td >> nth=0") == "<b>=$a_$"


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


def test_an_address_survives_reload_and_back(two_runs, page):
    page.goto((two_runs / "page.html").as_uri())
    assert (matching(page, task="objc_4"), matching(page, change="chain broken")) == (20, 1)
    page.reload()
    assert (matching(page), page.input_value("#change")) == (1, "chain broken")
    page.goto("about:blank")
    page.go_back()
    assert (matching(page), page.input_value("#change")) == (1, "chain broken")
    page.click("article a")
    expect(page.locator("#change")).to_have_value("")
    page.reload()
    assert (matching(page), page.inner_text("article a")) == (1, "objc_4/test/0/7")
    expect(page.locator("article")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#change")).to_have_value("chain broken")
    page.go_back()
    expect(page.locator("#count")).to_have_text("20 matching")
    assert (page.input_value("#change"), page.input_value("#task")) == ("", "objc_4")
    page.click("text=Examples")
    expect(page.locator("#count")).to_have_text("12 matching")
    page.goto((two_runs / "page.html").as_uri() + "#transcripts?left=gone&task=gone&page=x")
    expect(page.locator("#count")).to_have_text("0 matching")
    assert page.input_value("#task") == "gone"


def test_a_search_takes_text_as_it_is(two_runs, page):
    def found(text):
        page.fill("#search", text)
        page.press("#search", "Enter")
        return matching(page)

    page.goto((two_runs / "page.html").as_uri())
    assert [found(text) for text in ("objc_3/test/0/1", ".*", "(1)> $\\FRAC{")] == [11, 0, 40]
    page.reload()
    assert matching(page) == 40
    assert page.evaluate("[...CSS.highlights.get('found')].map(String)") == ["(1)> $\\frac{"] * 10
    assert matching(page, left="second", right="none") == 0


@pytest.mark.parametrize("width", [1280, 390])
def test_both_panes_show_the_step_that_matters(long_runs, page, width):
    def steps():
        lines = page.locator("article .step").all()
        assert all(line.evaluate(IS_IN_ITS_PANE) for line in lines)
        return [line.inner_text().split(".")[0] for line in lines]

    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{long_runs}#transcripts?id=objc_50/test/0/0&response=1")
    matching(page)
    assert steps() == ["26", "26"]
    page.click("text=Interventions")
    page.click("article tr >> nth=2")
    assert steps() == ["46", "46"]
    expect(page.locator("mark .trigger.chosen")).to_be_in_viewport()
    page.click("article .finding button >> nth=0")
    assert steps() == ["26", "26"]


def test_text_can_be_read_in_light_and_dark(long_runs, page):
    page.goto(long_runs)
    matching(page)
    assert page.locator("mark .trigger.changed").count() == 1
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
    assert len(backgrounds) == 2


def test_each_kind_of_response_is_explained(long_runs, page):
    page.goto(long_runs)
    assert matching(page, task="clf", status="incomplete") == 2
    assert page.inner_text("#count") == "2 matching, in 1 problem"
    assert 'two counts of "fixed"' in page.inner_text("#transcripts")
    assert page.inner_text(".question >> nth=0").startswith("Given a list")
    assert "def min_operations" in page.text_content("article details >> nth=0")
    assert "The response is empty." in page.inner_text("article >> nth=0")
    assert matching(page, task="all", status="any", reader="claims") == 2
    free, focused = page.locator("article").first.locator(".response").all_inner_texts()
    assert "Read by its claims" in free
    assert page.locator("article").first.locator(".step").count() == 1  # It has no step 46.
    assert "Read by the template" in focused
    assert "Focus acted on 7 tokens, and stood aside because the text left" in focused
    assert "Focus stood aside in 1 of the 2 responses of traced" in page.inner_text("#summary")


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_figures_keep_their_text_readable(two_runs, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((two_runs / "page.html").as_uri())
    figures = page.eval_on_selector_all(
        "img",
        """(all) => Promise.all(all.map(async (image) => {
          image.loading = "eager";
          await image.decode();
          return [image.currentSrc, image.width];
        }))""",
    )
    assert len(figures) == 5
    for address, pixels in figures:
        svg = base64.b64decode(address.partition(",")[2]).decode()
        scale = pixels / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        assert scale * min(map(float, re.findall(r"font[^;]*?([\d.]+)px", svg))) >= 10
    assert page.evaluate("document.documentElement.scrollWidth") <= width
