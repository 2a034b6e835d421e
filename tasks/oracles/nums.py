"""NumS by another route: those who have started, less those who have finished."""


def oracle(starts, ends, query):
    return sum(start <= query for start in starts) - sum(end < query for end in ends)


def step_oracle(hop, starts, ends, query):
    previous, count = (oracle(starts[:n], ends[:n], query) for n in (hop - 1, hop))
    return {
        "variant": "add" if count > previous else "skip",
        "verdict": "within" if count > previous else "not within",
        "index": hop - 1,
        **dict.fromkeys(["start", "low"], starts[hop - 1]),
        **dict.fromkeys(["end", "high"], ends[hop - 1]),
        "query": query,
        "previous": previous,
        "count": count,
    }
