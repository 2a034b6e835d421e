"""Track every object while people swap them. A hop is a swap."""
# ruff: noqa: SIM905

from collections import Counter

from lm_eval_tcr.problems import NAME, WORDS, Setting, Step, list_of

HOP_COUNTS = (3, 5, 10, 20, 40)
DIFFICULTY = {"people": Setting(default=7, lowest=3, highest=20)}

SLOTS = dict.fromkeys(["name", "first", "second", "asked"], NAME)
SLOTS |= {"item": WORDS, "answer": WORDS, "names": list_of(NAME), "items": list_of(WORDS)}
NAMES = """Alice Bob Claire Dave Eve Fred Grace Henry Irene Jack Karen Leo Maria Nick Olga Paul
Rosa Sam Tina Victor Wendy Zoe""".split()
ITEMS = """ball bell book brush camera candle clock coin comb cup drum flute hat key kite lamp map
mirror pen ring rope scarf spoon wallet""".split()


def sample(rng, hops, people):
    names, items = rng.sample(NAMES, people), rng.sample(ITEMS, people)
    while True:
        pairs = [rng.sample(range(people), 2) for _ in range(hops)]
        origins, moves = list(range(people)), Counter()
        for a, b in pairs:
            origins[a], origins[b] = origins[b], origins[a]
            moves.update([origins[a], origins[b]])
        # Ask for an object that changed hands, twice if one did. The one that moved most would
        # too often be an object of the first swap.
        if changed := [at for at in rng.sample(range(people), people) if origins[at] != at]:
            return {
                "owners": [{"name": n, "item": i} for n, i in zip(names, items, strict=True)],
                "swaps": [{"first": names[a], "second": names[b]} for a, b in pairs],
                "asked": names[max(changed, key=lambda at: moves[origins[at]] > 1)],
            }


def difficulty_of(owners, swaps, asked):
    return {"people": len(owners)}


def guess_rate(people):
    return 1 / (people - 1)


def solve(owners, swaps, asked):
    names, items = [owner["name"] for owner in owners], [owner["item"] for owner in owners]
    if len(set(names)) < len(names):
        raise ValueError("someone has two objects")
    yield Step("opening")
    yield Step("begin", names=names, items=items)
    for swap in swaps:
        a, b = names.index(swap["first"]), names.index(swap["second"])
        items[a], items[b] = items[b], items[a]
        yield Step("swap", **swap, items=items).also(first=swap["second"], second=swap["first"])
    yield Step("conclusion", asked=asked, answer=items[names.index(asked)])


def oracle(owners, swaps, asked):
    for swap in reversed(swaps):  # follow the object back to its first owner
        asked = {swap["first"]: swap["second"], swap["second"]: swap["first"]}.get(asked, asked)
    return next(owner["item"] for owner in owners if owner["name"] == asked)


def step_oracle(hop, owners, swaps, asked):
    items = [oracle(owners, swaps[:hop], owner["name"]) for owner in owners]
    return swaps[hop - 1] | {"items": items, "asked": asked}
