"""One forward pass over many texts. The fast engine is here, and general.py has the other.

Prefill and decoding are the same pass: each text brings a span of new tokens, long or short, and
its KV cache holds the tokens before them. The fast engine calls the model's modules layer by layer,
so its decoder must have these parts:

    embed_tokens, rotary_emb and norm
    layers[i]                    takes `position_embeddings`, and passes unknown keyword arguments
                                 on to its attention
    layers[i].self_attn          has `head_dim` and `layer_idx`, and attends through transformers'
                                 `AttentionInterface`, fully or in a sliding window

The logits must be the output embedding of the final norm, with at most Gemma-2's soft cap.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.attention import IMPLEMENTATION, Attend
from lm_eval_tcr.runtime.caches import Context, Span
from lm_eval_tcr.runtime.gating import Gating
from lm_eval_tcr.runtime.general import GeneralEngine
from lm_eval_tcr.runtime.graphs import LayerGraphs, LayerInputs
from lm_eval_tcr.runtime.hooks import gated
from lm_eval_tcr.runtime.pool import KVPool
from lm_eval_tcr.runtime.pooled_attention import PooledAttention
from lm_eval_tcr.runtime.span_attention import SpanAttention


class Backbone(Layout):
    """`obstacle` says why the fast engine doesn't fit. verify.py then sets `general`.

    It also sets `pool_fault`, if attention over the pool doesn't work on this device.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.general: GeneralEngine | None = None
        self.obstacle = self._find_parts()
        self.pool_fault: str | None = None

    @property
    def engine(self) -> str:
        return "general" if self.obstacle else "fast"

    @property
    def rolls_back(self) -> bool:
        """Whether a cache can be cut off at any token, or has to be computed again."""
        return self.general is None or self.general.rolls_back

    def require_fast_engine(self, what: str, remedy: str) -> None:
        if self.obstacle:
            raise TcrError(
                f"{what} needs the fast engine, which doesn't fit {self.architecture}: "
                f"{self.obstacle}. {remedy}"
            )

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.general.logits(hidden) if self.general else self.capped(self.unembed(hidden))

    def run(
        self,
        spans: list[Span],
        resume_layers: frozenset[int],
        taps: tuple[int, ...] = (),
        pool: KVPool | None = None,
        graphs: LayerGraphs | None = None,
    ) -> torch.Tensor:
        """One pass over spans sorted by first layer, each of which joins at that layer.

        Returns [outputs, taps + 1, hidden]: the residual entering each tapped layer, then the
        normalised final state. Intact spans save their residuals at `resume_layers`. With a `pool`,
        which must hold all the spans' caches, no gradient passes.
        """
        if self.general:
            with _without_cudnn_attention():
                return self.general.run(spans, taps)
        positions = self.tensor([[p for span in spans for p in span.positions]])
        wanted, offset = [], 0
        joining: dict[int, list[Span]] = {}
        for span in spans:
            wanted += [offset + position - span.start for position in span.outputs]
            offset += len(span)
            joining.setdefault(span.first_layer, []).append(span)
        picks, gating = self.tensor(wanted), Gating(self, spans)
        call_layer = graphs or self.call_layer
        hidden, tapped, joined = torch.empty(0), {}, 0
        with self._packed_attention(), _without_cudnn_attention():
            for index in range(spans[0].first_layer, self.layer_count):
                if index in joining:
                    new = self._inputs(joining[index], index)
                    hidden = torch.cat([hidden.to(new.device), new], dim=1) if joined else new
                    joined += len(joining[index])
                    attention = self._attention(spans[:joined], pool)
                    position_ids = positions[:, : hidden.shape[1]]
                    angles = {
                        arguments: self._rotary(hidden, position_ids, *arguments)
                        for arguments in set(self._rotary_arguments)
                    }
                if index in resume_layers:
                    attention.save_residuals(index, hidden[0])
                if index in taps:
                    tapped[index] = hidden[0, picks.to(hidden.device)]
                rotation, gates = self._rotary_arguments[index], gating.at(index, hidden.shape[1])
                inputs = LayerInputs(hidden, position_ids, angles[rotation], *gates)
                hidden = call_layer(index, inputs, attention)
        final = self.norm(hidden[0, picks.to(hidden.device)])
        return torch.stack([*(tapped[index].to(final) for index in taps), final], dim=1)

    def call_layer(self, index: int, inputs: LayerInputs, attend: Attend) -> torch.Tensor:
        """The part of `run` that graphs capture."""
        scales, offsets = inputs.scales, inputs.offsets
        with nullcontext() if scales is None else gated(self, index, scales, offsets):
            return self.layers[index](
                inputs.hidden,
                attention_mask=None,
                position_ids=inputs.position_ids,
                position_embeddings=inputs.angles,
                tcr_attend=attend,
            )

    def uncached_logits(self, tokens: list[int], positions: list[int]) -> torch.Tensor:
        """From the model's `forward`, through which gradients pass."""
        if self.general:
            span = Span(Context(tokens, len(tokens)), None, None, 0, 0, len(tokens), positions)
            return self.logits(self.run([span], frozenset())[:, -1])
        with _without_cudnn_attention():
            inputs, kept = self.tensor([tokens]), torch.tensor(positions)
            output = self.model(input_ids=inputs, use_cache=False, logits_to_keep=kept)
        return output.logits[0].float()

    def _find_parts(self) -> str | None:
        """Those that the fast engine calls. It returns the obstacle, if there is one."""
        types = getattr(self.config, "layer_types", None) or ["full_attention"] * self.layer_count
        if strange := set(types) - {"full_attention", "sliding_attention"}:
            return f"it has layers of type {min(strange)}"
        if not self.is_uniform:
            return "its layers differ in their heads"
        for name in ("logit_scale", "logits_scaling", "embedding_multiplier"):
            if getattr(self.config, name, None) not in (None, 1):
                return f"it has a `{name}`"
        for name in ("layers", "embed_tokens", "rotary_emb", "norm"):
            if not hasattr(self.decoder, name):
                return f"it has no `{name}` in the usual place"
        if not hasattr(getattr(self.layers[0], "self_attn", None), "head_dim"):
            return "it has no `self_attn.head_dim` in the usual place"
        self._embed, self._rotary = self.decoder.embed_tokens, self.decoder.rotary_emb
        if self._rotary is None:
            return "it has no rotary embedding"
        by_type = "layer_type" in inspect.signature(self._rotary.forward).parameters
        self._rotary_arguments = [(kind,) if by_type else () for kind in types]
        return None

    def _attention(self, spans: list[Span], pool: KVPool | None) -> PooledAttention | SpanAttention:
        return PooledAttention(spans, pool, self.on_accelerator) if pool else SpanAttention(spans)

    def _inputs(self, spans: list[Span], layer: int) -> torch.Tensor:
        if layer == 0:
            tokens = [t for span in spans for t in span.context.tokens[span.start : span.stop]]
            return self._embed(self.tensor([tokens]))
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
def _without_cudnn_attention() -> Iterator[None]:
    """It builds a plan for each new shape, and here hardly any shape comes twice."""
    usual = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(usual)
