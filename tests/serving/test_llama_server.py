"""Against the real `llama-server`, with a tiny model."""

import shutil

import pytest
import requests

from benchmarks import llama_server
from benchmarks.loaded_model import LoadedModel
from lm_eval_tcr.errors import TcrError
from tests.serving.mock_vllm import listening
from tests.serving.running import assert_same_as_tcr_hf, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("llama-server"),
        reason="llama-server is not on the PATH. conda-forge's package llama.cpp has it.",
    ),
]


@pytest.fixture(scope="module")
def url(exported):
    command = llama_server.printed_command((exported / "README.md").read_text("utf-8"))
    with llama_server.running([*command, *llama_server.FLOAT32, "--threads", "1"]) as url:
        yield url


def through(url, change, edit=lambda body, reply: reply):
    """A proxy that changes each completion's request, and edits the reply."""

    def answer(path, body, _):
        reply = requests.post(url + path, json=body | change) if body else requests.get(url + path)
        return reply.status_code, edit(body, reply.json())

    return listening(answer)


@pytest.mark.parametrize(
    ("model_args", "generation"),
    [({}, {}), ({"num_concurrent": 2}, {"repetition_penalty": 1.5}), ({"mode": "rr"}, {})],
)
def test_the_vote_is_that_of_tcr_hf(url, saved_model, exported, tmp_path, model_args, generation):
    record = assert_same_as_tcr_hf(
        url, saved_model, tmp_path, generation, bundle=str(exported), **model_args
    )
    assert record["server"] == "llama.cpp"
    assert 0 < record["changed"] <= record["triggers"] < record["tokens"]


def test_base_is_plain_though_the_server_starts_with_its_adapters_on(
    url, saved_model, exported, tmp_path
):
    assert_same_as_tcr_hf(url, saved_model, tmp_path, bundle=str(exported), mode="base")


def test_as_the_benchmarks_peer_it_writes_what_plain_decoding_does(saved_model):
    loaded = LoadedModel(saved_model, "0:1", "cpu")
    asked = loaded.requests("llc_1", 2)
    for request in asked:
        request.args[1]["max_gen_toks"] = 12
    with llama_server.as_peer("llama-server", loaded.model, loaded.tokenizer, asked) as peer:
        assert peer.generate_until(asked) == loaded.ours("base").generate_until(asked)


def test_a_seed_repeats_its_samples(url, exported, tmp_path):
    def sampled(seed):
        arguments = {"base_url": url, "bundle": str(exported), "seed": seed, "mode": "base"}
        return [x.tokens for x in run("tcr-server", tmp_path, {"temperature": 2}, **arguments)[0]]

    assert sampled(1) == sampled(1) != sampled(2)


def test_a_reply_from_a_cache_of_unknown_origin_is_not_used(url, saved_model, exported, tmp_path):
    def spoil(body, reply):
        if not (body and body["cache_prompt"]):
            return reply
        return reply | {"tokens": [7], "timings": {"cache_n": len(body["prompt"]) + 1}}

    with through(url, {}, spoil) as proxy:
        assert_same_as_tcr_hf(proxy, saved_model, tmp_path, bundle=str(exported))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"lora": []}, "ignores the adapter knockout-1-2"), ({"n_probs": 0}, "no log-probabilities")],
)
def test_a_server_that_drops_part_of_a_request_is_refused(url, exported, tmp_path, change, cause):
    with through(url, change) as proxy, pytest.raises(TcrError, match=cause):
        run("tcr-server", tmp_path, base_url=proxy, bundle=str(exported))


def test_a_missing_adapter_is_refused(url, exported, tmp_path):
    with pytest.raises(TcrError, match="no adapter named knockout-3-3"):
        run("tcr-server", tmp_path, base_url=url, bundle=str(exported), heads="1:2+3:3")
