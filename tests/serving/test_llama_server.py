"""Against the real `llama-server`, with a tiny model."""

import shutil

import pytest
import requests

from benchmarks import llama_server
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


def started(exported, *options):
    command = llama_server.printed_command((exported / "README.md").read_text("utf-8"))
    return llama_server.running([*command, *llama_server.FLOAT32, "--threads", "1", *options])


@pytest.fixture(scope="module")
def url(exported):
    with started(exported) as url:
        yield url


def through(url, edit):
    """A proxy that edits each completion's request."""

    def answer(path, body, _):
        reply = requests.post(url + path, json=edit(body)) if body else requests.get(url + path)
        return reply.status_code, reply.json()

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


def test_a_seed_repeats_its_samples(url, exported, tmp_path):
    def sampled(seed):
        arguments = {"base_url": url, "bundle": str(exported), "seed": seed, "mode": "sham"}
        return [x.tokens for x in run("tcr-server", tmp_path, {"temperature": 2}, **arguments)[0]]

    assert sampled(1) == sampled(1) != sampled(2)


def test_a_prompt_cache_that_is_shared_between_adapters_changes_no_vote(
    saved_model, exported, tmp_path
):
    """If it picks the slot, this server restores a saved prompt whatever adapter read it."""
    with (
        started(exported, "--cache-ram", "100") as url,
        through(url, lambda body: body | {"id_slot": -1}) as proxy,
    ):
        assert_same_as_tcr_hf(proxy, saved_model, tmp_path, bundle=str(exported))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"lora": []}, "ignores the adapter knockout-1-2"), ({"n_probs": 0}, "no log-probabilities")],
)
def test_a_server_that_drops_part_of_a_request_is_refused(url, exported, tmp_path, change, cause):
    with through(url, lambda body: body | change) as proxy, pytest.raises(TcrError, match=cause):
        run("tcr-server", tmp_path, base_url=proxy, bundle=str(exported))


def test_a_missing_adapter_is_refused(url, exported, tmp_path):
    with pytest.raises(TcrError, match="no adapter named knockout-3-3"):
        run("tcr-server", tmp_path, base_url=url, bundle=str(exported), heads="1:2+3:3")
