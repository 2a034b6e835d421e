"""A bias on attention that depends on how a key relates to the step that is being written.

Each token has a label: the part of the text that it lies in, and a step's number. Item k of the
question and step k of the response both have the number k. A head's bias is then looked up by the
query's part, the key's part and the difference of their numbers, as relative positions are in T5.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from lm_eval_tcr.runtime.memory import upload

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

    def table(self, layer: int, key_heads: int) -> torch.Tensor:
        """[kv heads, 1, group, relations], with a zero for `UNRELATED`."""
        padded = torch.nn.functional.pad(self.biases[layer].flatten(1), (0, 1))
        return padded.unflatten(0, (key_heads, 1, -1))

    def to(self, device: torch.device) -> "Focus":
        return Focus(self.biases.to(device), self.scales.to(device))


class BiasLookup:
    """The bias of several texts in any layer. It is looked up once for all the queries of a step.

    `labels` has those of each text's queries and of its keys. All texts have as many keys.
    """

    def __init__(self, labels: list[tuple[np.ndarray, np.ndarray]], device: torch.device) -> None:
        steps: list[int] = []
        keys, step_of = [], []
        for asking, seen in labels:
            distinct, inverse = np.unique(asking, return_inverse=True)
            step_of.append(len(steps) + inverse)
            steps += distinct.tolist()
            keys += [seen] * len(distinct)
        self._places = relations(upload(steps, device)[:, None], upload(np.array(keys), device))
        self._step_of = upload(np.concatenate(step_of), device)

    def __call__(self, table: torch.Tensor) -> torch.Tensor:
        """From `Focus.table` to [kv heads, queries * group, keys]."""
        shape = len(table), len(self._places), table.shape[2], -1
        by_step = table.expand(shape).gather(3, self._places[:, None].expand(shape))
        return by_step.index_select(1, self._step_of).flatten(1, 2)
