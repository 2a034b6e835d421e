"""The fastest linear kernel on this CPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from statistics import median

import torch
import torch.nn.functional as F

from lm_eval_tcr.runtime.memory import free_bytes

TRIALS = 15
# From this trial on, a kernel is out if even its best time is this many times the leader's median.
_FEWEST_TRIALS, _HOPELESS = 3, 1.15
Kernel = Callable[[torch.nn.Linear, torch.Tensor], torch.Tensor]


class LinearKernels:
    """Tries each kernel on the first calls of each shape, then keeps the quickest.

    Real calls are the fair test: in a timing loop the weights would sit in the CPU's cache.
    bfloat16 always takes the packed kernel: there, a choice by timing could change the text.
    Packed weights are a copy, so an instance must not outlive a change to the model.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [
            module
            for module in model.modules()
            if type(module) is torch.nn.Linear
            and "forward" not in vars(module)
            and type(module.weight) is torch.nn.Parameter
            and module.weight.device.type == "cpu"
            and module.weight.dtype in (torch.float32, torch.bfloat16)
        ]
        self.kernels: list[Kernel] = [_plain, _transposed]
        size = sum(module.weight.nbytes for module in self._modules)
        self.packed_bytes = 0
        packable = all(_has_packed_kernel(module.weight.dtype) for module in self._modules)
        if size and packable and 3 * size < free_bytes(torch.device("cpu")):
            self.kernels.append(self._prepacked)
            self.packed_bytes = size
        self._packed: dict[torch.nn.Linear, torch.Tensor] = {}
        # For each shape, the kernels that are still in the running.
        self._timings: dict[tuple[int, ...], dict[Kernel, list[float]]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        for module in self._modules:
            vars(module)["forward"] = partial(self._forward, module)
        try:
            yield
        finally:
            for module in self._modules:
                del vars(module)["forward"]

    def _forward(self, module: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        if module.weight.dtype == torch.bfloat16:
            return (self._prepacked if self.packed_bytes else _plain)(module, inputs)
        rows = inputs.numel() // module.in_features
        shape = (module.in_features, module.out_features, rows.bit_length())
        timings = self._timings.get(shape) or {kernel: [] for kernel in self.kernels}
        if len(timings) == 1:
            return next(iter(timings))(module, inputs)
        if self.packed_bytes:
            self._pack(module)
        kernel = min(timings, key=lambda each: len(timings[each]))
        began = time.perf_counter()
        output = kernel(module, inputs)
        timings[kernel].append((time.perf_counter() - began) / max(rows, 1))
        self._timings[shape] = _contenders(timings)
        return output

    def _pack(self, module: torch.nn.Linear) -> torch.Tensor:
        if module not in self._packed:
            self._packed[module] = torch.ops.mkldnn._reorder_linear_weight(module.weight, 64)
        return self._packed[module]

    def _prepacked(self, module: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        weight = self._pack(module)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, module.bias, "none", [], "")


def _contenders(timings: dict[Kernel, list[float]]) -> dict[Kernel, list[float]]:
    """By the median, since one lucky call must not choose a slow kernel for the whole run."""
    trials = min(map(len, timings.values()))
    if trials < _FEWEST_TRIALS:
        return timings
    leader = min(timings, key=lambda kernel: median(timings[kernel]))
    if trials == TRIALS:
        return {leader: timings[leader]}
    limit = _HOPELESS * median(timings[leader])
    return {kernel: times for kernel, times in timings.items() if min(times) <= limit}


def _plain(module: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return F.linear(inputs, module.weight, module.bias)


def _transposed(module: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    output = (module.weight @ inputs.reshape(-1, module.in_features).T).T.contiguous()
    if module.bias is not None:
        output += module.bias
    return output.view(*inputs.shape[:-1], module.out_features)


@cache
def _has_packed_kernel(dtype: torch.dtype) -> bool:
    """oneDNN's operators are private to torch, and absent from some builds."""
    ones = torch.ones(2, 8, dtype=dtype)
    try:
        weight = torch.ops.mkldnn._reorder_linear_weight(torch.eye(8, dtype=dtype), 64)
        output = torch.ops.mkldnn._linear_pointwise(ones, weight, None, "none", [], "")
    except (AttributeError, RuntimeError):
        return False
    return bool((output == 1).all())
