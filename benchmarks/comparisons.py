"""Each comparison returns one row of figures. Times are in seconds."""

import copy
import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from benchmarks import llama_server
from benchmarks.loaded_model import LoadedModel
from benchmarks.timing import timed
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.runtime.gates import parse_heads
from tests import oracles

BATCH_SIZES = (4, 8, 16, 32)


def with_peers(
    loaded: LoadedModel, task: str, count: int, with_tcr: bool, server: str | None = None
) -> dict[str, Any]:
    """`server` is a `llama-server` program. The ceiling, timed around each run, shows drift."""
    requests, ceilings = loaded.requests(task, count), [loaded.ceiling()]

    def run(lm: Any) -> tuple[float, list[str]]:
        result = timed(lambda: lm.generate_until(requests))
        ceilings.append(loaded.ceiling())
        return result

    base = loaded.ours("base")
    seconds, texts = run(base)
    estimates = _hf_decoding_estimates(loaded, requests, texts)
    batch_size = min(estimates, key=lambda size: estimates[size])
    hf_time, hf_texts = run(HFLM(loaded.model, tokenizer=loaded.tokenizer, batch_size=batch_size))
    layers = loaded.model.config.num_hidden_layers
    row = {
        "problems": count,
        "hf": hf_time,
        "hf_batch_size": batch_size,
        "hf_decoding_estimates": estimates,
        "base": seconds,
        "same_text": _same(texts, hf_texts),
        "tokens_written": base.trace_log.counts()["tokens"],
        "tokens_fed": base.decoder.work.token_layers // layers,
        "ceiling_tokens_per_second": ceilings,
    }
    ratios = {"hf_over_base": hf_time / seconds}
    if server:
        with llama_server.as_peer(server, loaded.model, loaded.tokenizer, requests) as peer:
            row["server"], served = run(peer)
        row["same_text_as_server"] = _same(texts, served)
        ratios["server_over_base"] = row["server"] / seconds
    if with_tcr:
        tcr = loaded.ours("tcr")
        row |= {"tcr": run(tcr)[0], "tcr_counts": tcr.trace_log.counts()}
        ratios["tcr_over_hf"] = row["tcr"] / hf_time
    return row | {"ratios": ratios}


def _same(texts: list[str], peers: list[str]) -> int:
    return sum(text == peer for text, peer in zip(texts, peers, strict=True))


