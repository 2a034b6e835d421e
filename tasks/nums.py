"""NumS: count the students at work at a given time. A hop is a student."""

from itertools import combinations

from lm_eval_tcr.problems import Step, choice

HOP_COUNTS = (5, 10, 15, 20)
PAPER_HOPS = 10

SLOTS = {"verdict": choice("within", "not within", synonyms={"outside": "not within"})}
RANGES = list(combinations(range(1, 10), 2))


def sample(rng, hops):
    # The answer is drawn first, so that every count is as likely as any other.
    query, count = rng.randint(2, 8), rng.randint(0, hops)
    inside = [(start, end) for start, end in RANGES if start <= query <= end]
    outside = [times for times in RANGES if times not in inside]
    students = [rng.choice(inside if index < count else outside) for index in range(hops)]
    rng.shuffle(students)
    return {"starts": [s for s, _ in students], "ends": [e for _, e in students], "query": query}


def solve(starts, ends, query):
    yield Step("opening", query=query)
    count = 0
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        times = dict(index=index, start=start, end=end, low=start, high=end, query=query)
        if start <= query <= end:
            yield Step("add", **times, verdict="within", previous=count, count=count + 1)
            count += 1
        else:
            yield Step("skip", **times, verdict="not within", previous=count, count=count)
    yield Step("conclusion", answer=count)
