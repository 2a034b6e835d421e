"""The tasks on lm-eval's own back ends: `hf`, and `local-completions` on a loopback server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.prompts import plain_prompt
from tests.harness.evaluation import evaluate

FAMILY = get_family("llc")
PROBLEMS = FAMILY.problems(3, 2)
PROMPTS = [plain_prompt(FAMILY.demonstrations(2), problem.question) for problem in PROBLEMS]
LONGEST = max(len(prompt.encode()) for prompt in PROMPTS)
TWO = {"num_problems": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random Llama that has one token for each byte."""
    path = tmp_path_factory.mktemp("bytes")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({c: i for i, c in enumerate([*alphabet, "</s>"])}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(path)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=257,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8192,
        initializer_range=1.0,
        bos_token_id=None,
        eos_token_id=256,
    )
    LlamaForCausalLM(config).save_pretrained(path)
    return path


def run_hf(folder, max_length=None, **arguments):
    model_args = {"pretrained": str(folder), "max_length": max_length}
    return evaluate("hf", ["llc_3"], TWO, model_args=model_args, device="cpu", **arguments)


def test_hf_decodes_greedily_within_the_users_budget(folder):
    results = run_hf(folder, max_length=LONGEST + 6, gen_kwargs="max_new_tokens=6")
    model = LlamaForCausalLM.from_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for sample, prompt in zip(results["samples"]["llc_3"], PROMPTS, strict=True):
        tokens = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
        assert sample["resps"] == [[tokenizer.decode(expected, skip_special_tokens=True)]]
    assert results["results"]["llc_3"]["chain_correct,none"] == 0


@pytest.mark.parametrize("cached", [False, True])
def test_hf_is_refused_a_prompt_that_it_would_cut_by_one_token(folder, tmp_path, cached):
    use_cache = str(tmp_path / "cache") if cached else None
    with pytest.raises(TcrError, match=rf"(?s){LONGEST} tokens of prompt.*max_gen_toks=5,"):
        run_hf(folder, max_length=LONGEST + 5, gen_kwargs="max_new_tokens=6", use_cache=use_cache)


def test_hf_needs_a_temperature_to_sample(folder):
    with pytest.raises(TcrError, match="would not sample"):
        run_hf(folder, gen_kwargs="do_sample=true")


@pytest.fixture
def server(monkeypatch):
    """A completions server that knows the gold solutions, and keeps what it is sent."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    received = []

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            text = PROBLEMS[PROMPTS.index(received[-1]["prompt"])].solution
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"index": 0, "text": text}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Completions) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/v1/completions", received
        listener.shutdown()


def run_api(url, gen_kwargs=None, **model_args):
    model_args = {"base_url": url, "model": "gold", "tokenizer_backend": None} | model_args
    return evaluate(
        "local-completions", ["llc_3"], TWO, model_args=model_args, gen_kwargs=gen_kwargs
    )


def test_local_completions(server):
    url, received = server
    assert run_api(url)["results"]["llc_3"]["chain_correct,none"] == 1
    assert sorted(body["prompt"] for body in received) == sorted(PROMPTS)
    assert (received[0]["max_tokens"], received[0]["temperature"]) == (FAMILY.token_budget(3), 0)
    assert received[0]["stop"] == ["\nProblem:"]

    run_api(url, "max_new_tokens=9,temperature=0.7")
    assert (received[-1]["max_tokens"], received[-1]["temperature"]) == (9, 0.7)
    assert "max_new_tokens" not in received[-1]


def test_local_completions_is_not_sent_cut_prompts_or_greedy_samples(server, folder):
    url, received = server
    with pytest.raises(TcrError, match="would be cut"):
        run_api(url, tokenizer_backend="huggingface", tokenizer=str(folder), max_length=LONGEST)
    with pytest.raises(TcrError, match="would not sample"):
        run_api(url, "do_sample=true")
    assert received == []
