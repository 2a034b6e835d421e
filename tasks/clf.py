"""CLF: follow a crawler's log of folder changes. A hop is a log entry."""

from lm_eval_tcr.problems import SYMBOLS, Step

HOP_COUNTS = (10, 20, 30)
PAPER_HOPS = 30
DEMO_HOPS = (4, 5)

SLOTS = {"logs": SYMBOLS, "entry": SYMBOLS}


def sample(rng, hops):
    # A fair walk would end at depth 0 most often, so each log gets a drift of its own.
    descents = rng.uniform(0.35, 0.8)
    logs = [
        f"d{rng.randint(1, 5)}/" if rng.random() < descents else rng.choice(["../", "./"])
        for _ in range(hops)
    ]
    return {"logs": logs}


def solve(logs):
    depth = 0
    yield Step("opening")
    yield Step("begin", previous=depth)
    for entry in logs:
        previous = depth
        if entry == "../":
            depth = max(0, depth - 1)
            yield Step("leave", entry=entry, previous=previous, lowered=previous - 1, depth=depth)
        elif entry == "./":
            yield Step("stay", entry=entry, previous=previous)
        else:
            depth += 1
            yield Step("enter", entry=entry, previous=previous, depth=depth)
    yield Step("conclusion", answer=depth)
