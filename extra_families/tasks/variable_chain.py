"""Evaluate a chain of variables, given among distractors in shuffled order. A hop is a variable."""

from itertools import pairwise, product

from lm_eval_tcr.problems import WORD, Setting, Step, choice

HOP_COUNTS = (3, 5, 10, 20, 40)
DIFFICULTY = {
    "distractors": Setting(default=5, lowest=0, highest=500),
    "digits": Setting(default=2, lowest=1, highest=12),
}

SLOTS = dict.fromkeys(["root", "name", "parent", "asked"], WORD) | {"sign": choice("+", "-")}
# With no vowel and no x, a name is neither a word nor a sign.
NAMES = ["".join(letters) for letters in product("bcdfghjkmnpqrstvz", repeat=3)]


def sample(rng, hops, distractors, digits):
    names = rng.sample(NAMES, hops + distractors + 2)
    chain, others = names[: hops + 1], names[hops + 1 :]
    numbers = range(10 ** (digits - 1), 10**digits)
    # The distractors form a chain too, but none of them has a value.
    statements = [
        {"name": name, "parent": parent, "sign": rng.choice("+-"), "amount": rng.choice(numbers)}
        for parent, name in [*pairwise(chain), *pairwise(others)]
    ]
    rng.shuffle(statements)
    start = rng.choice(numbers)
    return {"root": chain[0], "start": start, "statements": statements, "asked": chain[-1]}


def chain_of(root, statements, asked):
    by_name = {statement["name"]: statement for statement in statements}
    if len(by_name) < len(statements) or root in by_name:
        raise ValueError("a variable is defined twice")
    chain = []
    while asked != root:
        chain.append(by_name.pop(asked))
        asked = chain[-1]["parent"]
    return chain[::-1]


def difficulty_of(root, start, statements, asked):
    distractors = len(statements) - len(chain_of(root, statements, asked))
    return {"distractors": distractors, "digits": len(str(abs(start)))}


def solve(root, start, statements, asked):
    yield Step("opening")
    yield Step("begin", root=root, start=start)
    value = start
    for statement in chain_of(root, statements, asked):
        previous = value
        value += statement["amount"] if statement["sign"] == "+" else -statement["amount"]
        yield Step("assign", **statement, previous=previous, value=value)
    yield Step("conclusion", asked=asked, answer=value)


def oracle(root, start, statements, asked):
    values = {root: start}
    while asked not in values:  # evaluate whatever can be, until the question is answered
        for s in statements:
            if s["parent"] in values:
                values[s["name"]] = values[s["parent"]] + int(f"{s['sign']}{s['amount']}")
    return values[asked]


def step_oracle(hop, root, start, statements, asked):
    step = {"name": root}
    for _ in range(hop):
        step = next(s for s in statements if s["parent"] == step["name"])
    previous, value = (oracle(root, start, statements, step[end]) for end in ("parent", "name"))
    return step | {"previous": previous, "value": value, "asked": asked}
