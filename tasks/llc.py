"""LLC: concatenate the last letters of words. A hop is a word."""
# ruff: noqa: SIM905

from lm_eval_tcr.problems import WORD, Step

HOP_COUNTS = (2, 4, 6, 8, 10)
PAPER_HOPS = 6

SLOTS = dict.fromkeys(["words", "word", "letter", "letters", "answer"], WORD)
# Common words, spread over their last letters.
VOCABULARY = """area banana camera drama idea opera pizza sofa zebra club crab climb lamb numb thumb
verb basic comic fabric magic music picnic topic bread cloud field island road sound valid world
apple bridge circle engine house orange table write beef brief chief leaf roof scarf shelf wolf
bring flag frog king morning song spring young beach branch earth fresh month north truth watch
alibi chili safari ski taxi black book clock desk milk park speak truck animal canal hotel metal
pencil school signal travel album bottom cream dream farm room storm system brown chain garden
green lemon ocean queen train cargo echo hero photo piano potato radio video camp cheap group jump
lamp sharp sheep soup anchor chair doctor flower paper river sugar tiger bonus chess class focus
glass grass news tennis basket desert forest heart light market planet street bureau guru menu
tofu arrow elbow narrow pillow shadow snow window yellow box complex fox index relax wax city
energy family happy honey money story valley buzz jazz quartz quiz""".split()


def sample(rng, hops):
    return {"words": [rng.choice(VOCABULARY) for _ in range(hops)]}


def solve(words):
    yield Step("opening")
    letters = ""
    for word in words:
        letters += word[-1]
        yield Step("take", word=word, letter=word[-1], letters=letters)
    yield Step("conclusion", answer=letters)
