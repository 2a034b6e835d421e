"""The aligner's speed, in CPU time: python benchmarks/aligner.py [RESPONSES]"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from lm_eval_tcr.alignment import Reader, align
from lm_eval_tcr.problems import Problem, families, get_family

REPEATS = 3
LOOPS = ("9", " ", "*", "1. ", "no ", "1,000", "The answer is ", "2. Add 1: 1 + 1 = 2.\n")


def seconds(work: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return times


def align_all(problems: list[Problem]) -> None:
    for problem in problems:
        if align(problem, problem.solution).status != "correct":
            raise SystemExit(f"{problem.id} was misread")


def feed_tokens(problem: Problem) -> None:
    reader = Reader(problem)
    for at in range(0, len(problem.solution), 3):
        reader = reader.feed(problem.solution[at : at + 3])


def main(count: int) -> None:
    print(f"Seconds for {count} right responses: median (least to most) of {REPEATS} runs")
    for family in families().values():
        hops = min(50, family.max_hops)
        times = seconds(partial(align_all, [family.draw(hops, seed) for seed in range(count)]))
        spread = f"({min(times):.2f} to {max(times):.2f})"
        print(f"  {family.name}_{hops}: {statistics.median(times):.2f} {spread}")

    print("Microseconds a character, at a 50-hop response's length and at 10 times that")
    short, long = (get_family("moas").draw(hops, 0) for hops in (50, 500))

    def compare(label: str, work: Callable[[Problem], object]) -> None:
        costs = [min(seconds(partial(work, p))) / len(p.solution) * 1e6 for p in (short, long)]
        print(f"  {label}: {costs[0]:.2f}, {costs[1]:.2f}")

    def align_loop(loop: str, problem: Problem) -> None:
        align(problem, loop * (len(problem.solution) // len(loop)))

    compare("right response", lambda problem: align(problem, problem.solution))
    compare("the same, fed 3 characters at a time", feed_tokens)
    for loop in LOOPS:
        compare(f"a loop of {loop!r}", partial(align_loop, loop))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
