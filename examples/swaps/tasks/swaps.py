"""Track objects through swaps and non-swaps. A hop is a meeting of two people."""

from lm_eval_tcr.problems import NAME, WORDS, Step, choice

HOP_COUNTS = (5, 10, 20, 40)
ACTION = choice("swap", "don't swap", synonyms={"do not swap": "don't swap"})
SLOTS = {"action": ACTION} | dict.fromkeys(["name", "first", "second"], NAME)
SLOTS |= dict.fromkeys(["one", "other", "asked"], NAME)
SLOTS |= dict.fromkeys(["item", "first_item", "second_item", "answer"], WORDS)
NAMES = ["Amir", "Bea", "Chen", "Dora", "Emil", "Farah", "Gus", "Hana", "Mary Ann"]
ITEMS = ["red ball", "blue ball", "kite", "old brass key", "green book", "tea cup"]


def sample(rng, hops):
    people = rng.sample(NAMES, 4)
    owners = [{"name": n, "item": i} for n, i in zip(people, rng.sample(ITEMS, 4), strict=True)]
    pairs = [rng.sample(people, 2) for _ in range(hops)]
    meetings = [{"first": a, "second": b, "action": rng.choice(ACTION.choices)} for a, b in pairs]
    return {"owners": owners, "meetings": meetings, "asked": rng.choice(people)}


def solve(owners, meetings, asked):
    yield Step("opening")
    held = {owner["name"]: owner["item"] for owner in owners}
    for meeting in meetings:
        first, second = meeting["first"], meeting["second"]
        if meeting["action"] == "swap":
            held[first], held[second] = held[second], held[first]
            now = dict(one=first, other=second, first_item=held[first], second_item=held[second])
            step = Step("swap", **meeting, **now)
            step.also(one=second, other=first, first_item=held[second], second_item=held[first])
        else:
            step = Step("keep", **meeting)
        yield step.also(first=second, second=first)
    yield Step("conclusion", asked=asked, answer=held[asked])


def oracle(owners, meetings, asked):
    for meeting in reversed(meetings):  # follow the object back to its first owner
        if meeting["action"] == "swap":
            first, second = meeting["first"], meeting["second"]
            asked = {first: second, second: first}.get(asked, asked)
    return next(owner["item"] for owner in owners if owner["name"] == asked)
