"""Puts focus beside its controls, on the same problems. See docs/results.md.

    python -m benchmarks.focus --out DIR

Gold solutions stand in for decoding: one teacher-forced pass finds every wrong value. All work is
kept in DIR, so a run resumes, and methods, tasks and problems can be added.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from benchmarks.focus_controls import METHODS, Likeliest, Study
from lm_eval_tcr.analysis.collecting import gold_errors
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.cli.model_options import load_plain_model
from lm_eval_tcr.harness.model import DEFAULT_MODEL
from lm_eval_tcr.pipelines import cards
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Problem, parse_task
from lm_eval_tcr.stats import Estimate, student, wilson
from lm_eval_tcr.training.focus import curriculum


def wrong_values(
    study: Study, method: str, tasks: dict[str, list[Problem]]
) -> dict[str, list[int]]:
    """For each task, how many each of its solutions has."""

    def count(likeliest: Callable[[], Likeliest], problem: Problem) -> int:
        return len(gold_errors(study.prompted, problem, likeliest()(problem)))

    counting = partial(count, cache(partial(METHODS[method], study)))
    return {
        task: study.work.compute_all(
            f"{method} on {task}",
            {f"{method}-{study.rate}/{p.id}": partial(counting, p) for p in problems},
            int,
        )
        for task, problems in tasks.items()
    }


def table(results: dict[str, dict[str, list[int]]]) -> str:
    rows = []
    for method, by_task in results.items():
        for task, counts in by_task.items():
            right = counts.count(0) / len(counts)
            wrong = Estimate(fmean(counts), student(counts), scale=1)
            rows.append(
                [task, method, len(counts), wrong, Estimate(right, wilson(right, len(counts)))]
            )
    header = ["task", "method", "n", "wrong values in a solution", "right chains in %"]
    return cards.table(header, sorted(rows, key=lambda row: str(row[0])))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--train", nargs="+", default=["parity_nl_30", "parity_nl_12"])
    parser.add_argument("--train-problems", type=int, default=60, help="for each of --train")
    parser.add_argument("--tasks", nargs="+", default=["parity_nl_10", "parity_nl_50"])
    parser.add_argument("--problems", type=int, default=20, help="for each of --tasks")
    parser.add_argument("--split", default="test")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--rate", type=float, default=1.0, help="a factor for the controls' rates")
    parser.add_argument("--scores", type=Path, help="a file for each solution's wrong values")
    options = parser.parse_args(arguments)
    loaded, _ = load_plain_model(options.model, "")
    # The controls that train are scored by their raw logits, so all the methods are.
    greedy = {"do_sample": False, "repetition_penalty": 1.0}
    prompted = PromptedModel(loaded.model, loaded.tokenizer, gen_kwargs=greedy)
    work = StageRunner(options.out, "focus-controls")
    work.check_out()
    trained_on = {"train": options.train, "train_problems": options.train_problems}
    work.start_or_resume(trained_on | prompted.identity(), loaded.model)
    batches = [[problem] for problem in curriculum(options.train, options.train_problems, 0)]
    study = Study(prompted, work, batches, options.rate)
    tasks = {
        task: family.problems(hops, options.problems, options.split)
        for task in options.tasks
        for family, hops in [parse_task(task)]
    }
    results = {method: wrong_values(study, method, tasks) for method in options.methods}
    print(table(results))
    if options.scores:
        lines = (json.dumps({"method": method, **counts}) for method, counts in results.items())
        options.scores.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
