"""torch's FlashAttention, made to read each text's keys where they lie in the pool.

It takes 16-bit numbers on a recent GPU, and neither a bias nor a soft cap.
"""

import logging
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from lm_eval_tcr.errors import first_line
from lm_eval_tcr.runtime.attention import Options, causal_mask, masked_attention
from lm_eval_tcr.runtime.memory import is_out_of_memory, upload

logger = logging.getLogger(__name__)

# The kernel computes this many queries of a head together, however few there are.
_TILE = 128
# Queries, keys and a window, which between them take each of the kernel's ways.
CASES = ((1, 100, None), (1, 600, None), (1, 600, 300), (40, 600, None), (40, 600, 300))


class Sequences(NamedTuple):
    """The kernel's view of a pass, the same in every layer that has one window."""

    query_bounds: torch.Tensor
    key_starts: list[torch.Tensor]  # for each layer
    key_counts: torch.Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(
        cls,
        slots: np.ndarray,
        positions: np.ndarray,
        lengths: np.ndarray,
        window: int | None,
        group: int,
        device: torch.device,
    ) -> "Sequences":
        """`slots` is [layers, tokens]: where the first key of each token's text lies.

        Where spans are short, each token is a sequence of its own. The kernel then puts the `group`
        heads that share a key head in one tile.
        """
        if len(positions) <= group * np.ceil(lengths / _TILE).sum():
            lengths = np.ones_like(positions)
        bounds = np.append(0, lengths.cumsum())
        firsts = (positions[bounds[:-1]] + 1 - window).clip(0) if window else 0
        counts = positions[bounds[1:] - 1] + 1 - firsts
        table = np.zeros((2 + len(slots), len(bounds)), dtype=np.int32)
        table[0], table[1, :-1], table[2:, :-1] = bounds, counts, slots[:, bounds[:-1]] + firsts
        query_bounds, key_counts, *key_starts = upload(table, device).unbind()
        return cls(query_bounds, key_starts, key_counts[:-1], int(lengths.max()), int(counts.max()))


def flash_attention(
    query: torch.Tensor, stored: torch.Tensor, sequences: Sequences, options: Options
) -> torch.Tensor:
    """`stored` is a layer of the pool: [slots, 2, kv heads, dim]."""
    is_causal = sequences.most_queries > 1
    window = options.window if is_causal else None
    # The public function can't be told where each sequence's keys begin and end.
    return torch.ops.aten._flash_attention_forward.default(
        query,
        *stored.unbind(1),
        sequences.query_bounds,
        sequences.key_starts[options.layer],
        sequences.most_queries,
        sequences.most_keys,
        0.0,
        is_causal,
        False,
        scale=options.scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
        seqused_k=sequences.key_counts,
    )[0]


@cache
def has_flash(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, dim: int
) -> bool:
    """The operator is private to torch, so it is first compared with the public one."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    reason = "it gives other numbers"
    try:
        if all(_agrees(device, dtype, heads, key_heads, dim, *case) for case in CASES):
            return True
    except (AttributeError, RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        reason = first_line(error)
    logger.warning("FlashAttention doesn't work here (%s), so decoding is slower.", reason)
    return False


def _agrees(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    dim: int,
    length: int,
    longest: int,
    window: int | None,
) -> bool:
    generator, group = torch.Generator(device).manual_seed(0), heads // key_heads
    stored = torch.randn(800, 2, key_heads, dim, generator=generator, device=device, dtype=dtype)
    query = torch.randn(2 * length, heads, dim, generator=generator, device=device, dtype=dtype)
    starts, stops, options = (150, 7), (longest, 90), Options(0, window, dim**-0.5, None)
    expected = []
    for start, stop, asking in zip(starts, stops, query.split(length), strict=True):
        seen = torch.arange(stop, device=device)
        mask = causal_mask(seen[-length:], seen, window, 1, dtype)
        history = stored[start : start + stop].repeat_interleave(group, 2).permute(1, 2, 0, 3)
        keys, values = history[:, None].unbind()
        expected.append(masked_attention(asking.transpose(0, 1)[None], keys, values, mask, options))
    positions = np.concatenate([np.arange(stop - length, stop) for stop in stops])
    slots, lengths = np.repeat(starts, length)[None], np.array([length, length])
    sequences = Sequences.of(slots, positions, lengths, window, group, device)
    output = flash_attention(query, stored, sequences, options)
    plain = torch.cat(expected, dim=2)[0].transpose(0, 1).float()
    return bool((output - plain).norm() < 0.02 * plain.norm())
