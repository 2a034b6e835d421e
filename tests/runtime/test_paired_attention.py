"""The CPU's attention over the pool, held to the model's own forward pass."""

import random

import pytest
import torch

from lm_eval_tcr.runtime import paired_attention
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.focus import Part, label
from lm_eval_tcr.runtime.gates import Gate
from lm_eval_tcr.runtime.runner import Query, Runner
from tests import oracles, tiny

SHARED = list(range(10, 90))


@pytest.fixture(autouse=True)
def _unwritten_slots_are_nan(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda like, size: like.new_full(size, torch.nan)
    )
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The numbers of texts and of keys in each call of the kernel."""
    shapes, kernel = [], paired_attention.kernel

    def spy(queries, keys, *rest, **options):
        shapes.append((len(keys), keys.shape[2]))
        return kernel(queries, keys, *rest, **options)

    monkeypatch.setattr(paired_attention, "kernel", spy)
    return shapes


def last_logits(runner, contexts, counts, gate=None):
    """Of each text's last `count` tokens, in one pass that follows a pass over the rest."""
    spans = [range(len(c.tokens) - n, len(c.tokens)) for c, n in zip(contexts, counts, strict=True)]
    runner.read([Query(c, gate, [at[0] - 1]) for c, at in zip(contexts, spans, strict=True)])
    queries = [Query(c, gate, list(at)) for c, at in zip(contexts, spans, strict=True)]
    return runner.backbone.logits(runner.read(queries)[:, -1]).split(counts)


def assert_plain(model, context, logits):
    expected = model(input_ids=torch.tensor([context.tokens])).logits[0, -len(logits) :]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def opened(model, texts, resume_layers=()):
    runner = Runner(Backbone(model), resume_layers, pooled=True)
    return runner, [runner.open(text, len(text)) for text in texts]


@pytest.mark.parametrize("has_kernel", [True, False])
def test_texts_that_share_a_beginning_attend_as_they_would_alone(
    any_model, monkeypatch, has_kernel
):
    if not has_kernel:
        monkeypatch.setattr(paired_attention, "kernel", None)
    texts = [[*SHARED, *range(100, 105)], [*SHARED, 7], [*SHARED[:70], *range(200, 230)], [3] * 90]
    runner, contexts = opened(any_model, texts)
    for context, logits in zip(contexts, last_logits(runner, contexts, [2, 1, 20, 3]), strict=True):
        assert_plain(any_model, context, logits)


def test_like_texts_attend_in_pairs_and_read_their_prefix_once(llama, calls):
    tails = [[5] * 20, [6] * 10, [7] * 11, [8] * 22, [9] * 90]
    runner, contexts = opened(llama, [SHARED + tail for tail in tails])
    last_logits(runner, contexts, [4, 1, 1, 3, 30])
    assert calls[-4:] == [(2, 11), (2, 22), (1, 90), (1, len(SHARED))]


def test_padding_may_hide_a_whole_block_of_the_kernels_keys(calls, monkeypatch):
    monkeypatch.setattr(paired_attention, "MOST_PADDING", 9)
    model = tiny.tiny_model("llama", layers=1)
    runner, contexts = opened(model, [SHARED * 7 + [5] * 3, SHARED * 7 + [6] * 540])
    for context, logits in zip(contexts, last_logits(runner, contexts, [2, 1]), strict=True):
        assert_plain(model, context, logits)
    assert calls[-2] == (2, 540)


@pytest.mark.parametrize("seed", range(4))
def test_rows_and_branches_that_come_and_go_attend_as_they_would_alone(llama, calls, seed):
    draw, (runner, contexts) = random.Random(seed), opened(llama, [], [2])
    for _ in range(5):
        for _ in range(3):
            text = SHARED + draw.choices(range(5, 200), k=draw.randint(8, 20))
            contexts.append(runner.open(text, len(text) + draw.randint(0, 30)))
        for gate in (None, Gate("2:1")):
            asked = draw.sample(contexts, len(contexts) - (gate is not None))
            results = last_logits(runner, asked, [draw.randint(1, 4) for _ in asked], gate)
            with oracles.columns_zeroed(llama, (2, 1) if gate else (2, 99)):
                for context, logits in zip(asked, results, strict=True):
                    assert_plain(llama, context, logits)
        for _ in range(2):
            runner.close(contexts.pop(draw.randrange(len(contexts))))
    assert any(texts == 2 for texts, _ in calls)


def test_each_of_a_pair_has_its_own_bias(llama, calls):
    draw, focus = random.Random(0), tiny.random_focus()
    texts = [SHARED + draw.choices(range(5, 200), k=count) for count in (20, 22, 21, 23)]
    runner, contexts = opened(llama, texts)
    for context in contexts[1:]:
        context.focus, context.response_from = focus, 85
        parts = draw.choices(range(4), k=85) + draw.choices(range(4, 8), k=len(context.tokens) - 85)
        context.labels = [label(Part(part), draw.randrange(4)) for part in parts]
    plain, *focused = last_logits(runner, contexts, [2, 3, 5, 6])
    assert [texts for texts, _ in calls[-3:]] == [2, 2, 1]
    assert_plain(llama, contexts[0], plain)
    for context, logits in zip(contexts[1:], focused, strict=True):
        with oracles.focused(llama, focus, context.labels):
            assert_plain(llama, context, logits)


def test_a_branch_is_right_when_making_room_drops_the_one_with_its_prefix(llama):
    runner, contexts = opened(llama, [[*SHARED, 7], [3, 4, 5], [*SHARED, *[9] * 5]], [2])
    runner.branch_budget = runner.backbone.cache_bytes(len(SHARED) + 10, 2)
    last_logits(runner, contexts, [1, 1, 1])
    for context in contexts:
        (logits,) = last_logits(runner, [context], [1], Gate("2:1"))
        with oracles.columns_zeroed(llama, (2, 1)):
            assert_plain(llama, context, logits)
    assert runner.work.branches_dropped == 1


def test_gates_of_every_scope_share_a_pass_under_autocast(llama):
    runner, (context,) = opened(llama, [SHARED])
    gates = [Gate("1:1", scope=scope) for scope in ("token", "response", "context")]
    queries = [Query(context, gate, [70]) for gate in gates]
    runner.read([Query(context, None, [70])])
    expected = runner.read(queries)
    with torch.autocast("cpu", torch.bfloat16):
        assert (runner.read(queries) - expected).norm() < 0.1 * expected.norm()
