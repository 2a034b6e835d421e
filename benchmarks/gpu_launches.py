"""Counts the operations that the host launches in one step of decoding. It needs no GPU.

    python -m benchmarks.gpu_launches

The model is narrow, with Qwen2.5-7B's layers and heads. Stand-ins take the place of CUDA graphs and
FlashAttention, and each call of one counts as one launch.
"""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_model
from benchmarks.gpu import THREE_HEADS
from benchmarks.gpu_workload import Workload
from lm_eval_tcr.runtime.graphs import EAGER_CALLS
from tests import tiny
from tests.runtime.simulated_gpu import Launches, simulated

# By then every graph is captured.
STEPS = EAGER_CALLS + 3


def in_the_last_step(model: Any, tokenizer: Any, rows: int, settings: dict[str, Any] | None) -> int:
    """Without `settings`, those of transformers' `generate`."""
    counts = []
    for length in (STEPS, STEPS + 1):
        work = Workload(model, tokenizer, "llc_2", rows, length)
        with simulated(), Launches() as launches:
            if settings:
                work.ours(drafts=False, fast_linear=False, **settings)
            else:
                work.hf(rows)
        counts.append(launches.count)
    return counts[1] - counts[0]


def main() -> None:
    logging.disable(logging.WARNING)
    shape = random_model.NARROW | {"num_hidden_layers": 28, "vocab_size": tiny.VOCABULARY}
    model, tokenizer = (
        random_model.random_model(shape, tiny.EOS, torch.float32, "cpu"),
        tiny.tiny_tokenizer(),
    )
    with tempfile.TemporaryDirectory() as folder:
        random_model.write_random_focus(model, Path(folder))
        contenders = {
            "generate": None,
            "base": {"mode": "base"},
            "tcr 3 heads, all rows trigger": {"heads": THREE_HEADS, "selector": "ranked", "tau": 0},
            "focus": {"bundle": folder, "dictated": True, "as_problems": True},
        }
        for name, settings in contenders.items():
            counts = {rows: in_the_last_step(model, tokenizer, rows, settings) for rows in (2, 4)}
            print(f"{name}: " + ", ".join(f"{n} with {rows} rows" for rows, n in counts.items()))


if __name__ == "__main__":
    main()
