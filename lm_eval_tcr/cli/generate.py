"""`tcr generate`: a task's problems as JSONL."""

import json
import sys
from typing import Annotated

import typer

from lm_eval_tcr.errors import TcrError


def command(
    task: Annotated[
        str,
        typer.Argument(help="Such as moas_10, a family for all its splits, or tcr_paper."),
    ],
    limit: Annotated[int, typer.Option(help="How many problems of each task.")] = 100,
    seed: Annotated[int, typer.Option(help="As data_seed in lm_eval.")] = 0,
    split: Annotated[str, typer.Option(help="test, train, validation or demo.")] = "test",
) -> None:
    """Write problems with their worked solutions, one JSON object a line."""
    from lm_eval_tcr.problems import get_family, parse_task
    from lm_eval_tcr.problems.discovery import paper_tasks, tasks_in_range
    from lm_eval_tcr.problems.loading import PAPER_TAG

    if limit < 1:
        raise TcrError(f"--limit must be 1 or more, not {limit}")
    if seed < 0:
        raise TcrError(f"--seed must be 0 or more, not {seed}")
    if task == PAPER_TAG:
        names = paper_tasks()
    elif task.rpartition("_")[2].replace("..", "").lstrip("-").isdigit():
        names = tasks_in_range(task) or [task]
    else:
        names = [f"{task}_{hops}" for hops in get_family(task).hop_counts]
    advice = "; use --split train for training data" if split == "test" else ""
    for family, hops in map(parse_task, names):
        written = 0
        for problem in family.stream(hops, limit, split, seed):
            print(json.dumps(problem.row()))
            written += 1
        sys.stdout.flush()  # A full disk must show before the count does.
        print(
            f"Wrote {written} of {family.name}_{hops} from the {split} split{advice}.",
            file=sys.stderr,
        )
