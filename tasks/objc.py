"""ObjC: total the fruit that people get. A hop is a sentence."""
# ruff: noqa: SIM905

from lm_eval_tcr.problems import NAME, WORDS, Step

HOP_COUNTS = (10, 20, 30, 40, 50)
PAPER_HOPS = 30

SLOTS = {"name": NAME, "verb": WORDS, "fruit": WORDS}
NAMES = """Adam Alan Alessia Anna Ben Carla Clara Colin Diana Edward Elena Eric Felix Frank Gloria
Gregory Helen Ian Irene Jason Karen Leo Lila Marcus Maria Martin Nina Nora Owen Paul Paula Robert
Rosa Samuel Simon Tina Tony Vera Walter Zoe""".split()
VERBS = ("got", "picked up", "acquired", "bought", "obtained")
FRUITS = """apples bananas cherries grapes lemons mangoes oranges peaches pears pineapples plums
strawberries watermelons""".split()


def sample(rng, hops):
    people = rng.sample(NAMES, 5)
    sentences = [
        {
            "name": rng.choice(people),
            "verb": rng.choice(VERBS),
            "count": rng.randint(2, 9),
            "fruit": rng.choice(FRUITS),
        }
        for _ in range(hops)
    ]
    return {"sentences": sentences}


def solve(sentences):
    total = 0
    yield Step("opening")
    yield Step("begin", previous=total)
    for sentence in sentences:
        previous, total = total, total + sentence["count"]
        yield Step("add", **sentence, previous=previous, total=total)
    yield Step("conclusion", answer=total)
