"""Compares the greedy text of `tcr-server` on `llama-server` with that of `tcr-hf`.

    tcr export HuggingFaceTB/SmolLM2-135M-Instruct --gguf --model-args dtype=float32 --out EXPORT
    python -m benchmarks.server EXPORT --out DIR

Both run in float32, and keep their journals in DIR, so a run resumes. See docs/servers.md.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks import llama_server
from lm_eval_tcr.harness import register
from lm_eval_tcr.stats import wilson
from lm_eval_tcr.storage.bundles import BundleFile
from lm_eval_tcr.storage.traces import TraceLine


def evaluate(model: str, own: dict[str, Any], options: Any) -> tuple[list[TraceLine], Any]:
    register()
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    trace = options.out / f"{model}.jsonl"
    shared = {"bundle": str(options.export), "trace": trace, "journal": options.out / "journal"}
    results: Any = simple_evaluate(
        model=model,
        model_args=shared | own,
        tasks=[options.task],
        task_manager=TaskManager(include_defaults=False),
        limit=options.problems,
        gen_kwargs={"max_gen_toks": options.tokens},
    )
    lines = [TraceLine.from_json(json.loads(line)) for line in trace.read_bytes().splitlines()]
    return lines, results["config"]["tcr"]


def first_difference(ours: TraceLine, served: TraceLine) -> dict[str, Any]:
    """With each side's trigger there, which shows whether the entropy or a vote was near a tie."""
    pairs = enumerate(zip(ours.tokens, served.tokens, strict=False))
    position = next(position for position, (first, second) in pairs if first != second)
    triggers = [[vars(t) for t in x.triggers if t.position == position] for x in (ours, served)]
    return {"id": ours.id, "position": position, "triggers": triggers}


def compare(ours: list[TraceLine], served: list[TraceLine]) -> dict[str, Any]:
    pairs = list(zip(ours, served, strict=True))
    same = [(first, second) for first, second in pairs if first.tokens == second.tokens]
    gaps, lone, votes_differ = [], [], 0
    for first, second in same:
        exact, estimated = ({t.position: t for t in line.triggers} for line in (first, second))
        lone += [(exact | estimated)[at].entropy for at in exact.keys() ^ estimated.keys()]
        for at in exact.keys() & estimated.keys():
            gaps.append(abs(exact[at].entropy - estimated[at].entropy))
            votes_differ += exact[at].vote_ids != estimated[at].vote_ids
    return {
        "problems": len(pairs),
        "same_text": len(same),
        "interval": wilson(len(same) / len(pairs), len(pairs)),
        "responses_changed_by_the_vote": sum(any(t.changed for t in x.triggers) for x in ours),
        "shared_triggers": len(gaps),
        "of_those_with_other_votes": votes_differ,
        "largest_gap_in_entropy": max(gaps, default=None),
        "entropies_of_one_sided_triggers": lone,
        "differences": [first_difference(*pair) for pair in pairs if pair not in same],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--task", default="moas_2")
    parser.add_argument("--problems", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--threads", default="1")
    options = parser.parse_args()
    command = llama_server.printed_command((options.export / "README.md").read_text("utf-8"))
    with llama_server.running([*command, *llama_server.FLOAT32, "-t", options.threads]) as url:
        served, record = evaluate("tcr-server", {"base_url": url}, options)
    model = BundleFile.read(options.export / "bundle.json").model.name
    ours, _ = evaluate("tcr-hf", {"pretrained": model, "dtype": "float32"}, options)
    counts = {name: record[name] for name in ("tokens", "changed", "entropy_error", "undecided")}
    print(json.dumps(compare(ours, served) | counts, indent=1))


if __name__ == "__main__":
    main()
