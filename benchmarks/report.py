"""Times the report's page in headless Chromium, on scripted responses with planted errors.

    python -m benchmarks.report

Run it from the repository's root on an idle machine. It makes 3,000 transcripts, in two runs of the
paper's five ObjC tasks. The second page holds each of them ten times, which spares scoring 30,000.
A real page takes longer to write with more responses, since all are aligned again.
"""

import json
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

from benchmarks.timing import timed
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.run_view import run_sections
from lm_eval_tcr.reporting.sections import Section
from lm_eval_tcr.reporting.transcripts import Transcripts, transcripts_of
from lm_eval_tcr.runs.reading import read_runs
from tests.reporting.written_runs import with_wrong_sum, write_run

TASKS = [f"objc_{hops}" for hops in (10, 20, 30, 40, 50)]
TRANSCRIPTS, COPIES, OPENINGS = 3000, 10, 5
_DRAWN = '#rows[aria-busy="false"]'


def scripted(run: str, doc: dict[str, Any]) -> str:
    hop = random.Random(run + doc["id"]).randint(1, 80)
    return with_wrong_sum(doc, hop) if hop <= doc["hops"] else doc["solution"]


def build_report(paths: list[Path]) -> tuple[list[Section], Transcripts]:
    runs = read_runs(paths)
    return run_sections(runs, None, any_prompt=False), transcripts_of(runs, None)


def search(page: Page, text: str) -> None:
    page.fill("#search", text)
    page.press("#search", "Enter")


def time_page(path: Path) -> dict[str, list[float]]:
    """Seconds until the first transcripts are drawn, and then those of a search and a filter."""
    times: dict[str, list[float]] = {"open": [], "search": [], "filter": []}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(OPENINGS):
            page = browser.new_page()
            actions: dict[str, Any] = {
                "open": partial(page.goto, path.as_uri()),
                "search": partial(search, page, "= 913"),
                "filter": partial(page.select_option, "#change", "chain fixed"),
            }
            for name, action in actions.items():
                drawn = partial(page.wait_for_selector, _DRAWN, state="attached")
                seconds = timed(action)[0] + timed(drawn)[0]
                times[name].append(round(seconds, 3))
            page.close()
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        each, page = TRANSCRIPTS // (2 * len(TASKS)), Path(folder, "report.html")
        paths = [
            write_run(Path(folder, run), partial(scripted, run), TASKS, count=each) for run in "ab"
        ]
        reading, (sections, transcripts) = timed(partial(build_report, paths))
        writing, _ = timed(partial(write_page, page, sections, transcripts))
        row = {"transcripts": TRANSCRIPTS, "write": reading + writing, "bytes": page.stat().st_size}
        print(json.dumps(row | time_page(page)), flush=True)
        # A chunk is compressed alone, so copies are as large as new transcripts would be.
        copies = {"rows": transcripts.rows * COPIES, "chunks": transcripts.chunks * COPIES}
        write_page(page, sections, transcripts.model_copy(update=copies))
        row = {"transcripts": TRANSCRIPTS * COPIES, "bytes": page.stat().st_size}
        print(json.dumps(row | time_page(page)))


if __name__ == "__main__":
    main()
