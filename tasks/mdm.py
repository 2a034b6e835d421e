"""MDM: long multiplication of a three-digit number. A hop is a digit of the second operand."""

from lm_eval_tcr.problems import INTEGERS, Step, choice

HOP_COUNTS = (2, 3, 4, 5, 6)
PAPER_HOPS = 6
MAX_HOPS = 20
DEMO_HOPS = (2, 3)

GROUPS = ("thousands", "millions", "billions", "trillions", "quadrillions", "quintillions")
PLACES = ["units", "tens", "hundreds"]
PLACES += [size + group for group in GROUPS for size in ("", "ten ", "hundred ")]
SINGULARS = {place[:-1]: place for place in PLACES}
SLOTS = {
    "place": choice(*PLACES, synonyms={"ones": "units", **SINGULARS}),
    "unit": choice("place", "places"),
    "parts": INTEGERS,
}


def sample(rng, hops):
    return {"left": rng.randint(100, 999), "right": rng.randrange(10 ** (hops - 1), 10**hops)}


def solve(left, right):
    operands = {"left": left, "right": right}
    yield Step("opening", **operands)
    parts = []
    for shift, digit in enumerate(map(int, reversed(str(right)))):
        parts.append(left * digit * 10**shift)
        yield Step(
            "multiply",
            **operands,
            digit=digit,
            place=PLACES[shift],
            factor=digit,
            product=left * digit,
            shift=shift,
            unit="place" if shift == 1 else "places",
            shifted=parts[-1],
        )
    yield Step("gather", parts=parts)
    yield Step("additions")
    total = parts[0]
    for part in parts[1:]:
        yield Step("add", previous=total, part=part, total=total + part)
        total += part
    yield Step("conclusion", **operands, answer=total)
