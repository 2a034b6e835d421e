"""Times the exact and the screened head scan against one full pass for each head and site.

    python -m benchmarks.scans --quick
    python -m benchmarks.scans --tasks objc_4 moas_4 parity_nl_4 llc_4

Run it from the repository's root on an idle machine. It prints a row for each task.
"""

import argparse
import json
import random
from collections import Counter
from statistics import fmean
from typing import Any

import torch

from benchmarks.subject import PromptedModel as Loaded
from benchmarks.subject import timed
from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.collecting import gold_passages
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import Head
from tests import oracles

TOP = 10


def error_sites(subject: PromptedModel, task: str, count: int, shared: bool) -> list[Passage]:
    """The first error of each of `count` problems, or as many errors of one solution."""
    family, hops = parse_task(task)
    passes, found = Passes(subject), []
    for problem in family.stream(hops, 50 * count, "train", 0):
        (passage,) = gold_passages(passes, [problem])
        errors = [site for site in passage.sites if site.wrong]
        if shared and len(errors) >= count:
            return [passage.with_sites(errors[:count])]
        if errors and not shared:
            found.append(passage.with_sites(errors[:1]))
        if len(found) == count:
            return found
    raise SystemExit(f"{task} gives too few errors. Use more hops, or fewer --sites.")


def best_heads(
    subject: PromptedModel, passages: list[Passage], heads: list[Head]
) -> dict[Head, Any]:
    scan = scans.Scan(subject, passages)
    right = {head: scan.outcome(head).right for head in heads}
    return dict(sorted(right.items(), key=lambda item: -fmean(item[1])))


def screened_heads(subject: PromptedModel, passages: list[Passage]) -> dict[Head, Any]:
    gains: Any = Counter()
    for passage in passages:
        gains.update({1: sum(scans.estimated_gains(subject, passage).values())})
    return best_heads(subject, passages, scans.screen(gains))


def compare(subject: PromptedModel, passages: list[Passage], plain_heads: int) -> dict[str, Any]:
    model, sites = subject.backbone.model, scans.sites_of(passages)
    texts = [p.prompt + p.tokens[: site.index] for p in passages for site in p.sites]

    def plainly(head: Head) -> list[float]:
        with oracles.columns_zeroed(model, head):
            rows = [oracles.next_logits(model, text).softmax(0) for text in texts]
        return [float(row[site.right].sum()) for row, site in zip(rows, sites, strict=True)]

    sample = random.Random(0).sample(subject.heads, plain_heads)
    seconds, plain = timed(lambda: [plainly(head) for head in sample])
    peer = seconds * len(subject.heads) / len(sample)
    exact_seconds, exact = timed(lambda: best_heads(subject, passages, subject.heads))
    screened_seconds, screened = timed(lambda: screened_heads(subject, passages))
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
    loaded = Loaded(options.model, "", options.device)
    style = PromptStyle(demonstrations=options.demonstrations)
    subject = PromptedModel(loaded.model, loaded.tokenizer, style)
    for task in options.tasks:
        passages = error_sites(subject, task, 2 if options.quick else options.sites, options.shared)
        row = compare(subject, passages, 2 if options.quick else min(20, len(subject.heads)))
        print(json.dumps({"task": task} | row), flush=True)


if __name__ == "__main__":
    main()
