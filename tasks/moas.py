"""MOAS: add and subtract many operands. A hop is an operand, the first included."""

from lm_eval_tcr.problems import Step, choice

HOP_COUNTS = (10, 20, 30, 40, 50)
PAPER_HOPS = 50
DEMO_HOPS = (4, 5)

SLOTS = {"sign": choice("+", "-"), "verb": choice("Add", "Subtract")}


def sample(rng, hops):
    terms = [{"sign": rng.choice("+-"), "operand": rng.randint(1, 99)} for _ in range(hops - 1)]
    return {"first": rng.randint(1, 99), "terms": terms}


def solve(first, terms):
    yield Step("opening")
    yield Step("begin", first=first)
    result = first
    for term in terms:
        previous, operand = result, term["operand"]
        verb, change = ("Add", operand) if term["sign"] == "+" else ("Subtract", -operand)
        result += change
        yield Step("apply", **term, verb=verb, amount=operand, previous=previous, result=result)
    yield Step("conclusion", answer=result)
