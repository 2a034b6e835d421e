"""The general engine: each span is a call of the model's own `forward`, with its own cache.

It serves any causal model, but reads one text at a time, and a gated model runs all its layers.
A `KVCache` holds snapshots of the model's cache here. They are never changed, so texts share them.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.caches import Span
from lm_eval_tcr.runtime.hooks import gate_applied

# The argument's name has changed between releases of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_KEYS_AND_VALUES = (DynamicLayer, DynamicSlidingWindowLayer)
# A pass over one token is taken to cost as much as this many tokens of a prefill.
_TOKENS_A_STEP = 16


class GeneralEngine:
    """Runs the model once, to see what its cache is like. Unless `cached`, it then uses none."""

    def __init__(self, layout: Layout, cached: bool) -> None:
        self._layout = layout
        self._parameters = inspect.signature(layout.inner.forward).parameters
        self._cache_name = next((n for n in CACHE_NAMES if cached and n in self._parameters), None)
        outputs: list[Any] = []
        with layout.decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._forward([0], 0, None, stores=False)
        self._decoder_output = outputs[0]
        self.rolls_back = False
        _, cache = self._forward([0], 0, None, stores=self._cache_name is not None)
        self.is_cached = cache is not None
        # Keys and values can be cut off at any token. A recurrent state can't.
        self.rolls_back = type(cache) is DynamicCache and all(
            type(layer) in _KEYS_AND_VALUES for layer in cache.layers
        )

    def run(self, spans: list[Span], taps: tuple[int, ...]) -> torch.Tensor:
        """As `Backbone.run`."""
        return torch.cat([self._read(span, taps) for span in spans])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The model's `forward` without its decoder, since models scale or cap in many ways."""
        layout = self._layout
        with (
            _returning(layout.decoder, self._decoder_output),
            layout.output_embedding.register_forward_pre_hook(lambda *_: hidden[None]),
        ):
            logits = layout.model(input_ids=layout.tensor([[0]]), use_cache=False).logits
        return logits[0].float().to(layout.device)

    def _read(self, span: Span, taps: tuple[int, ...]) -> torch.Tensor:
        snapshots = (span.cache or span.context.trunk).snapshots
        start, snapshot = self._resume(span, snapshots)
        # Nothing follows a full context, and a recurrent state can't serve a shorter one.
        is_wanted = self.rolls_back or span.stop < span.context.trunk.capacity
        stores = self.is_cached and is_wanted and not torch.is_grad_enabled()
        cache, parts = _copied(snapshot), []
        if self.rolls_back and cache is not None:
            cache.crop(start - cache.get_seq_length())
        # `generate` gives a recurrent state one token at a time, and not all models take more.
        step = 1 if start and not self.rolls_back else span.stop
        for first in range(start, span.stop, step):
            tokens = span.context.tokens[first : min(first + step, span.stop)]
            with self._gated(span, first, first + len(tokens)):
                states, cache = self._forward(tokens, first, cache, stores or start > 0, taps)
            parts.append(states)
        if span.cache is not None:
            # A gate with `scope="token"` needs the state before the last token too.
            earlier = {start: snapshot} if start and not self.rolls_back else {}
            span.cache.snapshots = earlier | {span.stop: cache} if stores else {}
        return torch.cat(parts)[[position - start for position in span.outputs]]

    def _resume(self, span: Span, snapshots: dict[int, Any]) -> tuple[int, Any]:
        """The position to compute from, and a snapshot that holds at least all before it."""
        if self.rolls_back:
            length = max(snapshots, default=0)
            start = min(length, span.start)
            return start, snapshots[length] if start else None
        start = max((length for length in snapshots if length <= span.start), default=0)
        steps = span.stop - start
        # A recurrent state is updated in place, so no gradient can pass through it.
        if not start or torch.is_grad_enabled() or (steps - 1) * _TOKENS_A_STEP > span.stop:
            return 0, None
        return start, snapshots[start]

    @contextmanager
    def _gated(self, span: Span, first: int, stop: int) -> Iterator[None]:
        """For a pass that begins at position `first`, which may lie before the span."""
        layout, gate = self._layout, span.gate
        begins = {"context": 0, "response": span.context.response_from, "token": span.start}
        applied = gate and gate_applied(layout, gate, lambda: stop - begins[gate.scope])
        layout.tokens_reread = max(0, span.start - first)
        try:
            with applied or nullcontext():
                yield
        finally:
            layout.tokens_reread = 0

    def _forward(
        self, tokens: list[int], first: int, cache: Any, stores: bool, taps: tuple[int, ...] = ()
    ) -> tuple[torch.Tensor, Any]:
        """[tokens, taps + 1, hidden], and the cache, which now holds these tokens too."""
        layout, stop = self._layout, first + len(tokens)
        inputs: dict[str, Any] = {"input_ids": layout.tensor([tokens]), "use_cache": stores}
        if stores:
            # Made without a config, it evicts nothing at a sliding window, which the mask applies.
            cache = DynamicCache() if cache is None and self.rolls_back else cache
            inputs[str(self._cache_name)] = cache
            if "position_ids" in self._parameters:
                inputs["position_ids"] = layout.tensor([list(range(first, stop))])
        seen: dict[int | None, torch.Tensor] = {}

        def note_input(tap: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen[tap] = args[0] if args else kwargs["hidden_states"]

        def note_final(head: Any, args: tuple[Any, ...]) -> torch.Tensor:
            """No logits are wanted yet. Only a plain layer is sure to take no tokens at all."""
            seen[None] = args[0]
            return args[0][:, : 0 if type(head) is torch.nn.Linear else 1]

        with ExitStack() as stack:
            stack.enter_context(layout.output_embedding.register_forward_pre_hook(note_final))
            for tap in taps:
                register = layout.layers[tap].register_forward_pre_hook
                stack.enter_context(register(partial(note_input, tap), with_kwargs=True))
            output = layout.model(**inputs)
        final = seen[None]
        if any(state.shape != final.shape for state in seen.values()):
            raise TcrError(f"DoLa can't unembed the inner layers of {layout.architecture}.")
        states = torch.stack([*(seen[tap][0].to(final) for tap in taps), final[0]], dim=1)
        return states, output.get(self._cache_name) if stores else None


def _copied(cache: Any) -> Any:
    """Keys and values are replaced as they grow, and never written to, so the copy shares them."""
    layers = [layer for layer in getattr(cache, "layers", ()) if type(layer) in _KEYS_AND_VALUES]
    shared = {id(part): part for layer in layers for part in (layer.keys, layer.values)}
    return copy.deepcopy(cache, shared)


@contextmanager
def _returning(module: torch.nn.Module, output: Any) -> Iterator[None]:
    """accelerate, too, puts a `forward` on the instance."""
    usual = vars(module).get("forward")
    vars(module)["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del vars(module)["forward"]
        if usual:
            vars(module)["forward"] = usual
