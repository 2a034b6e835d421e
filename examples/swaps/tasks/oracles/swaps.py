"""Each step of swaps by another route: follow an object back to its first owner."""


def held_by(name, owners, meetings):
    for meeting in reversed(meetings):
        if meeting["action"] == "swap":
            first, second = meeting["first"], meeting["second"]
            name = {first: second, second: first}.get(name, name)
    return next(owner["item"] for owner in owners if owner["name"] == name)


def step_oracle(hop, owners, meetings, asked):
    meeting = meetings[hop - 1]
    return meeting | {
        "variant": "swap" if meeting["action"] == "swap" else "keep",
        "one": meeting["first"],
        "other": meeting["second"],
        "first_item": held_by(meeting["first"], owners, meetings[:hop]),
        "second_item": held_by(meeting["second"], owners, meetings[:hop]),
        "asked": asked,
    }
