"""A device's memory: what is free, how running out looks, and how numbers get there."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch

from lm_eval_tcr.errors import TcrError

_NO_GRADIENT = "an autograd kernel was not registered"
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def upload(values: np.ndarray | Sequence[int], device: torch.device) -> torch.Tensor:
    """Unlike `torch.tensor`, this doesn't wait for a GPU to finish its work."""
    array = values if isinstance(values, np.ndarray) else np.array(values, dtype=np.int64)
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def free_bytes(device: torch.device) -> int:
    """This process's share of what is free on the device."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "mem_get_info"):
        idle = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + idle)
    free = min([psutil.virtual_memory().available, *_container_headroom()])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _container_headroom(root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """psutil reports the host, but a container is killed at a lower limit."""
    for limit, statistics, used in _CGROUP_FILES:
        try:
            words = (root / statistics).read_text(encoding="ascii").split()
            ceiling = int((root / limit).read_text(encoding="ascii"))
            return [max(0, ceiling - int(words[words.index(used) + 1]))]
        except (OSError, ValueError):
            continue
    return []


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@contextmanager
def frozen_weights(model: torch.nn.Module, if_out_of_memory: str) -> Iterator[None]:
    """Gradients are on, but not for the weights, so no linear layer keeps its input for them."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            # Torch only warns of a kernel that has no gradient, and goes on without that part.
            warnings.filterwarnings("error", f".*{_NO_GRADIENT}")
            yield
    except UserWarning as warning:
        if _NO_GRADIENT not in str(warning):
            raise
        raise TcrError(
            f"No gradient passes through this model's kernel {str(warning).partition(': ')[0]}. "
            "Load the model unquantised, or do without gradients: --scan exact, and in a fit "
            "--scales 0 --focus 0."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TcrError(if_out_of_memory) from None
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
