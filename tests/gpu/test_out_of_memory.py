import gc

import pytest
import torch

from lm_eval_tcr import CorrectedModel
from tests import oracles, tiny

PROMPTS = [f"{n} pears, and then {n + 1} plums." for n in range(16)]


def test_running_out_of_real_memory_shrinks_the_batch_and_changes_nothing(
    device, tokenizer, caplog
):
    if torch.device(device).type != "cuda":
        pytest.skip("only CUDA's allocator takes a limit")
    # Wide heads and a long budget make the caches large, and many end tokens keep the text short.
    model = tiny.tiny_model("qwen3", head_dim=128).to(device)
    corrected = CorrectedModel(model, tokenizer, heads="0:1+2:3+3:0", selector="ranked", tau=1.5)

    def outcome():
        ends = list(range(60))
        responses = corrected.generate(PROMPTS, max_new_tokens=4000, eos_token_id=ends)
        return [(response.tokens, oracles.triggers_of(response)) for response in responses]

    torch.cuda.reset_peak_memory_stats(device)
    expected = outcome()
    gc.collect()
    torch.cuda.empty_cache()
    needed = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    # A limit on this process's allocator, which the count of free memory doesn't see.
    limit = torch.cuda.memory_reserved(device) + needed / 3
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(device)[1])
    try:
        assert outcome() == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory: going on" in caplog.text
