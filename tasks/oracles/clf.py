"""CLF by another route: the depth is how far the walk has risen above its lowest point."""

from itertools import accumulate

MOVES = {"../": -1, "./": 0}


def oracle(logs):
    walk = list(accumulate((MOVES.get(entry, 1) for entry in logs), initial=0))
    return walk[-1] - min(walk)


def step_oracle(hop, logs):
    entry, previous = logs[hop - 1], oracle(logs[: hop - 1])
    return {
        "variant": {"../": "leave", "./": "stay"}.get(entry, "enter"),
        "entry": entry,
        "previous": previous,
        "lowered": previous - 1,
        "depth": oracle(logs[:hop]),
    }
