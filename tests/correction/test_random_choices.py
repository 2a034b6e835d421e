"""What the seed is when none is given, and which heads may be drawn."""

import json

import pytest
import torch

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding import randomness
from lm_eval_tcr.problems import get_family


@pytest.fixture
def as_a_new_process(monkeypatch):
    """torch starts each process from other random bits."""

    def start():
        monkeypatch.setattr(randomness, "_SEED_AT_IMPORT", torch.seed())

    with torch.random.fork_rng():
        yield start


def test_an_unseeded_call_repeats_and_a_seeded_one_keeps_its_seed(
    llama, tokenizer, as_a_new_process
):
    def call():
        model = CorrectedModel(llama, tokenizer, heads="0:1+1:2+2:3+3:0", votes=1, tau=0)
        (response,) = model.generate("Go", temperature=2, max_new_tokens=8)
        return model.settings["seed"], response.tokens, [t.heads for t in response.triggers]

    as_a_new_process()
    first = call()
    as_a_new_process()
    assert call() == first
    torch.manual_seed(2**40)
    assert (first[0], call()[0]) == (1234, 2**40)


def test_the_papers_basic_heads_are_marked_in_its_set():
    bundle = load_bundle("qwen2.5-7b")
    assert "+".join(map(str, bundle.heads)) == "0:1+0:3+0:6+0:7+0:15+1:13+3:11+8:22"
    assert {family: list(map(str, heads)) for family, heads in bundle.basic.items()} == {
        "parity_nl": ["0:3", "3:11"]
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "drawn"),
    [
        ("parity_nl", {}, {"0:1", "2:2"}),
        ("parity_nl", {"selector": "ranked"}, {"0:1"}),
        ("parity_nl", {"skip_basic": False}, {"0:3", "0:1", "2:2"}),
        ("parity_nl", {"heads": "0:3+0:1"}, {"0:3", "0:1"}),
        ("moas", {}, {"0:3", "0:1", "2:2"}),
    ],
)
def test_a_basic_head_is_not_drawn_in_its_family(
    llama, tokenizer, tmp_path, family, settings, drawn
):
    bundle = {"format": 1, "model": {"name": "tiny", "layers": 4, "heads": 4}}
    bundle |= {"heads": "0:3+0:1+2:2", "basic": {"parity_nl": "0:3"}}
    (tmp_path / "bundle.json").write_text(json.dumps(bundle), encoding="utf-8")
    model = CorrectedModel(llama, tokenizer, bundle=tmp_path, votes=1, tau=0, seed=0, **settings)
    (response,) = model.generate(get_family(family).problems(2, 1), max_new_tokens=24)
    assert {head for trigger in response.triggers for head in trigger.heads} == drawn
