"""A causal language model's own modules, driven layer by layer."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.attention import IMPLEMENTATION, Packing
from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.gates import Gate, Head, check_heads
from lm_eval_tcr.runtime.memory import free_bytes

_ROWS_AT_ONCE = 16_384


def unsupported(architecture: str, reason: str) -> TcrError:
    return TcrError(
        f"The heads of this architecture ({architecture}) can't be gated: {reason}. "
        "Use a Llama-style decoder (Llama, Qwen2, Qwen3, Gemma-2, Phi-3), or --model hf."
    )


class Backbone:
    """All that depends on how transformers lays a model out."""

    def __init__(self, model: Any) -> None:
        self.model = model
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.architecture = architecture = type(inner).__name__
        try:
            decoder = inner.get_decoder()
            self.config = decoder.config
            self.layers = list(decoder.layers[: self.config.num_hidden_layers])
            self._projections = [layer.self_attn.o_proj for layer in self.layers]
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
        self.padded_attention = self.device.type != "cpu"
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
    def is_quantised(self) -> bool:
        """By transformers, or by a library that swapped the linear layers or their weights."""
        layer = getattr(self._projections[0], "base_layer", self._projections[0])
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

    def cache_bytes(self, tokens: int, first_layer: int = 0, residuals: int = 0) -> int:
        key_heads = getattr(self.config, "num_key_value_heads", None) or self.head_count
        numbers = 2 * key_heads * self.head_dim * (self.layer_count - first_layer)
        numbers += residuals * self.config.hidden_size
        return tokens * numbers * self.model.dtype.itemsize

    def free_bytes(self) -> int:
        """Room for caches, which are spread over devices as the layers are."""
        homes = (next(layer.parameters()).device for layer in self.layers)
        counts = Counter(self.device if home.type == "meta" else home for home in homes)
        return min(free_bytes(home) * self.layer_count // count for home, count in counts.items())

    def check_gate(self, gate: Gate) -> None:
        check_heads(gate.heads, self.layer_count, self.head_count)
        if gate.offset is not None and len(gate.offset) != len(gate.heads) * self.head_dim:
            raise TcrError(
                f"The offset of gate {gate} has {len(gate.offset)} numbers. "
                f"It needs {self.head_dim} for each head."
            )

    def run(
        self, spans: list[Span], resume_layers: frozenset[int], taps: tuple[int, ...] = ()
    ) -> torch.Tensor:
        """One pass over spans sorted by first layer, each of which joins at that layer.

        Returns [outputs, taps + 1, hidden]: the residual entering each tapped layer, then the
        normalised final state. Intact spans save their residuals at `resume_layers`.
        """
        positions = self._tensor([[p for span in spans for p in range(span.start, span.stop)]])
        wanted, offset = [], 0
        for span in spans:
            wanted += [offset + position - span.start for position in span.outputs]
            offset += len(span)
        picks = self._tensor(wanted)
        parts: list[torch.Tensor] = []
        tapped, joined = {}, 0
        with self._packed_attention(), _without_cudnn_attention():
            for index in range(spans[0].first_layer, self.layer_count):
                if joining := [span for span in spans[joined:] if span.first_layer == index]:
                    parts.append(self._inputs(joining, index))
                    parts = [torch.cat([part.to(parts[-1].device) for part in parts], dim=1)]
                    joined += len(joining)
                    packing = Packing(spans[:joined], self.padded_attention)
                    position_ids = positions[:, : packing.bounds[-1]]
                    angles = {
                        arguments: self._rotary(parts[0], position_ids, *arguments)
                        for arguments in set(self._rotary_arguments)
                    }
                hidden = parts[0]
                if index in resume_layers:
                    _save_residuals(packing, index, hidden[0])
                if index in taps:
                    tapped[index] = hidden[0, picks.to(hidden.device)]
                with self._gated(index, packing):
                    parts[0] = self.layers[index](
                        hidden,
                        attention_mask=None,
                        position_ids=position_ids,
                        position_embeddings=angles[self._rotary_arguments[index]],
                        tcr_packing=packing,
                    )
        final = self.norm(parts[0][0, picks.to(parts[0].device)])
        return torch.stack([*(tapped[index].to(final) for index in taps), final], dim=1)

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

    @torch.no_grad()
    def head_outputs(self, head: Head, tokens: list[int]) -> torch.Tensor:
        """What the gate of `head` would act on: [tokens, head_dim]."""
        check_heads([head], self.layer_count, self.head_count)
        seen: list[torch.Tensor] = []
        with self.hooked(head.layer, lambda _, inputs: seen.append(inputs[0])):
            self.model(input_ids=self._tensor([tokens]), use_cache=False)
        return seen[0][0].unflatten(-1, (-1, self.head_dim))[:, head.head].clone()

    def logits_with_scales(
        self, tokens: list[int], positions: list[int], scales: torch.Tensor
    ) -> torch.Tensor:
        """The model's own pass, with its heads scaled."""
        with self.scaled(scales), _without_cudnn_attention():
            inputs, kept = self._tensor([tokens]), torch.tensor(positions)
            output = self.model(input_ids=inputs, use_cache=False, logits_to_keep=kept)
        return output.logits[0].float()

    @contextmanager
    def scaled(self, scales: torch.Tensor) -> Iterator[None]:
        """Each head times `scales[layer, head]`, in a way that gradients pass through."""

        def scaled(layer: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
            heads = inputs[0].unflatten(-1, (-1, self.head_dim))
            return ((heads * scales[layer, :, None].to(heads)).flatten(-2), *inputs[1:])

        with ExitStack() as stack:
            for layer in range(self.layer_count):
                stack.enter_context(self.hooked(layer, partial(scaled, layer)))
            yield

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def _inputs(self, spans: list[Span], layer: int) -> torch.Tensor:
        if layer == 0:
            tokens = [t for span in spans for t in span.context.tokens[span.start : span.stop]]
            return self._embed(self._tensor([tokens]))
        return torch.cat([s.context.trunk.residuals[layer][s.start : s.stop] for s in spans])[None]

    @contextmanager
    def _packed_attention(self) -> Iterator[None]:
        usual = self.config._attn_implementation
        self.config._attn_implementation = IMPLEMENTATION
        try:
            yield
        finally:
            self.config._attn_implementation = usual

    @contextmanager
    def hooked(self, layer: int, hook: Callable[..., Any] | None) -> Iterator[None]:
        """`hook` sees, and may replace, the heads' outputs before they are mixed."""
        handle = self._projections[layer].register_forward_pre_hook(hook) if hook else None
        try:
            yield
        finally:
            if handle:
                handle.remove()

    def _gated(self, layer: int, packing: Packing) -> Any:
        edits: list[tuple[slice, Gate]] = []
        for span, begin in zip(packing.spans, packing.bounds, strict=False):
            if span.gate is not None and layer in span.gate.by_layer:
                continues = edits and edits[-1][1] is span.gate and edits[-1][0].stop == begin
                start = edits.pop()[0].start if continues else begin
                edits.append((slice(start, begin + len(span)), span.gate))
        return self.hooked(layer, partial(self._apply_gates, layer, edits) if edits else None)

    def _apply_gates(
        self, layer: int, edits: list[tuple[slice, Gate]], _: Any, inputs: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        heads = inputs[0].unflatten(-1, (-1, self.head_dim)).clone()
        offsets: dict[Gate, torch.Tensor] = {}
        for tokens, gate in edits:
            own = heads[0, tokens]
            if isinstance(gate.scale, tuple):
                own.mul_(_factors(gate, self.head_count, heads.device)[layer])
            else:
                for place in gate.by_layer[layer]:
                    own[:, gate.heads[place].head].mul_(gate.scale)
            if gate.offset is not None:
                if gate not in offsets:
                    offsets[gate] = heads.new_tensor(gate.offset).view(-1, self.head_dim)
                for place in gate.by_layer[layer]:
                    own[:, gate.heads[place].head].add_(offsets[gate][place])
        return (heads.flatten(-2), *inputs[1:])


@lru_cache(maxsize=16)
def _factors(gate: Gate, head_count: int, device: torch.device) -> torch.Tensor:
    """[layers, heads, 1], so that one kernel scales all of a layer's heads."""
    factors = torch.ones(max(gate.by_layer) + 1, head_count)
    layers, heads = torch.tensor(gate.heads).T
    factors[layers, heads] = torch.tensor(gate.scale)
    return factors[..., None].to(device)


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """It builds a plan for each new shape, and here hardly any shape comes twice."""
    usual = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(usual)


def _save_residuals(packing: Packing, layer: int, hidden: torch.Tensor) -> None:
    for span, begin in zip(packing.spans, packing.bounds, strict=False):
        if span.gate is None:
            trunk = span.context.trunk
            stored = trunk.reserve(trunk.residuals, layer, hidden)
            stored[span.start : span.stop] = hidden[begin : begin + len(span)]
