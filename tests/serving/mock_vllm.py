"""A stand-in for vLLM on loopback. It runs exported adapters with peft, and can be made to fail."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
from transformers import RepetitionPenaltyLogitsProcessor


class MockVllm:
    def __init__(self, model, tokenizer, export):
        folders = sorted(export.glob("knockout-*/"))
        self.model = peft.PeftModel.from_pretrained(model, folders[0], folders[0].name)
        for folder in folders[1:]:
            self.model.load_adapter(folder, folder.name)
        # From the name that it is asked by to the adapter that acts.
        self.adapters = {folder.name: folder.name for folder in folders}
        self.tokenizer, self.max_logprobs, self.key = tokenizer, 1000, None
        self.reported = lambda logits, temperature: logits.log_softmax(0)
        # Called with each completion's body. It may return a status to fail with.
        self.before = lambda body: None
        self.bodies, self._lock = [], threading.Lock()

    def answer(self, path, body, key):
        if self.key and key != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/v1/models":
            base = {"id": "tiny", "root": "tiny", "parent": None, "max_model_len": 1000}
            cards = [base, *({"id": name, "parent": "tiny"} for name in self.adapters)]
            return 200, {"data": [card | {"owned_by": "vllm"} for card in cards]}
        if path != "/v1/completions" or body["model"] not in ("tiny", *self.adapters):
            return 404, {"error": {"message": "It does not exist."}}
        if (body["logprobs"] or 0) > self.max_logprobs:
            return 400, {"error": {"message": "The logprobs are greater than max allowed."}}
        self.bodies.append(body)
        if status := self.before(body):
            return status, {"error": {"message": "Not now."}}
        with self._lock, torch.no_grad():
            return 200, {"choices": [self._complete(body)]}

    def _complete(self, body):
        name = self.adapters.get(body["model"]) or "__base__"
        generator = torch.Generator().manual_seed(body["seed"])
        penalise = RepetitionPenaltyLogitsProcessor(float(body["repetition_penalty"]))
        tokens, tops = [], []
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            text = torch.tensor([body["prompt"] + tokens])
            logits = self.model(input_ids=text, adapter_names=[name], logits_to_keep=1).logits[0, 0]
            scores = penalise(text, logits[None].clone())[0]
            for token, bias in body.get("logit_bias", {}).items():
                scores[int(token)] += bias
            if body["temperature"]:
                shares = (scores / body["temperature"]).softmax(0)
                tokens.append(int(shares.multinomial(1, generator=generator)))
            else:
                tokens.append(int(scores.argmax()))
            if body["logprobs"] and self.reported:
                values = self.reported(logits, body["temperature"] or 1)
                listed = [tokens[-1], *values.argsort(descending=True)[: body["logprobs"]].tolist()]
                values = values.tolist()
                tops.append({f"token_id:{token}": values[token] for token in listed})
        return {
            "text": self.tokenizer.decode(tokens, skip_special_tokens=True),
            "token_ids": tokens,
            "logprobs": {"top_logprobs": tops} if tops else None,
        }


@contextmanager
def listening(answer):
    """Yields a URL. `answer` takes a path, a body and a key, and gives a status and a reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(
                self.path, sent and json.loads(sent), self.headers["Authorization"]
            )
            if status != "hang up":
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
