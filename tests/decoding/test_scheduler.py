"""Cost and memory, counted in work done and never timed."""

import pytest
import torch

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.backbone import Backbone
from tests import oracles

SHARED = "Let us go through the information step by step, and count what we find there. " * 4
PROMPTS = [f"{SHARED}{n} pears" for n in range(6)]
TCR = {"heads": "0:1+2:3+3:0", "selector": "ranked", "tau": 1.5, "seed": 0}


def outcome(corrected, prompts=PROMPTS, **asked):
    responses = corrected.generate(prompts, **{"max_new_tokens": 20, "do_sample": True} | asked)
    return [(response.tokens, oracles.triggers_of(response)) for response in responses]


@pytest.mark.parametrize("batch_size", [1, 6])
def test_shared_text_is_read_once_by_the_model_and_by_each_branch(llama, tokenizer, batch_size):
    corrected = CorrectedModel(llama, tokenizer, **TCR | {"tau": 0})
    outcome(corrected, max_new_tokens=1, batch_size=batch_size)
    shared = len(tokenizer.encode(SHARED))
    unshared = sum(len(tokenizer.encode(prompt)) - shared for prompt in PROMPTS)
    assert corrected._decoder.work.token_layers == (shared + unshared) * (4 + 4 + 2 + 1)


@pytest.mark.slow
def test_each_token_costs_each_head_one_partial_pass_at_most(llama, tokenizer):
    corrected = CorrectedModel(llama, tokenizer, drafts=False, **TCR | {"tau": 0})
    (response,) = corrected.generate("Go", max_new_tokens=200, eos_token_id=[])
    read = len(tokenizer.encode("Go")) + len(response.tokens) - 1
    assert corrected._decoder.work.token_layers == read * (4 + 4 + 2 + 1)


@pytest.mark.slow
def test_guided_work_grows_no_faster_than_the_text(llama, tokenizer):
    def layers_per_token(count):
        corrected = CorrectedModel(llama, tokenizer, guided=True, **TCR | {"tau": 0})
        (problem,) = get_family("moas").problems(100, 1, "train")
        (response,) = corrected.generate(problem, max_new_tokens=count, demonstrations=0)
        prompt = tokenizer.encode(f"Problem:\n{problem.question}\n\nAnswer:\n")
        return corrected._decoder.work.token_layers / (len(prompt) + len(response.tokens))

    assert 10 < layers_per_token(30) <= 11
    assert 10 < layers_per_token(300) <= 11


def test_a_finished_row_is_replaced_at_once(llama, tokenizer):
    corrected = CorrectedModel(llama, tokenizer, mode="base", drafts=False, seed=0)
    responses = corrected.generate(
        list("abcdefghijkl"), batch_size=2, do_sample=True, eos_token_id=list(range(60))
    )
    lengths = [len(response.tokens) for response in responses]
    assert len(set(lengths)) > 4
    ends = [0, 0]
    for length in lengths:
        ends[ends.index(min(ends))] += length
    assert corrected._decoder.work.passes == max(ends)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["cpu", "gpu", "unpooled"])
def test_branches_are_dropped_and_rebuilt_within_their_budget(
    llama, tokenizer, monkeypatch, attention
):
    roomy = CorrectedModel(llama, tokenizer, **TCR)
    # With equal lengths, a new branch could take over the very slots of the one that it copies.
    prompts = [f"{SHARED}{n * 37**n} pears" for n in range(6)]
    expected = outcome(roomy, prompts)
    budget = roomy._decoder.backbone.cache_bytes(len(tokenizer.encode(prompts[-1])) + 20)
    tight = CorrectedModel(llama, tokenizer, branch_memory=budget, **TCR)
    tight._decoder.backbone.pool_fault = "is left out" if attention == "unpooled" else None
    monkeypatch.setattr(Backbone, "on_accelerator", attention == "gpu")
    assert outcome(tight, prompts) == expected
    work = tight._decoder.work
    assert work.peak_branch_bytes <= budget < roomy._decoder.work.peak_branch_bytes
    assert work.branches_dropped > 20
    with pytest.raises(TcrError, match="branch_memory"):
        outcome(CorrectedModel(llama, tokenizer, branch_memory="1KB", **TCR))


