"""What tells one set of weights from another."""

import hashlib
import json
from typing import Any

import torch

_SAMPLED, _STRIDE = 16, 2_654_435_761
_ADAPTER = "adapter/"
_WRAPPERS = ("base_layer", "original_module")
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# They change no prediction, or are covered by the weights and the sampling settings.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "use_cache", "dtype"}
_INCIDENTAL |= {"pad_token_id", "bos_token_id", "eos_token_id"}


@torch.no_grad()
def weights_digest(model: torch.nn.Module, offloaded: bool = True) -> str:
    """Covers every byte of every tensor, adapters included, and what adapters are switched on.

    Integer column sums are exact on any device and with any number of threads, and they are
    computed where the weights live, which takes far less time than hashing them. The sums
    wrap, so they see any training or rounding, but not a matrix that is exactly negated.
    Work folders with no record of the config have the digest of `offloaded=False`.
    """
    digest = hashlib.sha256()
    for name, tensor in _tensors(model).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        tensor = _fetched(model, name, tensor) if offloaded else tensor
        if tensor.is_meta or tensor.numel() == 0:
            continue
        kind = {4: torch.int32, 2: torch.int16}.get(tensor.element_size(), torch.uint8)
        rows = tensor.shape[0] if tensor.dim() > 1 else 1
        bits = tensor.contiguous().view(rows, -1).view(kind)
        for dim in (0, 1):
            digest.update(bits.sum(dim, dtype=kind).cpu().numpy().tobytes())
    for module in model.modules():
        if hasattr(module, "base_layer"):
            switches = ("active_adapters", "disable_adapters", "scaling")
            digest.update(repr([getattr(module, name, None) for name in switches]).encode())
    return digest.hexdigest()


@torch.no_grad()
def sample_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A few numbers of each weight. Unlike a hash, they can be compared across dtypes."""
    adapters = list(getattr(model, "peft_config", {}))
    sample = {}
    for name, stored in model.named_parameters():
        weight = _fetched(model, name, stored)
        if weight.is_meta or weight.dtype not in _PLAIN_DTYPES:
            continue  # Without values, or quantised.
        parts = name.removeprefix("base_model.model.").split(".")
        owner = _ADAPTER if set(parts) & set(adapters) else ""
        parts = [part for part in parts if part not in (*adapters, *_WRAPPERS)]
        places = [(index * _STRIDE) % weight.numel() for index in range(1, _SAMPLED + 1)]
        sample[f"{owner}{'.'.join(parts)}#{weight.numel()}"] = weight.flatten()[places].cpu()
    return sample


def config_of(model: Any) -> dict[str, Any]:
    """Equal weights predict otherwise with another window, say, or another RoPE."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    return {name: value for name, value in config.items() if name not in _INCIDENTAL}


def _tensors(model: Any) -> dict[str, Any]:
    """On a CPU, bitsandbytes unpacks 4-bit weights for `state_dict`, which ruins the model."""
    if getattr(model, "is_quantized", False) and model.device.type == "cpu":
        return dict(model.named_parameters()) | dict(model.named_buffers())
    return model.state_dict()


def _fetched(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An offloaded tensor's values, which accelerate's hook on a module above it holds."""
    parts = name.split(".")
    for depth in reversed(range(len(parts) if tensor.is_meta else 0)):
        module = model.get_submodule(".".join(parts[:depth]))
        hooks: list[Any] = [getattr(module, "_hf_hook", None)]
        while hooks:
            hook = hooks.pop()
            hooks += getattr(hook, "hooks", ())
            if (stored := getattr(hook, "weights_map", None)) is not None and hook.offload:
                # A checkpoint on disk may have another dtype than the model.
                return stored[".".join(parts[depth:])].to(tensor.dtype)
    return tensor


def difference(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> str | None:
    """What tells two samples apart: "weights", "adapters", or None if only rounding does."""
    adapters = {name for name in {*first, *second} if name.startswith(_ADAPTER)}
    shared = set(first) & set(second)
    same = {name for name in shared if _same(first[name], second[name])}
    if not shared - adapters or shared - adapters - same:
        return "weights"
    return "adapters" if adapters - same else None


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if {first.dtype, second.dtype} == {torch.float16, torch.bfloat16}:
        # The two dtypes round the checkpoint differently.
        return torch.allclose(first.float(), second.float(), rtol=2**-7, atol=2**-24)
    coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(first.to(coarser), second.to(coarser))
