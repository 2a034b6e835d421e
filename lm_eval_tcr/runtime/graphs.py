"""Replays the model's layers from CUDA graphs, since launching their kernels takes the host longer
than running them takes the GPU.

A layer is captured in two graphs, one on each side of its attention, for a few numbers of tokens.
Attention runs between them as usual. So no graph depends on the rows, their lengths or the pool,
and a branch can still join at any layer.
"""

import gc
import logging
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from lm_eval_tcr.errors import first_line
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.attention import Attend, Options
from lm_eval_tcr.runtime.memory import is_out_of_memory

logger = logging.getLogger(__name__)

# A pass is padded to the next of these. A longer one keeps the GPU busy without graphs.
SIZES = (16, 64, 128, 192, 256, 384, 512, 768)
# A capture costs about as much as this many calls, so a shape must first come up that often.
EAGER_CALLS = 2
# cuBLAS keeps a workspace for each stream, and destroying a graph frees that of its stream. So
# streams are used again, but never by two decodings at once.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class LayerInputs(NamedTuple):
    """In each tensor, the tokens run along the second dimension."""

    hidden: torch.Tensor
    position_ids: torch.Tensor
    angles: tuple[torch.Tensor, ...]
    # The gates: what multiplies each head's output, and what is added to it.
    scales: torch.Tensor | None
    offsets: torch.Tensor | None


CallLayer = Callable[[int, LayerInputs, Attend], torch.Tensor]


class _Captured(NamedTuple):
    before: Any
    after: Any
    options: Options


class Cuda:
    """All that capturing needs of the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, torch.cuda.graph_pool_handle()
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self._stream)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Graphs can't be captured on the default stream."""
        usual, stream = torch.cuda.current_stream(self._device), self._stream
        stream.wait_stream(usual)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            usual.wait_stream(stream)

    @contextmanager
    def never_waiting(self) -> Iterator[None]:
        """Code that waits for the GPU raises an error here. In a capture it would do damage."""
        usual = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(usual)

    def begin(self) -> Any:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        return graph


def graphs_for(layout: Layout, call_layer: CallLayer) -> "LayerGraphs | None":
    """None, with the reason logged, where a replay could differ from a call."""
    if not layout.on_accelerator:
        return None
    is_cuda = layout.device.type == "cuda"
    if reason := obstacle(layout) or (None if is_cuda else f"the device is {layout.device.type}"):
        _say_eager(reason)
        return None
    return LayerGraphs(layout, call_layer, Cuda(layout.device))


def obstacle(layout: Layout) -> str | None:
    if any(weight.device != layout.device for m in layout.layers for weight in m.parameters()):
        return "the model is split between devices"
    is_offloaded = any(hasattr(m, "_hf_hook") for layer in layout.layers for m in layer.modules())
    if is_offloaded or any(any(_hooks_of(layer)) for layer in layout.layers):
        return "the model's layers have hooks"
    if layout.is_quantised:
        return "the model is quantised"
    return "autocast is on" if torch.is_autocast_enabled(layout.device.type) else None


def _hooks_of(layer: torch.nn.Module) -> list[dict[int, Any]]:
    """torch's own tables, so a hook that is added later shows in them too."""
    tables = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
    return tables + [t for m in layer.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]


def _say_eager(reason: str) -> None:
    logger.warning("Decoding runs without CUDA graphs, and so more slowly: %s.", reason)


