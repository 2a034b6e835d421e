"""Random numbers that depend on what they are for, and not on batching, order or device."""

import hashlib

import torch

from lm_eval_tcr.runtime.memory import upload

LM_EVAL_SEED = 1234
_LOW_32 = 0xFFFFFFFF
_SEED_AT_IMPORT = torch.initial_seed()


def default_seed() -> int:
    """torch's seed if the program has set one, as lm-eval does, and else lm-eval's default.

    Unseeded, torch starts each process from 64 random bits, which no usual seed has.
    """
    seed = torch.initial_seed()
    return LM_EVAL_SEED if seed == _SEED_AT_IMPORT and seed > _LOW_32 else seed


def digest(*parts: object) -> str:
    """A hash of plain values that is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def keyed_integer(*parts: object) -> int:
    """A stable 62-bit hash."""
    return int(digest(*parts)[:16], 16) >> 2


def gumbel_noise(keys: list[int], tokens: torch.Tensor) -> torch.Tensor:
    """Noise for each row's key and each of its `tokens`.

    The best score plus Gumbel noise is a draw from the softmax. Unlike inverting the cumulative
    distribution, that changes under rounding only when the best two are all but tied.
    """
    seeds = upload(keys, tokens.device)[:, None]
    state = _mix(_mix(tokens ^ (seeds & _LOW_32)) ^ (seeds >> 32))
    # A rare token wins on a tiny exponential, so keep full precision at that end.
    uniform = ((state.float() + 0.5) / 2**32).clamp_(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(state: torch.Tensor) -> torch.Tensor:
    """A 32-bit hash whose multipliers are below 2**31, so that int64 never overflows."""
    state = ((state ^ (state >> 16)) * 0x21F0AAAD) & _LOW_32
    state = ((state ^ (state >> 15)) * 0x735A2D97) & _LOW_32
    return state ^ (state >> 15)
