"""One forward pass over many texts, which calls the model's modules layer by layer.

Prefill and decoding are the same pass here: each text brings a span of new tokens, long or short,
and its KV cache holds the tokens before them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.attention import IMPLEMENTATION, Attend
from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.gates import Gate, check_heads
from lm_eval_tcr.runtime.gating import Gating
from lm_eval_tcr.runtime.graphs import LayerGraphs, LayerInputs
from lm_eval_tcr.runtime.hooks import gated
from lm_eval_tcr.runtime.pool import KVPool
from lm_eval_tcr.runtime.pooled_attention import PooledAttention
from lm_eval_tcr.runtime.span_attention import SpanAttention


class Backbone(Layout):
    def check_gate(self, gate: Gate) -> None:
        check_heads(gate.heads, self.layer_count, self.head_count)
        if gate.offset is not None and len(gate.offset) != len(gate.heads) * self.head_dim:
            raise TcrError(
                f"The offset of gate {gate} has {len(gate.offset)} numbers. "
                f"It needs {self.head_dim} for each head."
            )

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
        with _without_cudnn_attention():
            inputs, kept = self.tensor([tokens]), torch.tensor(positions)
            output = self.model(input_ids=inputs, use_cache=False, logits_to_keep=kept)
        return output.logits[0].float()

    def _attention(self, spans: list[Span], pool: KVPool | None) -> PooledAttention | SpanAttention:
        return PooledAttention(spans, pool) if pool else SpanAttention(spans, self.device)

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
