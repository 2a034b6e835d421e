"""A model of Qwen2.5-7B's shape with random weights, made on the device that it runs on."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

QWEN_7B = {
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
}
# The same heads, so that a run can be rehearsed on a CPU.
NARROW = QWEN_7B | {
    "num_hidden_layers": 9,
    "hidden_size": 112,
    "intermediate_size": 64,
    "vocab_size": 49152,
}
# The paper's set for Qwen2.5-7B. Five are in layer 0, where a knockout costs a whole pass.
PAPER_HEADS = "0:1+0:3+0:6+0:7+0:15+1:13+3:11+8:22"
# Attention must be sharp for the text to depend on its context, and logits far enough apart for
# the entropy to vary. Other layers keep the size of their input.
_GAINS = {"q_proj": 2.5, "lm_head": 5.0}


@torch.no_grad()
def random_model(shape: dict[str, int], end_token: int, dtype: torch.dtype, device: str) -> Any:
    """Every dtype gets the same weights. Greedy decoding never writes `end_token`."""
    config = AutoConfig.for_model(
        "qwen2",
        **shape,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        eos_token_id=end_token,
        pad_token_id=end_token,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        owner = name.split(".")[-2]
        if weight.dim() == 2:
            spread = 1 if owner == "embed_tokens" else _GAINS.get(owner, 1) / weight.shape[1] ** 0.5
            drawn = torch.randn(weight.shape, generator=generator, device=device)
            weight.copy_(drawn.mul_(spread).bfloat16())
    model.lm_head.weight[end_token] = 0
    return model.eval()


def write_random_scales(model: Any, folder: Path) -> torch.Tensor:
    """Makes `folder` a bundle for `combine=rescale`, and returns its [layers, heads] factors."""
    layers, heads = model.config.num_hidden_layers, model.config.num_attention_heads
    scales = 0.5 + torch.rand(layers, heads, generator=torch.Generator().manual_seed(0))
    tiny.bundle_with_scales(folder, scales, 0.3)
    return scales


def write_random_focus(model: Any, folder: Path) -> None:
    """Makes `folder` a bundle for `combine=focus`."""
    layers, heads = model.config.num_hidden_layers, model.config.num_attention_heads
    tiny.bundle_with_focus(folder, tiny.random_focus(layers, heads))
