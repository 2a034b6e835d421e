"""Times decoding and the head scan on a random model of Qwen2.5-7B's shape, in bfloat16.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --quick --device cpu

Run it from the repository's root on an idle GPU. It prints a JSON line for each run, and at the
end each row's median and range. The rows take turns, so that drift falls on all alike.
"""

import argparse
import gc
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import random_model, scans
from benchmarks.gpu_workload import Workload
from benchmarks.timing import timed
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.training.scales import BATCH_PROBLEMS, ScaleTrainer

Row = Callable[[], dict[str, Any]]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The paper's set has five heads in layer 0, and one each in layers 1, 3 and 8.
THREE_HEADS = "0:7+1:13+3:11"
SCAN_SITES = 3
# The peers get the kernels that serve them best: cuDNN's attention plans anew for each length.
_PEERS_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def decoding_rows(work: Workload, folder: Path) -> dict[str, Row]:
    scales, focus = folder / "scales", folder / "focus"
    scales.mkdir()
    focus.mkdir()
    random_model.write_random_scales(work.model, scales)
    random_model.write_random_focus(work.model, focus)
    tau, count = cache(work.tau), len(work.prompts)

    def corrected(dictated: bool, **settings: Any) -> dict[str, Any]:
        return work.ours(dictated, tau=tau(dictated), **settings)

    sizes = [size for size in (count, count // 2, count // 4) if size]
    peers: dict[str, Row] = {f"hf at {size}": partial(work.hf, size) for size in sizes}
    peers["rereading one trigger"] = partial(work.rereading, parse_heads(THREE_HEADS))
    rows = {name: partial(_as_peer, row) for name, row in peers.items()}
    rules: dict[str, dict[str, Any]] = {
        "tcr 3 heads": {"heads": THREE_HEADS, "selector": "ranked"},
        "tcr 8 heads": {"heads": random_model.PAPER_HEADS, "selector": "random"},
        "rescale": {"bundle": str(scales), "combine": "rescale"},
    }
    for text, dictated in (("junk", False), ("dictated", True)):
        rows[f"{text} base"] = partial(work.ours, dictated, mode="base")
        rows |= {f"{text} {name}": partial(corrected, dictated, **rules[name]) for name in rules}
    # Without drafts, a token of dictated text costs what one of the model's own would.
    for text, drafts in (("dictated", True), ("undrafted", False)):
        rows[f"{text} focus"] = partial(work.ours, True, True, bundle=str(focus), drafts=drafts)
    rows["undrafted base"] = partial(work.ours, True, True, mode="base", drafts=False)
    return {**rows, "junk dola": partial(work.ours, mode="dola")}


def fitting_rows(prompted: PromptedModel, task: str, plain_heads: int) -> dict[str, Row]:
    family, hops = parse_task(task)

    def scan() -> dict[str, Any]:
        trajectories = scans.error_sites(prompted, task, SCAN_SITES, shared=False)
        # The other figures compare probabilities, which a random model leaves near 0.
        return scans.compare(prompted, trajectories, plain_heads)["seconds"]

    def scales_step() -> dict[str, Any]:
        problems = family.problems(hops, 2 * BATCH_PROBLEMS, "train")
        warm_up, batch = problems[:BATCH_PROBLEMS], problems[BATCH_PROBLEMS:]
        trainer = ScaleTrainer(prompted, [warm_up, batch])
        trainer.take_step(warm_up)
        return {"seconds": timed(lambda: trainer.take_step(batch))[0]}

    return {"scan": partial(_as_peer, scan), "scales step": scales_step}


def _as_peer(row: Row) -> dict[str, Any]:
    with sdpa_kernel(_PEERS_KERNELS):
        return row()


def with_peak_memory(row: Row) -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return row()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return row() | {
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
    }


def summary(runs: list[dict[str, Any]]) -> str:
    parts = []
    for name in runs[0]:
        values = [run[name] for run in runs]
        spread = f" ({min(values):.4g} to {max(values):.4g})" if len(set(values)) > 1 else ""
        parts.append(f"{name} {median(values):.4g}{spread}")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a narrow model, and little work")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a name or a folder")
    parser.add_argument("--task", default="parity_nl_50")
    parser.add_argument("--scan-task", default="parity_nl_10", help="also that of the scales' step")
    parser.add_argument("--problems", type=int, default=64, help="all are in one batch")
    parser.add_argument("--tokens", type=int, default=256, help="in each response")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names start so")
    if parser.parse_args().quick:
        small = {"problems": 2, "tokens": 12, "repeats": 1}
        parser.set_defaults(task="llc_2", scan_task="llc_2", **small)
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("There is no CUDA device. Try --quick --device cpu.")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    shape = random_model.NARROW if options.quick else random_model.QWEN_7B
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = random_model.random_model(shape, tokenizer.eos_token_id, dtype, options.device)
    work = Workload(model, tokenizer, options.task, options.problems, options.tokens)
    about = {
        "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else None,
        "versions": [torch.__version__, transformers.__version__],
        "prompt_tokens": fmean(len(tokenizer.encode(prompt)) for prompt in work.prompts),
    }
    print(json.dumps(vars(options) | about), flush=True)
    warm_up = Workload(model, tokenizer, options.task, options.problems, 4)
    _as_peer(partial(warm_up.hf, options.problems))
    warm_up.ours(heads=THREE_HEADS, selector="ranked")
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        rows = decoding_rows(work, Path(folder))
        rows |= fitting_rows(
            PromptedModel(model, tokenizer), options.scan_task, 2 if options.quick else 20
        )
        for name in [
            name for name in rows if name.startswith(tuple(options.only))
        ] * options.repeats:
            results[name].append(with_peak_memory(rows[name]))
            print(json.dumps({"name": name} | results[name][-1]), flush=True)
    for name, runs in results.items():
        print(f"{name}: {summary(runs)}")


if __name__ == "__main__":
    main()
