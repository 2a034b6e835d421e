"""vLLM's `/v1/completions`, where an adapter is asked for by its name, as a model."""

import uuid

from lm_eval_tcr.serving.endpoint import Endpoint
from lm_eval_tcr.serving.servers import Ask, Connection, Logprobs, Served, Written, reading

_RESPONSES_AT_A_TIME = 32


class Vllm:
    """It is its own connection: its prefix cache is keyed by the adapter, so no state is needed."""

    name = "vllm"

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.served = self.describe()

    def describe(self) -> Served:
        reply = self.endpoint.ask("/v1/models")
        with reading(reply):
            cards = reply["data"]
            model = [card for card in cards if not card.get("parent")][0]  # noqa: RUF015
            adapters = tuple(sorted(card["id"] for card in cards if card.get("parent")))
            return Served(model["id"], adapters, model.get("max_model_len"), str(model.get("root")))

    def connections(self, wanted: int | None, adapters: int) -> list[Connection]:
        return [self] * (wanted or _RESPONSES_AT_A_TIME)

    def logprobs(self, ask: Ask) -> Logprobs:
        return next(iter(self.write(ask).logprobs), {})

    def write(self, ask: Ask) -> Written:
        sampling = ask.sampling
        # Every sampling setting is given, or the server would take the model's generation config.
        body = {
            "model": ask.adapter or self.served.model,
            "prompt": list(ask.prompt),
            "max_tokens": ask.count,
            "logprobs": ask.top or None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "temperature": sampling.temperature if sampling.do_sample else 0,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": ask.seed,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": list(sampling.eos_token_ids),
        }
        if ask.banned is not None:
            body["logit_bias"] = {str(ask.banned): -100}
        if ask.fresh:
            body["cache_salt"] = uuid.uuid4().hex
        reply = self.endpoint.ask("/v1/completions", body)
        with reading(reply):
            choice = reply["choices"][0]
            if not choice["token_ids"]:
                raise ValueError
            tops = (choice.get("logprobs") or {}).get("top_logprobs") or ()
            return Written(
                choice["token_ids"], [_by_id(top, ask.top) for top in tops], choice["text"]
            )


def _by_id(top: dict[str, float], count: int) -> Logprobs:
    """The token that was written is listed even if it is not among the likeliest."""
    best = sorted(top.items(), key=lambda pair: -pair[1])[:count]
    return {int(name.removeprefix("token_id:")): value for name, value in best}
