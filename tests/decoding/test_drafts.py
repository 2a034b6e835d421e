"""What speculative decoding guesses. test_equivalence.py shows that no guess changes the text."""

from types import SimpleNamespace

import pytest
import torch

from lm_eval_tcr.decoding.prompt_lookup import LookupIndex
from lm_eval_tcr.decoding.speculative import Drafter
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import get_family
from tests import tiny

CHARACTERS = SimpleNamespace(text=chr, first_token=lambda text: ord(text[0]))


def drafts_after(text, vocabulary=CHARACTERS):
    drafter = Drafter(vocabulary, pass_cost=14, row_cost=1)
    lookup = drafter.lookup((0,), 1)
    drafts = []
    for token in text:
        drafts.append(drafter.draft(lookup, 8))
        drafter.add(lookup, [token])
        drafter.learn()
        drafter.account(rows=16, fed=16, kept=16)
    return drafts


def test_drafts_switch_off_when_they_miss_and_on_again_when_they_would_hit():
    noise = torch.randint(20, (600,), generator=torch.Generator().manual_seed(0)).tolist()
    lengths = list(map(len, drafts_after(noise + [3, 1, 4, 15, 9, 2, 6] * 30)))
    assert sum(lengths[400:600]) < 10
    assert lengths[-20:] == [8] * 20


def test_guesses_follow_the_question_and_recall_numbers():
    lookup = LookupIndex(tuple(b"demo abcd|Q abc xyz"), 9, CHARACTERS)
    for token in b"abc: 12 + 7 = 1":
        lookup.add(token)
    guesses = {source: chr(token) for source, token in lookup.guesses(lookup.suffix)}
    assert (guesses["question", 0], guesses["number", 1]) == ("x", "2")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 12 + 7 =", " 19"),
        ("So 12 + 7 = 1", "9"),
        ("So 12 + 7 = 2", ""),
        ("-2 - 37 =", " -39"),
        ("4 \u00d7 (-3) =", " -12"),
        ("6*7=", "42"),
        ("depth + 1 =", ""),
        ("9" * 5000 + " + 1 is", ""),
        ("9. Add 4.\n", "10."),
        ("Step 3: Add 4.\n  It makes 5.\nStep", " 4:"),
        ("It makes 5, or so.\n", ""),
    ],
    ids=lambda text: text[:30],
)
def test_the_next_number_is_worked_out(text, expected):
    lookup = LookupIndex(tuple(map(ord, text)), 0, CHARACTERS)
    assert lookup.suffix.next_number.expected == expected


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_the_numbers_of_a_right_chain_are_drafted(style):
    vocabulary = Vocabulary(tiny.tiny_tokenizer(style))
    tokens = vocabulary.encode(get_family("objc").draw(30, 0).solution)
    drafts, text, checked = drafts_after(tokens, vocabulary), "", 0
    for at, token in enumerate(tokens):
        if text.count("\n") in range(20, 30) and text.endswith(("\n", "= ")):
            assert drafts[at][:2] == tokens[at : at + 2]
            checked += 1
        text += vocabulary.text(token)
    assert checked == 20
