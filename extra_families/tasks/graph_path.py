"""Follow a path through a graph that is given as shuffled edges. A hop is an edge."""

from itertools import product

from lm_eval_tcr.problems import WORD, Setting, Step

HOP_COUNTS = (3, 5, 10, 20, 40)
MAX_HOPS = 1000
DIFFICULTY = {"distractors": Setting(default=12, lowest=2, highest=500)}  # edges off the path

SLOTS = dict.fromkeys(["tail", "head", "start", "answer"], WORD)
NODES = ["".join(letters) for letters in product("BCDFGHJKMNPQRSTVZ", repeat=3)]


def sample(rng, hops, distractors):
    """Each node has one edge in and one out, so nothing but the path singles out the answer."""
    nodes = rng.sample(NODES, hops + distractors)
    cut = rng.randint(hops + 1, len(nodes))  # the length of the path's cycle
    edges = [
        {"tail": cycle[at - 1], "head": node}
        for cycle in (nodes[:cut], nodes[cut:])
        for at, node in enumerate(cycle)
    ]
    rng.shuffle(edges)
    return {"edges": edges, "start": nodes[0], "moves": hops}


def difficulty_of(edges, start, moves):
    return {"distractors": len(edges) - moves}


def guess_rate(distractors):
    return 1 / distractors  # by walking back from the start


def solve(edges, start, moves):
    heads = {edge["tail"]: edge["head"] for edge in edges}
    if len(heads) < len(edges) or moves > MAX_HOPS:
        raise ValueError("a node has two ways out, or the path is too long")
    yield Step("opening")
    node = start
    for _ in range(moves):
        yield Step("move", tail=node, head=heads[node])
        node = heads[node]
    yield Step("conclusion", answer=node)


def oracle(edges, start, moves):
    reached = {start}
    for _ in range(moves):
        reached = {edge["head"] for edge in edges if edge["tail"] in reached}
    return reached.pop()


def step_oracle(hop, edges, start, moves):
    return {"tail": oracle(edges, start, hop - 1), "head": oracle(edges, start, hop)}
