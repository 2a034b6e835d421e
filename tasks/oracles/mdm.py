"""MDM by another route: each part is the difference of two products."""

SIZES = ("", "ten ", "hundred ")
GROUPS = ("thousands", "millions", "billions", "trillions", "quadrillions", "quintillions")


def oracle(left, right):
    return left * right


def step_oracle(hop, left, right):
    parts = [left * (right % 10**n) - left * (right % 10 ** (n - 1)) for n in range(1, hop + 1)]
    digit = int(str(right)[-hop])
    group, size = divmod(hop - 1, 3)
    return {
        "left": left,
        "right": right,
        "digit": digit,
        "factor": digit,
        "product": left * digit,
        "place": SIZES[size] + GROUPS[group - 1] if group else ("units", "tens", "hundreds")[size],
        "shift": hop - 1,
        "unit": "place" if hop == 2 else "places",
        "shifted": parts[-1],
        "parts": parts,
    }
