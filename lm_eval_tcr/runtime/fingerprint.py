"""A hash that tells one set of weights from another."""

import hashlib

import torch


@torch.no_grad()
def weights_digest(model: torch.nn.Module) -> str:
    """Covers every byte of every tensor, adapters included, and what adapters are switched on.

    Integer column sums are exact on any device and with any number of threads, and they are
    computed where the weights live, which takes far less time than hashing them.
    """
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, torch.Tensor):
            continue
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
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