def rows_in_each_pass(monkeypatch, fail=lambda spans: False):
    sizes, run = [], Backbone.run

    def counted(backbone, spans, *rest):
        output = run(backbone, spans, *rest)
        if fail(spans):
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(len({span.context for span in spans}))
        return output

    monkeypatch.setattr(Backbone, "run", counted)
    return sizes


def test_the_batch_is_sized_from_free_memory_and_real_lengths(llama, tokenizer, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, mode="base", fast_linear=False)
    row = corrected._decoder.backbone.cache_bytes(len(tokenizer.encode(PROMPTS[0])) + 20)
    monkeypatch.setattr(Backbone, "free_bytes", lambda _: int(4.5 * row / 0.7))
    sizes = rows_in_each_pass(monkeypatch)
    outcome(corrected)
    assert max(sizes) == 3
    outcome(corrected, list("abcdef"))
    assert max(sizes) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("gated", "as_gpu"), [(False, False), (True, False), (True, True)])
def test_out_of_memory_halves_the_batch_and_changes_nothing(
    llama, tokenizer, monkeypatch, gated, as_gpu
):
    class Counting:
        def fires(self, step):
            assert step.state.setdefault("asked", 0) == step.position
            step.state["asked"] += 1
            return step.position % 2 == 0

    corrected = CorrectedModel(llama, tokenizer, detector=Counting, **TCR)
    expected = outcome(corrected)
    monkeypatch.setattr(Backbone, "on_accelerator", as_gpu)
    late = len(tokenizer.encode(PROMPTS[0])) + 8

    def too_large(spans):
        rows = {s.context for s in spans if s.stop > late and (s.gate is not None) == gated}
        return len(rows) > 2

    sizes = rows_in_each_pass(monkeypatch, too_large)
    assert outcome(corrected) == expected
    assert (max(sizes), max(sizes[-40:])) == (6, 1)


@pytest.mark.slow
def test_out_of_memory_with_one_row_is_an_error(llama, tokenizer, monkeypatch):
    corrected = CorrectedModel(llama, tokenizer, mode="base")
    rows_in_each_pass(monkeypatch, lambda spans: True)
    with pytest.raises(TcrError, match="batch of one"):
        outcome(corrected)


@pytest.mark.parametrize(
    ("mode", "tau", "in_each_step"),
    [("base", 0, 1), ("tcr", 99, 1), ("tcr", 0, 2), ("sham", 0, 2), ("rr", 0, 2), ("dola", 0, 2)],
)
def test_a_step_reads_from_the_device_once_and_once_more_to_correct(
    llama, tokenizer, monkeypatch, mode, tau, in_each_step
):
    corrected = CorrectedModel(llama, tokenizer, drafts=False, **TCR | {"mode": mode, "tau": tau})
    monkeypatch.setattr(Backbone, "on_accelerator", True)
    reads = []
    for name in (
        "item",
        "tolist",
        "nonzero",
        "cpu",
        "__bool__",
        "__int__",
        "__index__",
        "__float__",
    ):
        method = getattr(torch.Tensor, name)
        spy = lambda *args, method=method, **kw: reads.append(1) or method(*args, **kw)  # noqa: E731
        monkeypatch.setattr(torch.Tensor, name, spy)

    def count(prompts):
        reads.clear()
        outcome(corrected, prompts, max_new_tokens=5, repetition_penalty=1.1)
        return len(reads)

    count(["a"])
    assert count(list("abcdefgh")) == count(["a", "b"]) == 5 * in_each_step


def test_the_model_is_left_as_it_was(llama, tokenizer):
    llama.train()
    before = oracles.next_logits(llama, [5, 6, 7])
    outcome(CorrectedModel(llama, tokenizer, **TCR))
    assert all(module.training and "forward" not in vars(module) for module in llama.modules())
    assert torch.equal(oracles.next_logits(llama, [5, 6, 7]), before)
