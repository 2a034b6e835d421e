"""peft adapters that sit on a model for a while, and the files that `peft=DIR` loads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import safetensors.torch
import torch

from lm_eval_tcr.correction.lora_selector import LORA
from lm_eval_tcr.runtime.backbone import Backbone


def output_projection_name(backbone: Backbone) -> str:
    """peft finds a module by its name, which is `o_proj` in most architectures."""
    children = backbone.layers[0].self_attn.named_children()
    return next(name for name, child in children if child is backbone.output_projections[0])


def attention_lora(backbone: Backbone) -> peft.LoraConfig:
    """Listing 2's adapter. The names are looked up, since Phi-3 fuses three of the projections."""
    children = backbone.layers[0].self_attn.named_children()
    output = output_projection_name(backbone)
    names = [name for name, _ in children if name.endswith("_proj") or name == output]
    return peft.LoraConfig(**LORA, target_modules=names, task_type="CAUSAL_LM")


@contextmanager
def adapted(model: Any, config: peft.LoraConfig, seed: int = 0) -> Iterator[Any]:
    """The model with a new adapter, whose dropout alone is on. peft freezes the other weights."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        tuned = peft.get_peft_model(model, config)
    try:
        for module in tuned.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.lora_dropout.train()
        yield tuned
    finally:
        tuned.unload()


def adapter_files(tuned: Any) -> dict[str, bytes]:
    weights = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    config = tuned.active_peft_config.to_dict() | {"inference_mode": True}
    return {
        "adapter_model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        "adapter_config.json": (json.dumps(config, indent=1, default=sorted) + "\n").encode(),
    }
