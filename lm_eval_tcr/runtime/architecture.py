"""How transformers must lay a model out for its heads to be gated. A new architecture starts here.

We call the model's modules one by one, so an architecture needs no forward pass of ours. Its
decoder, which `model.get_decoder()` returns, must have these parts:

    embed_tokens, rotary_emb and norm
    layers[i]                    takes `position_embeddings`, and passes unknown keyword arguments
                                 on to its attention
    layers[i].self_attn          has `head_dim` and `layer_idx`, and attends through transformers'
                                 `AttentionInterface`, fully or in a sliding window
    layers[i].self_attn.o_proj   takes the heads' outputs, end to end

The logits must be the output embedding of the final norm, with at most Gemma-2's soft cap.
verify.py compares our pass with the model's whenever a model is loaded, so one that is laid out
like this, as Mistral is, works as it is. To add an architecture:

1. Put its `model_type` in `ARCHITECTURES` in tests/tiny.py, and run `pytest tests -k MODEL_TYPE`.
2. If its parts have other names, look them up in `Layout.__init__`. The tests find the output
   projection for themselves, in `output_projection` in tests/oracles.py.
3. If its attention takes further arguments, extend attention.py.
4. The logit lens alone needs `Layout.norms_after_attention`, and its test `attention_output` in
   tests/analysis/test_lens.py. OLMo-2, whose norms follow attention and the MLP, needs a case in
   both. Where attention and the MLP run side by side, as in Phi-2, the lens is refused.
"""

import copy
import inspect
from collections import Counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.memory import free_bytes, upload

_ROWS_AT_ONCE = 16_384


def unsupported(architecture: str, reason: str) -> TcrError:
    return TcrError(
        f"The heads of this architecture ({architecture}) can't be gated: {reason}. "
        "Use a Llama-style decoder (Llama, Qwen2, Qwen3, Gemma-2, Phi-3), or --model hf."
    )


def check_architecture(config: Any, trust_remote_code: bool = False) -> None:
    """Refuses an architecture by its config, before any weight is fetched."""
    try:
        # On the meta device a model of any size is built at once, and takes no memory.
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        if "Unrecognized configuration class" in str(error):
            raise unsupported(config.model_type, "it is not a causal language model") from None
        return  # Loading it will name the cause.
    Layout(model)


class Layout:
    """A model's modules and sizes. A model that lacks one of the parts above is refused."""

    def __init__(self, model: Any) -> None:
        self.model = model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.architecture = architecture = type(inner).__name__
        try:
            self.decoder = decoder = inner.get_decoder()
            self.config = decoder.config
            self.layers = list(decoder.layers[: self.config.num_hidden_layers])
            self.output_projections = [layer.self_attn.o_proj for layer in self.layers]
            self._embed, self.norm = decoder.embed_tokens, decoder.norm
            self._rotary, self._unembed = decoder.rotary_emb, inner.get_output_embeddings()
            self.head_dim: int = self.layers[0].self_attn.head_dim
        except AttributeError as error:
            raise unsupported(
                architecture, f"it has no `{error.name}` in the usual place"
            ) from None
        self.layer_count = len(self.layers)
        self.head_count: int = self.config.num_attention_heads
        self.device: torch.device = model.device
        types = getattr(self.config, "layer_types", None) or ["full_attention"] * self.layer_count
        if strange := set(types) - {"full_attention", "sliding_attention"}:
            raise unsupported(architecture, f"it has layers of type {min(strange)}")
        for name in ("logit_scale", "logits_scaling", "embedding_multiplier"):
            if getattr(self.config, name, None) not in (None, 1):
                raise unsupported(architecture, f"it has a `{name}`")
        for adapter in getattr(model, "peft_config", {}).values():
            if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
                raise unsupported(
                    architecture, "its adapter acts on the prompt, not on the weights"
                )
        by_type = "layer_type" in inspect.signature(self._rotary.forward).parameters
        self._rotary_arguments = [(kind,) if by_type else () for kind in types]

    @property
    def on_accelerator(self) -> bool:
        """There, launching a kernel and waiting for a result cost more than a copy does."""
        return self.device.type != "cpu"

    @property
    def is_quantised(self) -> bool:
        """By transformers, or by a library that swapped the linear layers or their weights."""
        layer = getattr(self.output_projections[0], "base_layer", self.output_projections[0])
        plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
        return bool(getattr(self.model, "is_quantized", False)) or not plain

    @property
    def stable_length(self) -> int | None:
        """Past this length the rotary frequencies change, which would outdate every cache."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(self.config.max_position_embeddings)
        return None

    @property
    def context_length(self) -> int | None:
        limits = getattr(self.config, "max_position_embeddings", None), self.stable_length
        return min(filter(None, limits), default=None)

    def cache_bytes(self, tokens: int, first_layer: int = 0, residuals: int = 0) -> int:
        """The size of a KV cache from `first_layer` up, with `residuals` saved layer inputs."""
        key_heads = getattr(self.config, "num_key_value_heads", None) or self.head_count
        numbers = 2 * key_heads * self.head_dim * (self.layer_count - first_layer)
        numbers += residuals * self.config.hidden_size
        return tokens * numbers * self.model.dtype.itemsize

    def free_bytes(self) -> int:
        """Room for KV caches, which are spread over devices as the layers are."""
        homes = (next(layer.parameters()).device for layer in self.layers)
        counts = Counter(self.device if home.type == "meta" else home for home in homes)
        return min(free_bytes(home) * self.layer_count // count for home, count in counts.items())

    def unembed(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._unembed(hidden).to(self.device)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.capped(self.unembed(hidden))

    def unembed_in_float32(self, hidden: torch.Tensor) -> torch.Tensor:
        """In half precision, a logit's rounding is as large as most heads' effect on it."""
        layer = self._unembed
        if type(layer) is not torch.nn.Linear or layer.weight.is_meta:
            return self.unembed(hidden.to(self.model.dtype)).float()
        hidden = hidden.to(layer.weight.device, torch.float32)
        parts = [hidden @ rows.float().T for rows in layer.weight.split(_ROWS_AT_ONCE)]
        return (torch.cat(parts, -1) + (0 if layer.bias is None else layer.bias)).to(self.device)

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits.float()

    def norms_after_attention(self, index: int) -> tuple[Any, Any]:
        """The norm of the attention's output, which only Gemma-2 has, and that of the MLP's input.

        Either is None where the layer lacks it.
        """
        layer = self.layers[index]
        after_attention = getattr(layer, "post_attention_layernorm", None)
        if hasattr(layer, "pre_feedforward_layernorm"):
            return after_attention, layer.pre_feedforward_layernorm
        return None, after_attention

    def tensor(self, values: list[Any]) -> torch.Tensor:
        """Tokens or positions, on the model's device."""
        return upload(values, self.device)
