"""Times the report's page in headless Chromium, on scripted responses with planted errors.

    python -m benchmarks.report 3000 30000

Run it from the repository's root on an idle machine. It prints a row for each number of
transcripts, which are split between two runs of the paper's five ObjC tasks.
"""

import argparse
import json
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from benchmarks.subject import timed
from lm_eval_tcr.cli.report import command
from tests.reporting.written_runs import with_wrong_sum, write_run

TASKS = [f"objc_{hops}" for hops in (10, 20, 30, 40, 50)]
OPENINGS = 5
_DRAWN = '#rows[aria-busy="false"]'


def scripted(run: str, doc: dict[str, Any]) -> str:
    hop = random.Random(run + doc["id"]).randint(1, 80)
    return with_wrong_sum(doc, hop) if hop <= doc["hops"] else doc["solution"]


def time_page(path: Path) -> dict[str, list[float]]:
    """Seconds until the first transcripts are drawn, and until those of another filter are."""
    times: dict[str, list[float]] = {"open": [], "filter": []}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(OPENINGS):
            page = browser.new_page()
            actions: dict[str, Any] = {
                "open": partial(page.goto, path.as_uri()),
                "filter": partial(page.select_option, "#change", "chain fixed"),
            }
            for name, action in actions.items():
                seconds = timed(action)[0] + timed(partial(page.wait_for_selector, _DRAWN))[0]
                times[name].append(round(seconds, 3))
            page.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcripts", type=int, nargs="+")
    for count in parser.parse_args().transcripts:
        with tempfile.TemporaryDirectory() as folder:
            each, page = count // (2 * len(TASKS)), Path(folder, "report.html")
            runs = [
                write_run(Path(folder, run), partial(scripted, run), TASKS, count=each)
                for run in "ab"
            ]
            seconds, _ = timed(partial(command, runs, page))
            row = {"transcripts": count, "write": seconds, "bytes": page.stat().st_size}
            print(json.dumps(row | time_page(page)), flush=True)


if __name__ == "__main__":
    main()
