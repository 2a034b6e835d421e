"""A small set of heads that serves every key error type (the paper's appendix G.1)."""

from collections.abc import Mapping

from lm_eval_tcr.storage.measurements import HeadRoles


def cover(roles: Mapping[str, HeadRoles], size: int) -> list[str]:
    """Greedy set cover of the error types, which are the keys of `roles`.

    Heads are then added, up to `size`: first those that repair sites which the others don't.
    """
    served: dict[str, set[str]] = {}
    for kind, role in roles.items():
        for head in role.repairing:
            served.setdefault(head, set()).add(kind)
    chosen: list[str] = []
    uncovered = {kind for kinds in served.values() for kind in kinds}
    repaired: dict[str, set[int]] = {kind: set() for kind in roles}

    def new_repairs(head: str) -> float:
        return sum(
            len(set(role.effects[head].repairs) - repaired[kind]) / role.error_sites
            for kind, role in roles.items()
            if head in role.effects
        )

    def merit(head: str) -> tuple[float, ...]:
        gain = -sum(roles[kind].effects[head].on_right or 0 for kind in sorted(served[head]))
        return len(served[head] & uncovered), new_repairs(head), gain

    while rest := [head for head in served if head not in chosen]:
        if not uncovered and len(chosen) >= size:
            break
        best = max(rest, key=merit)
        chosen.append(best)
        uncovered -= served[best]
        for kind, role in roles.items():
            if best in role.effects:
                repaired[kind].update(role.effects[best].repairs)
    return chosen
