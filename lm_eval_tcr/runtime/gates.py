"""Names for attention heads, and the one kind of edit that is made to them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError

SCOPES = ("context", "token")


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
    parsed = []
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
        parsed.append(head)
    return tuple(parsed)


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

    `Gate(head)` is a knockout. `offset` holds `head_dim` numbers for each head. With
    `scope="token"` the gate acts at the last position only. Equal gates share a cache.
    """

    heads: tuple[Head, ...]
    scale: float
    offset: tuple[float, ...] | None
    scope: str

    def __init__(
        self, heads: Heads, scale: float = 0.0, offset: Any = None, scope: str = "context"
    ) -> None:
        if scope not in SCOPES:
            raise TcrError(f"scope={scope!r} is unknown. Choose from: {', '.join(SCOPES)}.")
        if hasattr(offset, "flatten"):
            offset = offset.flatten().tolist()
        object.__setattr__(self, "heads", parse_heads(heads))
        object.__setattr__(self, "scale", float(scale))
        # A copy by value, so that editing the tensor later cannot outdate a cache.
        object.__setattr__(self, "offset", None if offset is None else tuple(map(float, offset)))
        object.__setattr__(self, "scope", scope)

    @property
    def first_layer(self) -> int:
        return min(head.layer for head in self.heads)

    def __str__(self) -> str:
        return "+".join(map(str, self.heads))
