"""A bias on attention that depends on how a key relates to the step that is being written.

Each token has a label: the part of the text that it lies in, and a step's number. Item k of the
question and step k of the response both have the number k. A head's bias is then looked up by the
query's part, the key's part and the difference of their numbers, as relative positions are in T5.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch

# Differences in step number beyond these count as these.
EARLIEST, LATEST = -7, 2
OFFSETS = range(EARLIEST, LATEST + 1)


class Part(IntEnum):
    """Stored biases are laid out in this order."""

    CONTEXT = 0  # the system prompt and the demonstrations
    QUESTION = 1  # the question's words before its items, or between two lists of them
    ITEM = 2
    TAIL = 3  # all of the prompt that follows the last item
    # The response: before its first item, at an item, and after its last.
    OPENING = 4
    STEP = 5
    CLOSING = 6
    # The very first token, which heads use as a sink, and text for which focus stands aside.
    NONE = 7


QUERY_PARTS = (Part.OPENING, Part.STEP, Part.CLOSING)
TABLE_SHAPE = (len(QUERY_PARTS), int(Part.NONE), len(OFFSETS))
UNRELATED = TABLE_SHAPE[0] * TABLE_SHAPE[1] * TABLE_SHAPE[2]


def label(part: Part, step: int = 0) -> int:
    return step * len(Part) + part


def is_focused(labels: torch.Tensor) -> torch.Tensor:
    """Whether the bias and the scales act on the queries of these tokens."""
    parts = labels % len(Part)
    return (parts >= Part.OPENING) & (parts <= Part.CLOSING)


def relations(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """From labels that broadcast together, to places in the last dimension of `Focus.table`."""
    parts = keys % len(Part)
    offsets = (keys // len(Part) - queries // len(Part)).clamp(EARLIEST, LATEST) - EARLIEST
    places = ((queries % len(Part) - Part.OPENING) * Part.NONE + parts) * len(OFFSETS) + offsets
    return torch.where(is_focused(queries) & (parts != Part.NONE), places, UNRELATED)


@dataclass(frozen=True, eq=False)
class Focus:
    """`biases` is [layers, heads, *TABLE_SHAPE]. `scales` multiply the heads' outputs."""

    biases: torch.Tensor
    scales: torch.Tensor

    def table(self, layer: int) -> torch.Tensor:
        """[heads, relations], with a zero for `UNRELATED`."""
        return torch.nn.functional.pad(self.biases[layer].flatten(1), (0, 1))

    def to(self, device: torch.device) -> "Focus":
        return Focus(self.biases.to(device), self.scales.to(device))
