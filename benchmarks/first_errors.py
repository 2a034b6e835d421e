"""The aligner against labelled responses in any wording.

    python benchmarks/first_errors.py FILE [--half tuning|held-out] [--scores OUT]

Each line of the file has `task`, `question`, `response`, `target` and a `label`: right, error or
no_working. An error has `first_error`, with the `start` and `end` of the wrong value. A hash of the
response puts each line in one half. docs/errors.md has the figures of the held-out half.
"""

import argparse
import hashlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

from lm_eval_tcr import stats
from lm_eval_tcr.runs.judging import Response, RowParser, Verdict, judge
from lm_eval_tcr.storage.records import Place, Record

HALVES = ("tuning", "held-out")
MEASURES = (
    ("first errors found at the labelled value", "error", "at_label"),
    ("right chains confirmed", "right", "correct"),
    ("right chains given an error", "right", "error"),
    ("responses with no working left off_template", "no_working", "off_template"),
)


def scored(row: dict[str, Any], parser: RowParser, path: Path) -> dict[str, Any]:
    response = parser.parse(Record(Place(path, 0), row))
    assert isinstance(response, Response), response
    judge(response)  # The first call for a family also loads it.
    start = time.process_time()
    verdict = judge(response)
    seconds = time.process_time() - start
    assert isinstance(verdict, Verdict), verdict
    error, label = verdict.error, row.get("first_error") or {}
    at_label = error and (error.start, error.end) == (label.get("start"), label.get("end"))
    outcome = "at_label" if at_label else verdict.status
    return {"task": row["task"], "label": row["label"], "outcome": outcome, "seconds": seconds}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("file", type=Path)
    arguments.add_argument("--half", choices=HALVES, default="held-out")
    arguments.add_argument("--scores", type=Path, help="a file for each response's outcome")
    options = arguments.parse_args()
    results: list[dict[str, Any]] = []
    parser = RowParser()
    for line in options.file.read_bytes().splitlines():
        row = json.loads(line)
        digest = hashlib.sha256(row["response"].encode()).digest()
        if HALVES[digest[0] % 2] == options.half:
            results.append({"sha256": digest.hex()[:12]} | scored(row, parser, options.file))
    for title, label, outcome in MEASURES:
        if outcomes := [result["outcome"] for result in results if result["label"] == label]:
            count, total = outcomes.count(outcome), len(outcomes)
            low, high = stats.wilson(count / total, total)
            print(f"{title}: {count} of {total}, {count / total:.1%} ({low:.1%} to {high:.1%})")
    times = [1000 * result.pop("seconds") for result in results]
    print(f"time for a response: median {statistics.median(times):.1f} ms, most {max(times):.1f}")
    if options.scores:
        options.scores.write_text("".join(json.dumps(r) + "\n" for r in results), "utf-8")


if __name__ == "__main__":
    main()
