"""`tcr generate`: a task's problems as JSONL."""

import json
import sys
from typing import Annotated

import typer

from lm_eval_tcr.errors import TcrError


def command(
    task: Annotated[
        str, typer.Argument(help="A family and a hop count, or a family for all its splits.")
    ],
    limit: Annotated[int, typer.Option(help="How many problems of each task.")] = 100,
    seed: Annotated[int, typer.Option(help="As data_seed in lm_eval.")] = 0,
    split: Annotated[str, typer.Option(help="test, train, validation or demo.")] = "test",
) -> None:
    """Write problems with their worked solutions, one JSON object a line."""
    from lm_eval_tcr.problems import get_family, parse_task

    if limit < 1:
        raise TcrError(f"--limit must be 1 or more, not {limit}")
    if task.rpartition("_")[2].lstrip("-").isdigit():
        family, hops = parse_task(task)
        hop_counts: tuple[int, ...] = (hops,)
    else:
        family = get_family(task)
        hop_counts = family.hop_counts
    advice = "; use --split train for training data" if split == "test" else ""
    for hops in hop_counts:
        written = 0
        for problem in family.stream(hops, limit, split, seed):
            print(json.dumps(problem.row()))
            written += 1
        print(
            f"Wrote {written} of {family.name}_{hops} from the {split} split{advice}.",
            file=sys.stderr,
        )
