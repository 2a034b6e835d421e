"""Names for attention heads, and the one kind of edit that is made to them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError

SCOPES = ("context", "response", "token")


class Head(NamedTuple):
    """A query head. Both numbers count from 0."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}:{self.head}"


Heads = str | Head | Iterable[str | tuple[int, int]]


def parse_heads(heads: Heads) -> tuple[Head, ...]:
    """Read `"0:7+3:11"`, one `Head`, or a list of either or of `(layer, head)` pairs."""
    items: list[Any]
    if isinstance(heads, str):
        items = re.split(r"[+;]", heads)
    elif isinstance(heads, Head) or not isinstance(heads, Iterable):
        items = [heads]
    else:
        items = list(heads)
    parsed: dict[Head, None] = {}
    for item in items or [""]:
        text = ":".join(map(str, item)) if isinstance(item, tuple | list) else str(item)
        match = re.fullmatch(r"\s*([0-9]{1,6}):([0-9]{1,6})\s*", text)
        if not match:
            raise TcrError(
                f"heads={heads!r} is not a list of heads. Write layer:head pairs, counted from 0 "
                "and joined by '+', as in heads=0:7+3:11 (in YAML, quote it)."
            )
        head = Head(int(match[1]), int(match[2]))
        if head in parsed:
            raise TcrError(f"heads names {head} twice. Give each head once.")
        parsed[head] = None
    return tuple(parsed)


def heads_text(heads: Iterable[Head]) -> str:
    return "+".join(map(str, heads))


def check_heads(heads: Iterable[Head], layers: int, heads_per_layer: int) -> None:
    for head in heads:
        if head.layer >= layers or head.head >= heads_per_layer:
            raise TcrError(
                f"Head {head} is out of range: this model has layers 0 to {layers - 1} "
                f"and heads 0 to {heads_per_layer - 1}. Correct `heads`."
            )


@dataclass(frozen=True, init=False)
class Gate:
    """Turns each head's slice z of the output projection's input into `scale * z + offset`.

    `Gate(head)` is a knockout. `scale` is one number, or one for each head, and `offset` holds
    `head_dim` numbers for each head. With `scope="response"` the gate acts from the prompt's last
    token on, and with `"token"` at the last position only. Equal gates share a cache.
    """

    heads: tuple[Head, ...]
    scale: float | tuple[float, ...]
    offset: tuple[float, ...] | None
    scope: str

    def __init__(
        self, heads: Heads, scale: Any = 0.0, offset: Any = None, scope: str = "context"
    ) -> None:
        if scope not in SCOPES:
            raise TcrError(f"scope={scope!r} is unknown. Choose from: {', '.join(SCOPES)}.")
        if hasattr(offset, "flatten"):
            offset = offset.flatten().tolist()
        object.__setattr__(self, "heads", parse_heads(heads))
        # Copies by value, so that editing a tensor later cannot outdate a cache.
        object.__setattr__(self, "scale", _scale(scale, len(self.heads)))
        object.__setattr__(self, "offset", None if offset is None else tuple(map(float, offset)))
        object.__setattr__(self, "scope", scope)

    @cached_property
    def by_layer(self) -> dict[int, list[int]]:
        """The places in `heads` of each layer's heads."""
        places: dict[int, list[int]] = {}
        for place, head in enumerate(self.heads):
            places.setdefault(head.layer, []).append(place)
        return places

    @property
    def first_layer(self) -> int:
        return min(self.by_layer)

    @property
    def scales(self) -> tuple[float, ...]:
        """One for each head."""
        return self.scale if isinstance(self.scale, tuple) else (self.scale,) * len(self.heads)

    def offsets(self, widths: Iterable[int]) -> list[list[float]] | None:
        """One for each head, given the heads' widths."""
        numbers = iter(self.offset or ())
        return [list(islice(numbers, width)) for width in widths] if self.offset else None

    def __hash__(self) -> int:
        """Of a part only: a gate may hold thousands of numbers, and is looked up for each row."""
        return hash((self.heads[:4], self.scope))

    def __str__(self) -> str:
        if isinstance(self.scale, tuple):
            return f"{len(self.heads)} rescaled"
        return heads_text(self.heads)


def rescaling(scales: Any) -> Gate:
    """The gate of `combine=rescale`, from a tensor of [layers, heads]."""
    layers, heads = map(range, scales.shape)
    return Gate([(layer, head) for layer in layers for head in heads], scales, scope="response")


def _scale(scale: Any, heads: int) -> float | tuple[float, ...]:
    if hasattr(scale, "flatten"):
        scale = scale.flatten().tolist()
    scales = tuple(map(float, scale if isinstance(scale, list | tuple) else [scale]))
    if len(scales) not in (1, heads):
        raise TcrError(f"A gate on {heads} heads takes one scale or {heads}, not {len(scales)}.")
    return scales if len(scales) > 1 else scales[0]
