"""Parity-NL: track a coin through flips. A hop is an action."""
# ruff: noqa: SIM905

from lm_eval_tcr.problems import NAME, Step, choice

HOP_COUNTS = (10, 20, 30, 40, 50)
PAPER_HOPS = 50
DEMO_HOPS = (4, 5)
BALANCED = True

SIDE = choice("heads", "tails", synonyms={"head": "heads", "tail": "tails"})
ACTION = choice(
    "flips",
    "doesn't flip",
    synonyms={"does not flip": "doesn't flip", "didn't flip": "doesn't flip", "flipped": "flips"},
)
SLOTS = {
    "start": SIDE,
    "side": SIDE,
    "answer": SIDE,
    "name": NAME,
    "last_name": NAME,
    "action": ACTION,
    "change": choice("becomes", "remains", synonyms={"stays": "remains"}),
}
NAMES = """Aaron Alice Amelia Andrew Bella Brian Carter Chloe Daniel David Emily Emma Ethan Fiona
George Grace Hannah Henry Isaac Jack James Julia Kevin Laura Liam Lucy Mason Matthew Nathan Noah
Olivia Oscar Peter Rachel Ryan Sarah Sophia Thomas Victor William""".split()


def sample(rng, hops):
    people = rng.sample(NAMES, 5)
    turns = [
        {"name": rng.choice(people), "action": rng.choice(ACTION.choices)} for _ in range(hops)
    ]
    return {"start": rng.choice(SIDE.choices), "turns": turns}


def solve(start, turns):
    yield Step("opening")
    yield Step("begin", start=start)
    side, last_name = start, None
    for turn in turns:
        if turn["action"] == "flips":
            side, last_name = "tails" if side == "heads" else "heads", turn["name"]
            yield Step("flip", **turn, change="becomes", side=side)
        else:
            yield Step("keep", **turn, change="remains", side=side)
    yield Step("conclusion" if last_name else "never_flipped", answer=side, last_name=last_name)
