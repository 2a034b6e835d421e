"""llama.cpp's `llama-server`, through its own `/completion`."""

import logging
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import PureWindowsPath
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.serving.endpoint import Endpoint
from lm_eval_tcr.serving.servers import Ask, Connection, Logprobs, Served, Written, reading

logger = logging.getLogger(__name__)

# In the order of transformers, which is not llama.cpp's default.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
# The default parser fails on text that starts inside a character, as a continuation may.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.served = self.describe()

    def describe(self) -> Served:
        replies = [self.endpoint.ask(path) for path in ("/v1/models", "/props", "/lora-adapters")]
        with reading(replies):
            models, properties, adapters = replies
            self._slot_count = int(properties["total_slots"])
            model = models["data"][0]
            return Served(
                model=model["id"],
                # This class reads paths with either kind of slash.
                adapters=tuple(PureWindowsPath(adapter["path"]).stem for adapter in adapters),
                context_length=properties["default_generation_settings"]["n_ctx"],
                details=repr(model["meta"]),
            )

    def connections(self, wanted: int | None, adapters: int) -> list[Connection]:
        slots, needed = self._slot_count, 1 + adapters
        count = min(slots, wanted or max(1, slots // needed))
        if slots < count * needed:
            logger.warning(
                "The server has %d slots, so it will read prompts again and again. Start it with "
                "--parallel %d.",
                *(slots, count * needed),
            )
        return [_Slots(self, [_Slot(i) for i in range(n, slots, count)]) for n in range(count)]


@dataclass
class _Slot:
    """`tokens` are those that this run left in the slot's KV cache, under `adapter`."""

    number: int
    adapter: str | None = None
    tokens: list[int] = field(default_factory=list)


class _Slots:
    """Keeps each adapter to a slot of its own, since a slot drops its cache at another adapter."""

    def __init__(self, server: LlamaCpp, slots: list[_Slot]) -> None:
        self._server, self._slots = server, slots  # The one used last comes last.

    def write(self, ask: Ask) -> Written:
        return self._complete(ask, [] if ask.banned is None else [[ask.banned, False]])

    def logprobs(self, ask: Ask) -> Logprobs:
        # The server gives none for a token that ends inside a character, so a letter is forced.
        return next(iter(self._complete(ask, [["a", 1000]]).logprobs), {})

    def _complete(self, ask: Ask, bias: list[Any]) -> Written:
        slot = next((s for s in self._slots if s.tokens and s.adapter == ask.adapter), None)
        known = sum(takewhile(bool, map(eq, slot.tokens, ask.prompt))) if slot else 0
        slot = slot or self._slots[0]
        self._slots.remove(slot)
        self._slots.append(slot)
        body = self._body(ask) | {"id_slot": slot.number, "logit_bias": bias}
        # A reply that took more from a cache than this slot holds for this adapter took it from
        # elsewhere, where another adapter may have filled it.
        for allowed in (0 if ask.fresh else known, 0):
            reply = self._server.endpoint.ask("/completion", body | {"cache_prompt": allowed > 0})
            with reading(reply):
                written, reused = _written(reply), reply["timings"]["cache_n"]
            if reused <= allowed:
                slot.adapter, slot.tokens = ask.adapter, [*ask.prompt, *written.tokens]
                return written
        raise TcrError("The server uses its KV cache though told not to, which mixes up adapters.")

    def _body(self, ask: Ask) -> dict[str, Any]:
        sampling, adapters = ask.sampling, self._server.served.adapters
        return {
            "prompt": list(ask.prompt),
            "n_predict": ask.count,
            "n_probs": ask.top,
            "return_tokens": True,
            # One that is left out would act at the scale that the server was started with.
            "lora": [{"id": i, "scale": float(n == ask.adapter)} for i, n in enumerate(adapters)],
            "samplers": _SAMPLERS,
            "temperature": sampling.temperature if sampling.do_sample else 0,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": ask.seed,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": len(ask.prompt) + ask.count,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "dynatemp_range": 0,
            "mirostat": 0,
            "ignore_eos": False,
            "backend_sampling": False,
            "chat_parser": _NO_PARSER,
        }


def _written(reply: dict[str, Any]) -> Written:
    tokens, logprobs = reply["tokens"], []
    if not tokens:
        raise ValueError
    for token, entry in zip(tokens, reply.get("completion_probabilities") or (), strict=False):
        if entry["id"] != token or not entry["top_logprobs"]:
            break  # An entry is missing, so the later ones can't be placed for certain.
        logprobs.append({top["id"]: float(top["logprob"]) for top in entry["top_logprobs"]})
    return Written(tokens, logprobs, reply["content"])
