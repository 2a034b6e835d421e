"""The Python interface, and the two examples of docs/python.md."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from examples.margin_trigger import MarginTrigger
from examples.mean_ablation import MeanAblation
from lm_eval_tcr import CorrectedModel, Gate, TcrError
from lm_eval_tcr.correction.plugins import part_digest
from lm_eval_tcr.problems import get_family
from tests import oracles
from tests.decoding.puppet import script  # noqa: F401

ROOT = Path(__file__).parents[2]
PROMPT = "Alan got 3 pears. Lila got"


class Always:
    def fires(self, step):
        return True


class Spy:
    """Asks for `gates`, changes nothing, and keeps what it saw."""

    def __init__(self, *gates):
        self.asked, self.seen = gates, []

    def gates(self, step):
        return self.asked

    def choose(self, step, votes):
        self.seen.append((step.tokens, step.text, step.logits, step.hidden, votes))
        return step.proposed


@pytest.mark.parametrize("name", ["mean_ablation", "margin_trigger"])
def test_the_docs_show_the_examples_as_they_are(name):
    source = (ROOT / "examples" / f"{name}.py").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 30
    assert f"```python\n{source}```" in (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


def test_mean_ablation_equals_a_hook_that_writes_the_mean(llama, tokenizer):
    corrector = MeanAblation()
    corrected = CorrectedModel(
        llama, tokenizer, heads="0:1+2:3+3:0", selector="ranked", tau=0, corrector=corrector
    )
    (response,) = corrected.generate(PROMPT, max_new_tokens=12)
    for trigger in response.triggers:
        tokens, votes = tokenizer.encode(PROMPT) + response.tokens[: trigger.position], []
        for gate in corrector.by_head.values():
            with oracles.output_replaced(
                llama, gate.heads[0], lambda _, g=gate: torch.tensor(g.offset)
            ):
                votes.append(int(oracles.next_logits(llama, tokens).argmax()))
        assert trigger.vote_ids == votes
        assert trigger.after_id == Counter(votes).most_common(1)[0][0]
    assert any(trigger.changed for trigger in response.triggers)


def test_head_outputs_are_what_the_gate_acts_on(llama, tokenizer):
    seen = []
    with oracles.output_replaced(llama, (2, 3), lambda z: seen.append(z.clone()) or z):
        oracles.next_logits(llama, tokenizer.encode(PROMPT))
    outputs = CorrectedModel(llama, tokenizer, mode="base").head_outputs("2:3", PROMPT)
    assert torch.equal(outputs, seen[0])


def test_the_margin_trigger_fires_in_slots_only(llama, tokenizer, script):  # noqa: F811
    (problem,) = get_family("moas").problems(2, 1, "train")
    wide, narrow = (
        CorrectedModel(llama, tokenizer, mode="sham", detector=MarginTrigger(margin))
        for margin in (30, 10)
    )
    script(problem.solution)
    (response,) = wide.generate(problem)
    offsets = {trigger.offset for trigger in response.triggers}
    assert {match.start() for match in re.finditer(r"(?<=[+=-] )\d", response.text)} <= offsets
    assert min(offsets) >= response.text.index("Start with") + len("Start with")
    assert narrow.generate(problem)[0].triggers == []


def test_parts_see_the_logits_the_hidden_state_and_any_gate(llama, tokenizer):
    spy = Spy(Gate("1:0+3:2", scale=0.5), Gate("2:1"))
    corrected = CorrectedModel(llama, tokenizer, detector=Always, corrector=spy)
    (response,) = corrected.generate(PROMPT, max_new_tokens=8)
    assert [tokens for tokens, *_ in spy.seen] == [response.tokens[:n] for n in range(8)]
    for tokens, text, logits, hidden, votes in spy.seen:
        context = tokenizer.encode(PROMPT) + tokens
        assert response.text.startswith(text)
        torch.testing.assert_close(logits, oracles.next_logits(llama, context), atol=1e-4, rtol=0)
        torch.testing.assert_close(llama.lm_head(hidden), logits, atol=1e-4, rtol=0)
        halve = lambda z: z / 2  # noqa: E731
        with (
            oracles.output_replaced(llama, (1, 0), halve),
            oracles.output_replaced(llama, (3, 2), halve),
        ):
            expected = oracles.next_logits(llama, context)
        torch.testing.assert_close(votes[0].logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stateless", [False, True])
def test_drafts_are_off_unless_a_part_says_that_it_keeps_no_state(llama, tokenizer, stateless):
    detector = Always()
    detector.stateless = stateless
    corrected = CorrectedModel(llama, tokenizer, mode="sham", detector=detector)
    (response,) = corrected.generate(PROMPT, max_new_tokens=150)
    assert (corrected._decoder.work.passes < len(response.tokens)) == stateless


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"detector": "margin"}, "module:Class"),
        ({"detector": "no_such_module:X"}, "can't be imported"),
        ({"detector": "examples.margin_trigger:X"}, "has no `X`"),
        ({"corrector": "examples.margin_trigger:MarginTrigger"}, "no `gates` method"),
        ({"corrector": Spy("0:1")}, "list of Gate"),
        ({"corrector": Spy(Gate("9:0"))}, "out of range"),
        ({"corrector": Spy(Gate("9:0", scope="token"))}, "out of range"),
        ({"corrector": Spy(Gate("0:0", offset=[1.0]))}, "needs 8"),
        ({"corrector": type("Text", (Spy,), {"choose": lambda *_: "a"})}, "token id"),
        ({"mode": "base", "detector": Always}, "has no detector"),
    ],
)
def test_a_faulty_part_is_named(llama, tokenizer, part, message):
    with pytest.raises(TcrError, match=message):
        CorrectedModel(llama, tokenizer, **{"mode": "sham", "tau": 0} | part).generate(PROMPT)


def test_a_parts_digest_follows_all_its_data():
    def digest(**attributes):
        part = Always()
        vars(part).update(attributes, itself=part)
        return part_digest(part)

    probe, table = torch.nn.Linear(4, 1), [{"gate": Gate("0:1"), "means": torch.zeros(5000)}]
    before = digest(probe=probe, table=table)
    assert digest(probe=probe, table=table) == before
    probe.bias.data += 1
    after = digest(probe=probe, table=table)
    table[0]["means"][2500] = 1
    assert len({before, after, digest(probe=probe, table=table)}) == 3
    assert digest(rule=len) != digest(rule=len)


def test_a_parts_digest_is_the_same_after_its_gates_were_used(llama, tokenizer):
    part = MeanAblation()
    corrected = CorrectedModel(llama, tokenizer, heads="0:1+2:3", tau=0, corrector=part)
    before = part_digest(part)
    assert corrected.generate(PROMPT, max_new_tokens=2)[0].triggers
    assert part_digest(part) == before
