"""A small set of heads that serves every key error type (the paper's appendix G.1)."""

from collections.abc import Mapping
from typing import Any


def cover(roles: Mapping[str, Mapping[str, Any]], size: int) -> list[str]:
    """Greedy set cover of the types in `roles`, each as `head_roles` gives it.

    Heads are then added, up to `size`: first those that repair sites which the others don't.
    """
    located: dict[str, set[str]] = {}
    for kind, role in roles.items():
        for head in role["repairing"]:
            located.setdefault(head, set()).add(kind)
    chosen: list[str] = []
    uncovered = {kind for kinds in located.values() for kind in kinds}
    repaired: dict[str, set[int]] = {kind: set() for kind in roles}

    def new_repairs(head: str) -> float:
        return sum(
            len(set(role["effects"][head]["repairs"]) - repaired[kind]) / role["error_sites"]
            for kind, role in roles.items()
            if head in role["effects"]
        )

    def merit(head: str) -> tuple[float, ...]:
        gain = -sum(roles[kind]["effects"][head]["on_right"] for kind in sorted(located[head]))
        return len(located[head] & uncovered), new_repairs(head), gain

    while rest := [head for head in located if head not in chosen]:
        if not uncovered and len(chosen) >= size:
            break
        best = max(rest, key=merit)
        chosen.append(best)
        uncovered -= located[best]
        for kind, role in roles.items():
            repaired[kind].update(role["effects"].get(best, {}).get("repairs", ()))
    return chosen
