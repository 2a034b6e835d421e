"""How a response ended, on each kind of back end: in its thinking, at the limit, or answered."""

import copy
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import postprocess_generated_text

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.alignment import align
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.runner import Runner
from tests import tiny
from tests.harness.evaluation import Scripted, evaluate

PROBLEM = get_family("moas").problems(2, 1)[0]
GUESS = f"So the answer is {PROBLEM.answer}. Hmm, let me check that by adding again, slowly."
HARMONY = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
# The markers that are special tokens, the prompt's end, and the text before and after thinking.
FORMATS = {
    "opened by the template": ([], "<think>\n", "", "</think>\n"),
    "special tokens": (["<think>", "</think>"], "", "<think>", "</think>"),
    "both": (["<think>", "</think>"], "<think>\n", "", "</think>"),
    "gpt-oss": (
        HARMONY,
        "",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "gemma": (["<|channel>", "<channel|>"], "", "<|channel>thought\n", "<channel|>"),
}


def scores(model, budget=400, **arguments):
    results = evaluate(model, ["moas_2"], limit=1, gen_kwargs=f"max_gen_toks={budget}", **arguments)
    (sample,) = results["samples"]["moas_2"]
    (text,) = sample["resps"][0]
    # The log alone must give the same score, since other commands read it again.
    assert align(PROBLEM, str(text)).answer_correct == sample["exact_match"]
    return SimpleNamespace(text=text, **sample)


@pytest.fixture
def reciting(tokenizer, monkeypatch):
    """Makes `hf` or `tcr-hf` with a model that writes the given text, and counts its tokens."""

    def make(kind, text, special=(), prompt_end="", **arguments):
        marked = copy.deepcopy(tokenizer)
        marked.add_tokens(list(special), special_tokens=True)
        marked.chat_template += prompt_end
        tokens = [*marked.encode(text, add_special_tokens=False), tiny.EOS]
        model = tiny.tiny_model("llama", layers=1, vocab_size=len(marked))
        if kind == "hf":
            model.generate = lambda input_ids, max_length, **_: torch.cat(
                [input_ids, torch.tensor([tokens])], 1
            )[:, :max_length]
            return HFLM(model, tokenizer=marked, **arguments), len(tokens)
        monkeypatch.undo()
        lm, starts = TcrLM(model, tokenizer=marked, mode="base", journal=False, **arguments), {}

        def read(_, queries, taps=()):
            places = [
                p - starts.setdefault(query.context, p)
                for query in queries
                for p in query.positions
            ]
            return torch.tensor([[[tokens[min(p, len(tokens) - 1)]]] for p in places])

        monkeypatch.setattr(Runner, "read", read)
        one_hot = torch.nn.functional.one_hot
        monkeypatch.setattr(Backbone, "logits", lambda _, h: 20.0 * one_hot(h[:, 0], len(marked)))
        return lm, len(tokens)

    return make


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf", "tcr-hf"])
@pytest.mark.parametrize("style", FORMATS)
def test_thinking_counts_only_once_it_has_ended(reciting, kind, style, caplog):
    special, prompt_end, opening, closing = FORMATS[style]
    lm, length = reciting(kind, opening + GUESS, special, prompt_end)
    cut = scores(lm, length - 2, apply_chat_template=True)
    assert (cut.exact_match, cut.out_of_tokens) == (0, 1)
    assert "100% of the responses ran out of tokens" in caplog.text
    assert "max_gen_toks=N" in caplog.text

    wrong_guess = GUESS.replace(PROBLEM.answer, "9999")
    lm, _ = reciting(kind, opening + wrong_guess + closing + PROBLEM.solution, special, prompt_end)
    whole = scores(lm, apply_chat_template=True)
    assert (whole.exact_match, whole.chain_correct, whole.out_of_tokens) == (1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf", "tcr-hf"])
@pytest.mark.parametrize("end", ["</think>", tiny.VOCABULARY + 1, "<done>"])
def test_think_end_token_removes_only_thinking_that_ended(reciting, kind, end):
    closing, prompt_end = ("<done>", "") if end == "<done>" else ("</think>", "<think>\n")
    make = lambda text: reciting(  # noqa: E731
        kind, text, ["<think>", closing], prompt_end, think_end_token=end
    )
    lm, length = make(GUESS)
    assert scores(lm, length - 2, apply_chat_template=True).exact_match == 0
    whole = scores(make(GUESS + closing + PROBLEM.solution)[0], apply_chat_template=True)
    assert (whole.text, whole.chain_correct) == (PROBLEM.solution, 1)


def test_thinking_that_is_switched_off_hides_no_error(reciting):
    wrong = PROBLEM.solution.replace("Start with ", "Start with 1")
    lm, length = reciting("hf", wrong, prompt_end="<think></think>", think_end_token="</think>")
    assert scores(lm, length - 9, apply_chat_template=True).err_1_operand_recall == 1


def test_a_turn_that_ends_as_phi_3s_does_leaves_no_marker(reciting):
    lm, _ = reciting("tcr-hf", PROBLEM.solution + "<|end|>", ["<|end|>"])
    assert scores(lm).text == PROBLEM.solution


def test_the_cache_remembers_how_a_response_ended(reciting, tmp_path):
    lm, length = reciting("hf", GUESS, prompt_end="<think>", think_end_token="</think>")
    cached = {"apply_chat_template": True, "use_cache": str(tmp_path / "cache")}
    first = scores(lm, length - 2, **cached)
    lm.model.generate = None
    again = scores(lm, length - 2, **cached)
    assert (again.text, again.exact_match, again.out_of_tokens) == (first.text, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["Solution:\n", "Answer:\n", "Problem 2:"])
def test_an_answered_problem_stops_at_a_restart_as_hf_is_cut_there(reciting, label):
    running_on = f"{PROBLEM.solution}\n\n{label}{PROBLEM.solution}"
    for kind in ("hf", "tcr-hf"):
        lm, length = reciting(kind, running_on)
        scored = scores(lm, length - 2)
        assert (scored.text, scored.chain_correct) == (PROBLEM.solution + "\n", 1)
        assert scored.out_of_tokens == 0
    (response,) = CorrectedModel.generate(lm.corrected, PROBLEM, max_new_tokens=400)
    first_line = PROBLEM.solution.splitlines(keepends=True)[0]
    assert response.text == f"{PROBLEM.solution}\n\n{label}{first_line}"
    assert response.stop_reason == "stop"


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "So, the final answer is 9999.\n\nSolution:\n{solution}",
        "{wrong}\n\nWait, I made a mistake.\n\nSolution:\n{solution}",
        "{wrong} I made a mistake.\n\nSolution:\n{solution}",
        "{wrong}\n\nLet me check.\n\nAnswer:\nOops, I made a mistake.\n{solution}",
        "{wrong}\n\nAnswer:\nWait, I made a mistake.\n{solution}",
        "<think>{wrong}\n\nAnswer:\nNo.</think>{solution}",
        "Answer:\n{solution}",
    ],
)
def test_a_response_goes_on_while_its_score_may_change(reciting, text):
    wrong = PROBLEM.solution.removesuffix(".") + "1."
    text = text.format(solution=PROBLEM.solution, wrong=wrong)
    assert scores(reciting("tcr-hf", text)[0]).text == text


