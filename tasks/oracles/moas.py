"""MOAS by another route: the sum of the signed numbers."""


def oracle(first, terms):
    return first + sum(int(f"{term['sign']}{term['operand']}") for term in terms)


def step_oracle(hop, first, terms):
    if hop == 1:
        return {"first": first}
    term = terms[hop - 2]
    return term | {
        "verb": {"+": "Add", "-": "Subtract"}[term["sign"]],
        "amount": term["operand"],
        "previous": oracle(first, terms[: hop - 2]),
        "result": oracle(first, terms[: hop - 1]),
    }
