"""One forward pass over many texts, which calls the model's modules layer by layer.

Prefill and decoding are the same pass here: each text brings a span of new tokens, long or short,
and its KV cache holds the tokens before them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.attention import IMPLEMENTATION, Packing
from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.gates import Gate, check_heads
from lm_eval_tcr.runtime.hooks import gated


class Backbone(Layout):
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
        positions = self.tensor([[p for span in spans for p in span.positions]])
        wanted, offset = [], 0
        for span in spans:
            wanted += [offset + position - span.start for position in span.outputs]
            offset += len(span)
        picks = self.tensor(wanted)
        parts: list[torch.Tensor] = []
        tapped, joined = {}, 0
        with self._packed_attention(), _without_cudnn_attention(), gated(self, _gates_of(spans)):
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
                parts[0] = self.layers[index](
                    hidden,
                    attention_mask=None,
                    position_ids=position_ids,
                    position_embeddings=angles[self._rotary_arguments[index]],
                    tcr_packing=packing,
                )
        final = self.norm(parts[0][0, picks.to(parts[0].device)])
        return torch.stack([*(tapped[index].to(final) for index in taps), final], dim=1)

    def uncached_logits(self, tokens: list[int], positions: list[int]) -> torch.Tensor:
        """From the model's `forward`, through which gradients pass."""
        with _without_cudnn_attention():
            inputs, kept = self.tensor([tokens]), torch.tensor(positions)
            output = self.model(input_ids=inputs, use_cache=False, logits_to_keep=kept)
        return output.logits[0].float()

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


def _gates_of(spans: list[Span]) -> list[tuple[slice, Gate]]:
    """Each gate with its tokens in the pass. Neighbouring spans of one gate share a slice."""
    gates: list[tuple[slice, Gate]] = []
    begin = 0
    for span in spans:
        if span.gate is not None:
            continues = gates and gates[-1][1] is span.gate and gates[-1][0].stop == begin
            start = gates.pop()[0].start if continues else begin
            gates.append((slice(start, begin + len(span)), span.gate))
        begin += len(span)
    return gates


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