@pytest.fixture
def api(monkeypatch):
    """Scores the one choice that a server on the loopback address sends."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    choices = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choices[-1] | {"index": 0}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def ask(choice, **arguments):
            choices.append(choice)
            chat = "message" in choice
            url = f"http://127.0.0.1:{server.server_port}/v1"
            arguments |= {"base_url": url, "model": "any", "tokenizer_backend": None}
            name = "local-chat-completions" if chat else "local-completions"
            return scores(name, model_args=arguments, apply_chat_template=chat)

        yield ask
        server.shutdown()


@pytest.mark.parametrize("concurrent", [1, 2])
def test_a_server_tells_of_the_limit(api, concurrent):
    half = {"text": PROBLEM.solution[:70]}
    assert api(half | {"finish_reason": "length"}, num_concurrent=concurrent).out_of_tokens == 1
    assert api(half | {"finish_reason": "stop"}, num_concurrent=concurrent).out_of_tokens == 0


def test_a_chat_server_hides_its_template(api):
    def ask(reason, **message):
        scored = api({"message": message, "finish_reason": reason}, think_end_token="</think>")
        return scored.exact_match, scored.out_of_tokens

    assert ask("length", content=GUESS) == (0, 1)
    assert ask("length", content=None, reasoning_content=GUESS) == (0, 1)
    assert ask("length", content=GUESS, reasoning_content="Easy.") == (1, 0)
    assert ask("stop", content=f"Hmm.</think>{PROBLEM.solution}") == (1, 0)


class VLLM(Scripted):
    """Uses its engine's outputs as lm-eval's class of this name does."""

    think_end_token = "</think>"

    def apply_chat_template(self, chat_history, add_generation_prompt=True):
        return "Go:<think>\n"

    def _model_generate(self, requests):
        return [SimpleNamespace(outputs=[SimpleNamespace(**self.answer)]) for _ in requests]

    def generate_until(self, requests):
        texts = [result.outputs[0].text for result in self._model_generate(requests=requests)]
        return [postprocess_generated_text(text, [], self.think_end_token) for text in texts]


def test_a_back_end_in_the_manner_of_vllm():
    cut = scores(VLLM({"text": GUESS, "finish_reason": "length"}), apply_chat_template=True)
    assert (cut.exact_match, cut.out_of_tokens) == (0, 1)
    ended = VLLM({"text": f"Hmm.</think>{GUESS}", "finish_reason": "stop"})
    assert scores(ended, apply_chat_template=True).exact_match == 1


def test_a_back_end_that_does_not_tell_is_said_not_to(caplog):
    assert math.isnan(scores(Scripted(lambda doc: doc["solution"][:70])).out_of_tokens)
    assert "doesn't tell whether they ran out of tokens" in caplog.text


def test_guided_text_is_no_thinking_even_where_the_template_opens_a_block(tokenizer):
    opening = copy.deepcopy(tokenizer)
    opening.chat_template += "<think>\n"
    model = tiny.tiny_model("llama", layers=1)
    lm = TcrLM(model, tokenizer=opening, mode="base", guided=True, journal=False)
    text = scores(lm, 900, apply_chat_template=True).text
    assert text.startswith(PROBLEM.solution[:20])
    assert align(PROBLEM, str(text)).has_steps


@pytest.mark.parametrize("kind", ["hf", "tcr-hf"])
def test_a_draft_in_thinking_that_the_prompt_opened_is_no_restart(reciting, kind):
    draft = PROBLEM.solution.removesuffix(".") + "1.\n\nAnswer:\nHmm.\nNo.\n</think>\n"
    lm, _ = reciting(kind, draft + PROBLEM.solution, prompt_end="<think>\n")
    assert scores(lm, apply_chat_template=True).chain_correct == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf", "tcr-hf"])
def test_an_end_token_that_also_opens_the_thinking(reciting, kind):
    special, _, opening, closing = FORMATS["gpt-oss"]
    lm, length = reciting(kind, opening + GUESS, special, think_end_token="<|message|>")
    cut = scores(lm, length - 2)
    assert (cut.exact_match, cut.out_of_tokens) == (0, 1)
    whole = opening + "Hmm." + closing + GUESS
    assert scores(reciting(kind, whole, special, think_end_token="<|message|>")[0]).text == GUESS


def test_a_template_may_write_the_first_words_of_the_thinking(reciting):
    lm, length = reciting("hf", GUESS, prompt_end="<think>\nOkay,")
    assert scores(lm, length - 2, apply_chat_template=True).exact_match == 0


def test_an_older_caches_text_is_scored_as_it_was_with_a_warning(reciting, monkeypatch, caplog):
    lm, _ = reciting("hf", "", ["<think>", "</think>"], "<think>\n")
    monkeypatch.setattr(lm, "generate_until", lambda requests: [GUESS] * len(requests))
    assert scores(lm, apply_chat_template=True).exact_match == 1
    assert "doesn't record whether their thinking ended" in caplog.text
