"""Times tcr-hf beside its peers, in float32, with start-up left out. See docs/performance.md.

    python -m benchmarks.decoding --quick
    python -m benchmarks.decoding --out results.jsonl --dola-python OLD_ENV/bin/python

Run it from the repository's root on an idle machine. Rows already in --out are not run again. The
full run takes hours on two cores. OLD_ENV holds transformers 4.55.4. The vote uses the ranked heads
in `HEADS`, with tau=0.3.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import comparisons
from benchmarks.loaded_model import LoadedModel

TASKS = ("objc_10", "parity_nl_20")
HEADS = {"135M": "14:3+0:8+28:2", "360M": "15:14+22:11+12:5"}


def plan(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    @cache
    def loaded(size: str) -> LoadedModel:
        return LoadedModel(f"HuggingFaceTB/SmolLM2-{size}-Instruct", HEADS[size], options.device)

    def row(size: str, compare: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        return compare(loaded(size), *args)

    quick = options.quick
    count = options.problems or (4 if quick else 32)
    for size in ["135M"] if quick else HEADS:
        for task in ["objc_3"] if quick else TASKS:
            peers = (task, count, task.startswith("objc"), options.llama_server)
            for run in range(1, 1 + (1 if quick else options.repeats)):
                yield f"hf {size} {task}, {run}", partial(row, size, comparisons.with_peers, *peers)
        task = "parity_nl_2" if quick else "parity_nl_20"
        yield (
            f"rereading {size} {task}",
            partial(row, size, comparisons.with_rereading, task, options.rereads),
        )
        hops = (2, 8) if quick else (10, 100)
        yield f"scaling {size}", partial(row, size, comparisons.scaling, "parity_nl", hops)
        for task in (["objc_3"] if quick else TASKS) if options.dola_python else ():
            arguments = (task, count, options.dola_problems or count, options.dola_python)
            yield f"dola {size} {task}", partial(row, size, comparisons.with_old_dola, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few short problems, 135M only")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names start so")
    parser.add_argument("--out", type=Path, help="a JSONL file to append to and resume from")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dola-python", help="a Python that has transformers 4.55.4")
    parser.add_argument("--problems", type=int, help="of each task; 32, or 4 with --quick")
    parser.add_argument("--dola-problems", type=int, help="those that DoLa's peer runs; all")
    parser.add_argument("--llama-server", help="that program, built for this machine")
    parser.add_argument("--repeats", type=int, default=3, help="of the rows named hf")
    parser.add_argument("--once", action="store_const", const=1, dest="repeats", help="one repeat")
    parser.add_argument("--rereads", type=int, default=16, help="triggers to time the peer on")
    options = parser.parse_args()
    saved = options.out.read_text("utf-8") if options.out and options.out.exists() else ""
    done = {json.loads(line)["name"]: line for line in saved.splitlines()}
    rows = dict(plan(options))
    ratios: dict[str, list[float]] = defaultdict(list)
    for name in [name for start in options.only for name in rows if name.startswith(start)]:
        if name not in done:
            done[name] = json.dumps({"name": name} | rows[name]())
            if options.out:
                with options.out.open("a", encoding="utf-8") as file:
                    file.write(done[name] + "\n")
        print(done[name], flush=True)
        for what, ratio in json.loads(done[name]).get("ratios", {}).items():
            ratios[f"{name.partition(',')[0]}, {what}"].append(ratio)
    for what, runs in ratios.items():
        print(f"{what}: {median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f}, n={len(runs)})")


if __name__ == "__main__":
    main()
