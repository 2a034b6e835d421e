"""Times the exact and the screened head scan against one full pass for each head and site.

    python -m benchmarks.scans --quick
    python -m benchmarks.scans --tasks objc_4 moas_4 parity_nl_4 llc_4

Run it from the repository's root on an idle machine. It prints a row for each task. The peer is
timed on 20 sampled heads, where its probabilities are also compared with the exact scan's.
"""

import argparse
import json
import random
from collections import Counter
from statistics import fmean
from typing import Any

import torch

from benchmarks.loaded_model import LoadedModel
from benchmarks.timing import timed
from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.collecting import gold_trajectories
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.sites import Trajectory
from tests import oracles

TOP = 10


def error_sites(prompted: PromptedModel, task: str, count: int, shared: bool) -> list[Trajectory]:
    """The first error of each of `count` problems, or as many errors of one solution."""
    family, hops = parse_task(task)
    forcing, chosen = TeacherForcing(prompted), []
    for problem in family.stream(hops, 50 * count, "train", 0):
        (trajectory,) = gold_trajectories(forcing, [problem])
        errors = [site for site in trajectory.sites if site.wrong]
        if shared and len(errors) >= count:
            return [trajectory.with_sites(errors[:count])]
        if errors and not shared:
            chosen.append(trajectory.with_sites(errors[:1]))
        if len(chosen) == count:
            return chosen
    raise SystemExit(f"{task} gives too few errors. Use more hops, or fewer --sites.")


def best_heads(
    prompted: PromptedModel, trajectories: list[Trajectory], heads: list[Head]
) -> dict[Head, Any]:
    scan = scans.Scan(prompted, trajectories)
    right = {head: scan.outcome(head).right for head in heads}
    return dict(sorted(right.items(), key=lambda item: -fmean(item[1])))


def screened_heads(prompted: PromptedModel, trajectories: list[Trajectory]) -> dict[Head, Any]:
    gains: Any = Counter()
    for trajectory in trajectories:
        gains.update({1: sum(scans.estimated_gains(prompted, trajectory).values())})
    return best_heads(prompted, trajectories, scans.screen(gains))


def compare(
    prompted: PromptedModel, trajectories: list[Trajectory], plain_heads: int
) -> dict[str, Any]:
    model, sites = prompted.backbone.model, scans.sites_of(trajectories)
    texts = [p.prompt + p.tokens[: site.index] for p in trajectories for site in p.sites]

    def plainly(head: Head) -> list[float]:
        with oracles.columns_zeroed(model, head):
            rows = [oracles.next_logits(model, text).softmax(0) for text in texts]
        return [float(row[site.right].sum()) for row, site in zip(rows, sites, strict=True)]

    sample = random.Random(0).sample(prompted.heads, plain_heads)
    seconds, plain = timed(lambda: [plainly(head) for head in sample])
    peer = seconds * len(prompted.heads) / len(sample)
    exact_seconds, exact = timed(lambda: best_heads(prompted, trajectories, prompted.heads))
    screened_seconds, screened = timed(lambda: screened_heads(prompted, trajectories))
    gap = torch.tensor(plain) - torch.tensor([exact[head] for head in sample])
    return {
        "sites": len(sites),
        "seconds": {"peer": peer, "exact": exact_seconds, "screened": screened_seconds},
        "exact_speed_up": peer / exact_seconds,
        "screened_speed_up": peer / screened_seconds,
        "largest_difference": float(gap.abs().max()),
        "top_found": len(set(list(exact)[:TOP]) & set(list(screened)[:TOP])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tasks", nargs="+", default=["objc_4"])
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--demonstrations", type=int, default=2)
    parser.add_argument("--shared", action="store_true", help="all sites in one solution")
    parser.add_argument("--quick", action="store_true", help="two sites, and two plain heads")
    options = parser.parse_args()
    loaded = LoadedModel(options.model, "", options.device)
    style = PromptStyle(demonstrations=options.demonstrations)
    prompted = PromptedModel(loaded.model, loaded.tokenizer, style)
    for task in options.tasks:
        trajectories = error_sites(
            prompted, task, 2 if options.quick else options.sites, options.shared
        )
        row = compare(prompted, trajectories, 2 if options.quick else min(20, len(prompted.heads)))
        print(json.dumps({"task": task} | row), flush=True)


if __name__ == "__main__":
    main()