class LayerGraphs:
    """Stands in for `call_layer`. A result is valid until the next call.

    Graphs hold the weights' addresses, so an instance must not outlive a change to the model.
    """

    def __init__(self, layout: Layout, call_layer: CallLayer, cuda: Cuda) -> None:
        self._call_layer, self._cuda = call_layer, cuda
        self._hooks = [_hooks_of(layer) for layer in layout.layers]
        self.captured: dict[tuple[int, Hashable], _Captured] = {}
        self._calls: Counter[tuple[int, Hashable]] = Counter()
        # The layers and the shapes of which a replay has been compared with a call.
        self._checked: set[Hashable] = set()
        self._has_failed = False
        # What all graphs read and write, and the tensor that each buffer was last filled from.
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._sources: dict[Hashable, torch.Tensor] = {}
        self._views: tuple[torch.Tensor, ...] = ()

    def __call__(self, layer: int, inputs: LayerInputs, attend: Attend) -> torch.Tensor:
        count = inputs.hidden.shape[1]
        size = next((size for size in SIZES if size >= count), None)
        if size is None or self._has_failed or any(self._hooks[layer]):
            return self._call_layer(layer, inputs, attend)
        key = layer, (size, inputs.scales is None, inputs.offsets is None)
        if key not in self.captured:
            self._calls[key] += 1
            if self._calls[key] <= EAGER_CALLS:
                return self._call_layer(layer, inputs, attend)
            # It may lie in a buffer, which the check of a capture overwrites.
            inputs = inputs._replace(hidden=inputs.hidden.clone())
            if not self._try_capture(key, size, inputs):
                return self._call_layer(layer, inputs, attend)
        return self._replay(self.captured[key], inputs, attend)

    def _replay(self, captured: _Captured, inputs: LayerInputs, attend: Attend) -> torch.Tensor:
        count = inputs.hidden.shape[1]
        self._load(inputs)
        if not self._views or len(self._views[0]) != count:
            views = [self._buffers[name][0, :count] for name in ("query", "fresh", "heads")]
            self._views = *views, self._buffers["hidden"][:, :count]
        query, fresh, heads, hidden = self._views
        captured.before.replay()
        heads.copy_(attend(query, fresh, captured.options))
        captured.after.replay()
        self._sources["hidden"] = hidden
        return hidden

    def _load(self, inputs: LayerInputs) -> None:
        names = ("hidden", "position_ids", "scales", "offsets", *range(len(inputs.angles)))
        tensors = (*inputs[:2], *inputs[3:], *inputs.angles)
        for name, tensor in zip(names, tensors, strict=True):
            if tensor is not None and tensor is not self._sources.get(name):
                self._buffer(name, tensor, tensor.shape[1]).copy_(tensor)
                self._sources[name] = tensor

    def _buffer(self, name: Hashable, like: torch.Tensor, size: int) -> torch.Tensor:
        if name not in self._buffers:
            self._buffers[name] = like.new_zeros((1, SIZES[-1], *like.shape[2:]))
        buffer = self._buffers[name]
        if buffer.shape[2:] != like.shape[2:] or buffer.dtype != like.dtype:
            raise RuntimeError("the layers differ in their shapes or types")
        return buffer[:, :size]

    def _try_capture(self, key: tuple[int, Hashable], size: int, inputs: LayerInputs) -> bool:
        layer, shape = key
        try:
            self._load(inputs)
            padded = LayerInputs(
                self._buffers["hidden"][:, :size],
                self._buffers["position_ids"][:, :size],
                tuple(self._buffers[n][:, :size] for n in range(len(inputs.angles))),
                None if inputs.scales is None else self._buffers["scales"][:, :size],
                None if inputs.offsets is None else self._buffers["offsets"][:, :size],
            )
            if self._checked >= {layer, shape}:
                self.captured[key] = self._capture(layer, padded)
            else:
                self.captured[key] = self._capture_and_check(layer, padded, inputs)
                self._checked |= {layer, shape}
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            self._has_failed = True
            _say_eager(f"a layer can't be captured ({first_line(error)})")
        return not self._has_failed

    def _capture_and_check(self, layer: int, padded: LayerInputs, inputs: LayerInputs) -> _Captured:
        """The plain call also warms the libraries up, and makes the buffers of attention."""
        count, expected, replayed = inputs.hidden.shape[1], [], []

        def echo(query: torch.Tensor, fresh: torch.Tensor, _: Options) -> torch.Tensor:
            expected.append(fresh[:count].clone())
            return self._hand_over(query, fresh).copy_(query)

        def echo_replay(query: torch.Tensor, fresh: torch.Tensor, _: Options) -> torch.Tensor:
            replayed.append(fresh)
            return query

        with self._cuda.aside(), self._cuda.never_waiting():
            expected.append(self._call_layer(layer, padded, echo)[:, :count])
        captured = self._capture(layer, padded)
        for name in ("query", "fresh"):
            self._buffers[name].zero_()  # The plain call left the right values there.
        replayed.append(self._replay(captured, inputs, echo_replay))
        for output, wanted in zip(replayed, expected, strict=True):
            if not torch.allclose(output, wanted, rtol=1e-2, atol=1e-3, equal_nan=True):
                raise RuntimeError("its replay gives other numbers")
        return captured

    def _capture(self, layer: int, padded: LayerInputs) -> _Captured:
        graphs: list[Any] = []
        options: list[Options] = []

        def interrupt(query: torch.Tensor, fresh: torch.Tensor, given: Options) -> torch.Tensor:
            heads = self._hand_over(query, fresh)
            graphs[-1].capture_end()
            graphs.append(self._cuda.begin())
            options.append(given)
            return heads

        with self._cuda.aside(), _without_garbage_collection():
            graphs.append(self._cuda.begin())
            try:
                padded.hidden.copy_(self._call_layer(layer, padded, interrupt))
            except BaseException:
                with suppress(RuntimeError):
                    graphs[-1].capture_end()
                raise
            graphs[-1].capture_end()
        before, after = graphs
        return _Captured(before, after, *options)

    def _hand_over(self, query: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
        """Puts attention's inputs where a replay finds them, and returns its output's place."""
        for name, tensor in (("query", query[None]), ("fresh", fresh[None])):
            self._buffer(name, tensor, len(query)).copy_(tensor)
        return self._buffer("heads", query[None], len(query))[0]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