@torch.no_grad()
def _hf_decoding_estimates(
    loaded: LoadedModel, requests: list[Any], texts: list[str]
) -> dict[int, float]:
    """For each batch size: a step's time at the mean length, times the steps that it would take.

    Running the peer at every size would take hours. Reading the prompts is left out, since it
    costs about the same at any size.
    """
    model, encode = loaded.model, loaded.tokenizer.encode
    prompts = [encode(request.args[0]) for request in requests]
    lengths = [len(encode(text)) + 1 for text in texts]
    order = sorted(range(len(texts)), key=lambda i: (-len(prompts[i]), requests[i].args[0]))
    inputs = torch.ones(1, len(prompts[0]) + max(lengths) // 2, dtype=torch.long)
    one_row = model(inputs.to(model.device), logits_to_keep=1).past_key_values
    estimates = {}
    for size in (size for size in BATCH_SIZES if size <= len(texts)):
        cache = copy.deepcopy(one_row)
        cache.batch_repeat_interleave(size)
        token = torch.ones(size, 1, dtype=torch.long, device=model.device)
        step = min(timed(lambda: model(token, past_key_values=cache))[0] for _ in range(4))  # noqa: B023
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        estimates[size] = step * sum(max(lengths[i] for i in batch) for batch in batches)
    return estimates


@torch.no_grad()
def with_rereading(loaded: LoadedModel, task: str, most: int) -> dict[str, Any]:
    """The peer keeps the intact model's cache, and reads the context again for each vote.

    It follows our tokens. Of more than `most` triggers, that many evenly spaced ones are timed.
    """
    model, heads = loaded.model, parse_heads(loaded.heads)
    family, hops = parse_task(task)
    (problem,), (request,) = family.problems(hops, 1, "validation"), loaded.requests(task, 1)
    tcr = loaded.ours("tcr").corrected
    seconds, (response,) = timed(lambda: tcr.generate(problem))
    prompt = loaded.tokenizer.encode(request.args[0])
    tokens, triggers = prompt + response.tokens, response.triggers

    def decode_plainly() -> None:
        cache = None
        for fresh in [prompt, *([token] for token in response.tokens[:-1])]:
            inputs = torch.tensor([fresh], device=model.device)
            cache = model(inputs, past_key_values=cache, logits_to_keep=1).past_key_values

    def vote(position: int) -> list[int]:
        votes = []
        for head in heads:
            with oracles.columns_zeroed(model, head):
                logits = oracles.next_logits(model, tokens[: len(prompt) + position])
            votes.append(int(logits.argmax()))
        return votes

    count = min(most, len(triggers))
    chosen = [triggers[(2 * n + 1) * len(triggers) // (2 * count)] for n in range(count)]
    votes = [timed(partial(vote, trigger.position)) for trigger in chosen]
    plain, _ = timed(decode_plainly)
    peer = plain + len(triggers) * sum(spent for spent, _ in votes) / max(count, 1)
    return {
        "tcr": seconds,
        "rereading": peer,
        "speed_up": peer / seconds,
        "tokens": len(response.tokens),
        "triggers": len(triggers),
        "plain_decoding": plain,
        "timed_votes": [spent for spent, _ in votes],
        "same_votes": sum(t.vote_ids == ids for t, (_, ids) in zip(chosen, votes, strict=True)),
    }


def scaling(loaded: LoadedModel, family: str, hop_counts: tuple[int, int]) -> dict[str, Any]:
    """Work for each token of text, prompt included, with a branch budget that is never spare."""
    row = {}
    for hops in hop_counts:
        (request,) = loaded.requests(f"{family}_{hops}", 1)
        prompt = len(loaded.tokenizer.encode(request.args[0]))
        capacity = prompt + parse_task(request.task_name or "")[0].token_budget(hops)
        size = loaded.ours("base").decoder.backbone.cache_bytes
        budget = sum(size(capacity, head.layer) for head in parse_heads(loaded.heads))
        tcr = loaded.ours("tcr", guided=True, branch_memory=budget)
        seconds, _ = timed(lambda: tcr.generate_until([request]))  # noqa: B023
        work, counts = tcr.decoder.work, tcr.trace_log.counts()
        row[f"{hops} hops"] = counts | {
            "seconds": seconds,
            "prompt": prompt,
            "token_layers": work.token_layers,
            "layers_per_token": work.token_layers / (prompt + counts["tokens"]),
            "branch_budget": budget,
            "peak_branch_bytes": work.peak_branch_bytes,
        }
    return row


def with_old_dola(
    loaded: LoadedModel, task: str, count: int, peer_count: int, python: str
) -> dict[str, Any]:
    """The peer runs at batch size 1, the only one at which it chooses the layer by row.

    So its rate does not depend on the number of problems, and it may be given the first few.
    """
    requests = loaded.requests(task, count)
    dola = loaded.ours("dola")
    seconds, texts = timed(lambda: dola.generate_until(requests))
    job = {
        "model": loaded.name,
        "device": str(loaded.model.device),
        "requests": [request.args for request in requests[:peer_count]],
    }
    script = Path(__file__).with_name("old_dola.py")
    done = subprocess.run(
        [python, str(script)], input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
    )
    peer = json.loads(done.stdout)
    rate = dola.trace_log.counts()["tokens"] / seconds
    return {
        "problems": count,
        "dola": seconds,
        "tokens_per_second": rate,
        "peer_seconds": peer["seconds"],
        "peer_tokens": peer["tokens"],
        "speed_up": rate / (sum(peer["tokens"]) / sum(peer["seconds"])),
        "same_text": sum(
            text == peer_text for text, peer_text in zip(texts, peer["texts"], strict=False)
        ),
    }
