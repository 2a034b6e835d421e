"""Parity-NL by another route: whether the number of flips is odd."""


def flippers(turns):
    return [turn["name"] for turn in turns if turn["action"] == "flips"]


def oracle(start, turns):
    return ("heads", "tails")[(len(flippers(turns)) + (start == "tails")) % 2]


def step_oracle(hop, start, turns):
    before, side = oracle(start, turns[: hop - 1]), oracle(start, turns[:hop])
    return turns[hop - 1] | {
        "variant": "keep" if side == before else "flip",
        "change": "remains" if side == before else "becomes",
        "side": side,
        "last_name": next(reversed(flippers(turns)), None),
    }
