"""`Reader`, `Follower` and `Guide`, against reading the whole text afresh."""

import random

import pytest

from lm_eval_tcr.alignment import Follower, Guide, Reader
from lm_eval_tcr.problems import get_family
from tests.alignment.by_template import align
from tests.alignment.styles import STYLES
from tests.problems.figures import BUILT_IN, figure

NOISE = ["\n", " ", "7", ".", "**", "'", "-", ", ", "So ", "\\", "</think>", "\nThe answer is 3.\n"]


def damaged(problem, rng):
    text = rng.choice(list(STYLES.values()))(problem.solution)
    for _ in range(rng.randint(0, 2)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(NOISE) + text[at + rng.choice((0, 0, 1, 30)) :]
    return text


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_piece_agrees_with_reading_the_prefix_afresh(name):
    rng = random.Random(0)
    for seed in range(12):
        problem = get_family(name).draw(rng.randint(1, 8), seed)
        text, reader, at = damaged(problem, rng), Reader(problem), 0
        while at < len(text):
            size = rng.choice((1, 4, 25, 90))
            reader, at = reader.feed(text[at : at + size]), at + size
            whole = Reader(problem).feed(text[:at])
            for field in ("status", "error", "doomed", "slot"):
                assert getattr(reader, field) == getattr(whole, field), text[:at]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_right_response_in_any_style_is_never_doomed(name):
    problem = get_family(name).draw(2, 0)
    for style in STYLES.keys() - {"thinking opened by the prompt"}:
        reader, text = Reader(problem), STYLES[style](problem.solution)
        for at, char in enumerate(text):
            reader = reader.feed(char)
            assert not reader.doomed and reader.error is None, text[: at + 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moas", "parity_nl", "llc"])
@pytest.mark.parametrize("loop", ["9", " ", "*", "1. ", "no ", "\n", "1,000", "So. ", "\\", "'"])
@pytest.mark.parametrize("head", [0, 150, -20])
def test_the_text_kept_for_rereading_stays_short(name, loop, head):
    """A feed costs as much as the text that is kept, so this bounds it without a clock."""
    problem = figure(name)
    reader = Reader(problem).feed(problem.solution[:head])
    follower = Follower(problem.family.grammar).feed(problem.solution[:head])
    for _ in range(4):
        reader, follower = reader.feed(loop * 2000), follower.feed(loop * 2000)
    assert len(reader._visible.reading.pending) < 2000
    assert len(follower._visible.reading.pending) < 2000


def test_feeding_leaves_the_reader_as_it_was():
    problem = figure("moas")
    reader = Reader(problem).feed("1. Start with")
    assert reader.feed(" 3.").status == "error"
    assert (reader.status, reader.feed(" 17.").doomed) == ("incomplete", False)


def test_the_reader_is_silent_off_the_template():
    reader = Reader(figure("moas")).feed("1. Start with 17.\nNow I go my own way: 17 + 48 = 1")
    assert (reader.status, reader.doomed, reader.slot) == ("off_template", False, None)


@pytest.mark.parametrize(
    ("name", "upto", "slot"),
    [
        ("parity_nl", "\n3.", "name"),
        ("parity_nl", "\n3. Dan", "name"),
        ("parity_nl", "\n3. Daniel flips the", None),
        ("parity_nl", "(Coin becomes", "side"),
        ("llc", "'sound' is", None),
        ("llc", "'sound' is '", "letter"),
        ("moas", "40 + 99 =", "result"),
        ("moas", "40 + 99 = 13", "result"),
        ("objc", "Gregory picked up 6 watermelons. **Current Total Number:**", "previous"),
        ("mdm", "(Shift this result 1 place to the left: \\[", "shifted"),
        ("nums", "final count, which is", "answer"),
    ],
)
def test_all_three_name_the_open_slot(name, upto, slot):
    problem = figure(name)
    prefix = problem.solution.partition(upto)[0] + upto
    assert Reader(problem).feed(prefix).slot == slot
    assert Follower(problem.family.grammar).feed(prefix).slot == slot
    guide = walk(problem, prefix)
    assert (guide.slot or guide.step(" ").slot) == slot


def test_the_follower_goes_on_past_errors_and_digressions():
    text = "1. Start with 3.\nWait, let me think.\n2. Add 1: 9 + 9 ="
    assert Follower(get_family("moas").grammar).feed(text).slot == "result"


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("remark", ["", " That was not hard." * 9], ids=["bare", "remark"])
def test_the_follower_concludes_when_the_last_line_ends_and_stays_so(name, size, remark):
    problem = figure(name)
    text = problem.solution + remark + "\n\nQuestion:\n" + problem.solution[:200]
    follower = Follower(problem.family.grammar)
    for at in range(0, len(text), size):
        follower = follower.feed(text[at : at + size])
        assert follower.concluded == (at + size > len(problem.solution + remark)), at


def test_a_conclusion_in_the_thinking_block_ends_nothing():
    problem = figure("moas")
    follower = Follower(problem.family.grammar).feed(f"<think>{problem.solution}\n")
    assert not follower.concluded and not follower.feed("</think>\n").concluded


def walk(problem, text):
    guide = Guide(problem.family.grammar, problem.hops)
    for char in text:
        guide = guide and guide.step(char)
    return guide


def test_the_guide_masks_by_kind_and_never_by_value():
    problem = figure("moas")
    head = problem.solution.partition("17.")[0]
    assert walk(problem, head).next_chars == set("-0123456789")
    assert walk(problem, head + "9999").in_open_slot
    assert walk(problem, head + "9999.\n").next_chars == {"2", "\n"}
    assert walk(problem, head + "9.\n2. ").next_chars == {"A", "S"}
    assert not walk(problem, head + "9.\n2. A").in_open_slot
    assert walk(problem, head + "9.\n3") is None
    assert walk(problem, problem.solution).next_chars == set()


def test_the_guide_caps_steps_at_twice_the_hops():
    problem = get_family("moas").draw(2, 0)
    text = problem.solution.partition("2. ")[0]
    text += "".join(f"{number}. Add 1: 1 + 1 = 2.\n" for number in (2, 3, 4))
    assert walk(problem, text).next_chars == {"\n"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_random_walk_of_the_guide_ends_and_equal_keys_allow_equal_characters(name):
    rng, problem = random.Random(0), get_family(name).draw(3, 0)
    allowed = {}
    for _ in range(20):
        guide, text = Guide(problem.family.grammar, 3), ""
        while not guide.finished:
            chars = sorted(guide.next_chars)
            shown = {"0" if c.isdigit() and "\n" in chars else c for c in chars}
            assert allowed.setdefault(guide.key, shown) == shown or text.endswith("\n")
            closers = [c for c in chars if not c.isalnum()]
            text += rng.choice(closers if closers and rng.random() < 0.4 else chars)
            guide = guide.step(text[-1])
        assert align(problem, text).status == "error", text
