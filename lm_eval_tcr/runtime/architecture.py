"""Where a causal model's heads are. A new architecture starts here.

A head's output is its slice of the input of an attention module's output projection. A model needs
no code of ours if that projection has one of the names below. backbone.py says what the fast engine
needs besides, and verify.py checks either engine whenever a model is loaded. To add one:

1. Put it in `TESTED` in tests/runtime/test_architectures.py, and in docs/supported-models.md.
2. If its projection has another name, add that here. The tests find it for themselves, in
   `output_projection` in tests/oracles.py.
3. The logit lens alone needs `Layout.norms_after_attention`, and its test `attention_output` in
   tests/analysis/test_lens.py. OLMo-2, whose norms follow attention and the MLP, needs a case in
   both.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import Gate, Head, check_heads
from lm_eval_tcr.runtime.memory import free_bytes, upload

_PROJECTIONS = (
    "o_proj",
    "out_proj",
    "c_proj",
    "dense",
    "o_a_proj",
    "Wo",
    "out_lin",
    "output.dense",
)
# In latent attention, a head's values are narrower than its keys.
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
_ROWS_AT_ONCE = 16_384


def unsupported(architecture: str, reason: str) -> TcrError:
    return TcrError(
        f"The heads of this architecture ({architecture}) can't be gated: {reason}. "
        "Use a causal model whose attention has an output projection, or --model hf."
    )


def check_architecture(config: Any, trust_remote_code: bool = False) -> "Layout | None":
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
        return None  # Loading it will name the cause.
    return Layout(model)


class Attention(NamedTuple):
    """One layer's. A hybrid's recurrent layer has no module and no heads."""

    module: Any = None
    projection: Any = None
    heads: int = 0
    head_dim: int = 0


class Layout:
    """A model's modules and sizes. `head_count` and `head_dim` are the largest of any layer."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.architecture = architecture = type(self.inner).__name__
        for adapter in getattr(model, "peft_config", {}).values():
            if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
                raise unsupported(
                    architecture, "its adapter acts on the prompt, not on the weights"
                )
        self.decoder, layers = _decoder_and_layers(self.inner)
        self.config = self.decoder.config
        kinds = dict(enumerate(getattr(self.config, "layer_types", None) or ()))
        self.layers: list[Any] = []
        self.attentions: list[Attention] = []
        for index, layer in enumerate(layers):
            found = [] if kinds.get(index) == "linear_attention" else _attentions_in(layer)
            # A block with two attention modules counts as two layers.
            self.layers += [layer] * max(1, len(found))
            self.attentions += [_sized(*parts, self.config) for parts in found] or [Attention()]
        # By layer, with None where there is no attention.
        self.output_projections = [attention.projection for attention in self.attentions]
        if max(Counter(filter(None, self.output_projections)).values(), default=0) != 1:
            raise unsupported(architecture, "its layers have no attention of their own")
        self.output_embedding = self.inner.get_output_embeddings()
        self.norm = _first_of(self.decoder, ("norm", "ln_f", "final_layer_norm"))
        self.layer_count = len(self.layers)
        self.head_count = max(attention.heads for attention in self.attentions)
        self.head_dim = max(attention.head_dim for attention in self.attentions)
        self._cached_numbers = [
            2 * heads * width // getattr(module, "num_key_value_groups", 1)
            for module, _, heads, width in self.attentions
        ]
        self.device: torch.device = model.device
        # In a pass of the general engine, the tokens before the span that it had to read again.
        self.tokens_reread = 0

    @property
    def heads(self) -> list[Head]:
        counts = enumerate(attention.heads for attention in self.attentions)
        return [Head(layer, head) for layer, count in counts for head in range(count)]

    @property
    def is_uniform(self) -> bool:
        """Whether all layers have heads, of one number and size."""
        return len({(attention.heads, attention.head_dim) for attention in self.attentions}) == 1

    @property
    def is_as_configured(self) -> bool:
        names = "num_hidden_layers", "num_attention_heads"
        shape = self.layer_count, self.head_count
        return self.is_uniform and shape == tuple(getattr(self.config, n, 0) for n in names)

    @property
    def state_size(self) -> int:
        """Of the final hidden state, which some models narrow before they unembed it."""
        return getattr(self.output_embedding, "in_features", self.config.hidden_size)

    def check_heads(self, heads: Iterable[Head]) -> None:
        for head in heads:
            check_heads([head], self.layer_count, self.head_count)
            if head.head >= (count := self.attentions[head.layer].heads):
                layers = (str(layer) for layer, a in enumerate(self.attentions) if a.heads)
                fact = f"has heads 0 to {count - 1}"
                fact = fact if count else f"has no attention (layers {', '.join(layers)} do)"
                raise TcrError(f"There is no head {head}: layer {head.layer} {fact}.")

    def check_gate(self, gate: Gate) -> None:
        """Learned scales are a full grid, with a 1 where a hybrid has no head."""
        check_heads(gate.heads, self.layer_count, self.head_count)
        if not self.is_uniform:
            pairs = zip(gate.heads, gate.scales, strict=True)
            self.check_heads(head for head, scale in pairs if scale != 1 or gate.offset)
        if gate.offset is not None and len(gate.offset) != sum(widths := self.widths(gate)):
            sizes = " or ".join(map(str, sorted(set(widths))))
            raise TcrError(
                f"The offset of gate {gate} has {len(gate.offset)} numbers. "
                f"It needs {sizes} for each head."
            )

    def widths(self, gate: Gate) -> list[int]:
        return [self.attentions[head.layer].head_dim for head in gate.heads]

    @property
    def on_accelerator(self) -> bool:
        """There, launching a kernel and waiting for a result cost more than a copy does."""
        return self.device.type != "cpu"

    @property
    def is_quantised(self) -> bool:
        """By transformers, or by a library that swapped the linear layers or their weights."""
        layer = next(filter(None, self.output_projections))
        layer = getattr(layer, "base_layer", layer)
        plain = (
            type(layer) in (torch.nn.Linear, Conv1D) and type(layer.weight) is torch.nn.Parameter
        )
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
        numbers = sum(self._cached_numbers[first_layer:])
        numbers += residuals * self.config.hidden_size
        return tokens * numbers * self.model.dtype.itemsize

    def free_bytes(self) -> int:
        """Room for KV caches, which are spread over devices as the layers are."""
        homes = (next(layer.parameters()).device for layer in self.layers)
        counts = Counter(self.device if home.type == "meta" else home for home in homes)
        return min(free_bytes(home) * self.layer_count // count for home, count in counts.items())

    def unembed(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.output_embedding(hidden).to(self.device)

    def unembed_in_float32(self, hidden: torch.Tensor) -> torch.Tensor:
        """In half precision, a logit's rounding is as large as most heads' effect on it."""
        layer = self.output_embedding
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
        after_attention = _first_of(layer, ("post_attention_layernorm", "ln_2"))
        if hasattr(layer, "pre_feedforward_layernorm"):
            return after_attention, layer.pre_feedforward_layernorm
        return None, after_attention

    def tensor(self, values: list[Any]) -> torch.Tensor:
        """Tokens or positions, on the model's device."""
        return upload(values, self.device)


def _decoder_and_layers(model: Any) -> tuple[Any, list[Any]]:
    """The outermost list of layers with attention in the text model, and the model that runs it."""
    root = decoder if isinstance(decoder := model.get_decoder(), PreTrainedModel) else model
    lists = [(n, m) for n, m in root.named_modules() if isinstance(m, torch.nn.ModuleList)]
    for name, layers in sorted(lists, key=lambda pair: pair[0].count(".")):
        if any(map(_attentions_in, layers)):
            path = name.split(".")
            owners = (root.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
            owner = next(owner for owner in owners if isinstance(owner, PreTrainedModel))
            count = _first_of(owner.config, ("decoder_layers", "num_hidden_layers"))
            return owner, list(layers)[:count]
    raise unsupported(type(model).__name__, "it has no attention with an output projection")


def _attentions_in(layer: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Each self-attention module, with its output projection."""
    found = []
    for name, module in layer.named_modules():
        is_attention = re.search("Attention|Attn|MLA", type(module).__name__)
        if is_attention and not re.search("cross|encoder_attn", name):
            parts = dict(module.named_modules())
            found += [(module, parts[part]) for part in _PROJECTIONS if part in parts][:1]
    return found


def _sized(module: Any, projection: Any, config: Any) -> Attention:
    base = getattr(projection, "base_layer", projection)
    width = _first_of(base, ("in_features", "nx", "infeatures"))
    head_dim = _first_of(module, _HEAD_WIDTHS) or width // config.num_attention_heads
    # DeepSeek-V4 projects its heads in groups.
    groups = getattr(base, "n_groups", 1)
    heads = groups * width // head_dim if width else config.num_attention_heads
    return Attention(module, projection, heads, head_dim)


def _first_of(owner: Any, names: Iterable[str]) -> Any:
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)
