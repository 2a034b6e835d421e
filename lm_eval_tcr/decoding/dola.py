"""DoLa (Chuang et al., 2024), to the behaviour of transformers 4.55.4 at batch size 1."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from lm_eval_tcr.errors import TcrError

PLAUSIBLE_SHARE = 0.1
DEFAULT_PENALTY = 1.2
_POSITIONS_AT_ONCE = 32


def candidate_layers(mode: str, choice: Any, config: Any) -> tuple[int, ...]:
    """Layer i stands for the residual stream that enters it. Other modes have none."""
    if mode != "dola":
        if choice is not None:
            raise TcrError(f"dola_layers has no effect with mode={mode}. Add mode=dola.")
        return ()
    layer_count, tied = config.num_hidden_layers, getattr(config, "tie_word_embeddings", False)
    half, deep = layer_count // 2, layer_count > 40
    if choice in (None, "low"):
        # With tied embeddings, an exit at layer 0 would only repeat the input token.
        start = min(2, layer_count - 1) if tied else 0
        return tuple(range(start, 20 if deep else half, 2)) or (start,)
    if choice == "high":
        return tuple(range(layer_count - 20 if deep else half, layer_count, 2))
    words = map(str, choice) if isinstance(choice, list | tuple) else re.split("[+;]", str(choice))
    numbers = {str(layer): layer for layer in range(layer_count)}
    layers = [numbers.get(word.strip(), -1) for word in words]
    if not layers or -1 in layers:
        raise TcrError(
            f"dola_layers={choice!r} must be low, high, "
            f"or layers from 0 to {layer_count - 1} joined by '+'."
        )
    return tuple(dict.fromkeys(layers))


def contrast(
    early: torch.Tensor,
    unembed: Callable[[torch.Tensor], torch.Tensor],
    logits: torch.Tensor,
    allowed_logits: torch.Tensor,
) -> torch.Tensor:
    """Contrasts each position with its own most distant layer of `early` [positions, layers, _].

    Where one token alone is plausible, the contrast can't change the outcome, and the early
    exits, which cost more than a small model's whole forward pass, are skipped.
    """
    floor = allowed_logits.amax(1, keepdim=True) + math.log(PLAUSIBLE_SHARE)
    implausible = allowed_logits < floor
    scores = allowed_logits.masked_fill(implausible, -torch.inf)
    contested = (implausible.sum(1) < logits.shape[1] - 1).nonzero()[:, 0]
    for rows in contested.split(_POSITIONS_AT_ONCE) if len(contested) else ():
        mature = logits[rows].log_softmax(-1)[:, None]
        premature = unembed(early[rows.to(early.device)]).float().log_softmax(-1)
        middle = (mature.exp() + premature.exp()) / 2
        # KL(M‖P) + KL(M‖Q)
        distance = (2 * torch.xlogy(middle, middle) - middle * (mature + premature)).sum(-1)
        chosen = premature[torch.arange(len(rows), device=rows.device), distance.argmax(1)]
        scores[rows] = (mature[:, 0] - chosen).masked_fill(implausible[rows], -torch.inf)
    return scores
