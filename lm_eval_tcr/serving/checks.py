"""Tries a server before a run, so that no rule's name is put on text that did not follow it."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.serving.endpoint import Endpoint, Rejected
from lm_eval_tcr.serving.llama_cpp import LlamaCpp
from lm_eval_tcr.serving.measuring import TRIAL_TEXT
from lm_eval_tcr.serving.servers import Ask, Connection, Logprobs, Server, reading
from lm_eval_tcr.serving.vllm import Vllm
from lm_eval_tcr.storage.exports import Reference

logger = logging.getLogger(__name__)

_TOP = 20
# In nats: more than float32's rounding of a log-probability.
_ROUNDING = 1e-3
# How far an adapter's effect may be from the exported one, as a share of that.
_EFFECT_TOLERANCE = 0.75
# In nats: how far log-probabilities may be from the export's without a warning, and at all.
_SAME_MODEL, _OTHER_MODEL = 0.25, 3


def connect(endpoint: Endpoint) -> Server:
    reply = endpoint.ask("/v1/models")
    with reading(reply):
        is_llama_cpp = reply["data"][0].get("owned_by") == "llamacpp"
    return LlamaCpp(endpoint) if is_llama_cpp else Vllm(endpoint)


def check_server(
    server: Server,
    connection: Connection,
    vocabulary: Vocabulary,
    adapters: Sequence[str],
    references: Mapping[str, Reference],
    max_logprobs: int,
) -> str:
    """Returns a hash of the server's answers, which changes with its weights or quantisation."""
    for name in adapters:
        if (copies := server.served.adapters.count(name)) != 1:
            raise TcrError(
                f"The server has {'several adapters' if copies else 'no adapter'} named {name}. "
                "Start it with the command that `tcr export` printed."
            )
    ask = Ask(vocabulary.encode(TRIAL_TEXT), top=min(_TOP, max_logprobs), fresh=True)
    intact = _logprobs(connection, ask)
    _logprobs(connection, replace(ask, top=max_logprobs))
    _check_vocabulary(connection, ask, vocabulary)
    # A busy server does not give the same numbers twice.
    noise = max(_ROUNDING, 2 * _distance(intact, _logprobs(connection, ask)))
    cooled = _logprobs(connection, replace(ask, sampling=Sampling(True, temperature=0.5)))
    if _distance(intact, cooled) > max(noise, 0.5):
        raise _not_raw()
    answers = {name: _logprobs(connection, replace(ask, adapter=name)) for name in adapters}
    for name in adapters:
        if _distance(intact, answers[name]) <= noise:
            raise TcrError(f"The server ignores the adapter {name}: it changes no probability.")
    most, known = replace(ask, top=max_logprobs), [n for n in adapters if n in references]
    _check_drift([_check_effect(connection, most, name, references[name]) for name in known])
    for first, second in combinations(adapters, 2):
        if answers[first] == answers[second] != intact:
            raise TcrError(f"The server holds one adapter under the names {first} and {second}.")
    rounded = [[(t, round(v, 2)) for t, v in top.items()] for top in (intact, *answers.values())]
    return digest(server.served.details, rounded)


def _logprobs(connection: Connection, ask: Ask) -> Logprobs:
    try:
        logprobs = connection.logprobs(ask)
    except Rejected as error:
        if ask.top <= _TOP:
            raise
        raise TcrError(
            f"{error}\nStart vLLM with --max-logprobs {ask.top}, or pass max_logprobs={_TOP}."
        ) from None
    if len(logprobs) < 2:
        raise TcrError("The server returns no log-probabilities, so no entropy can be measured.")
    if not math.fsum(math.exp(min(value, 1)) for value in logprobs.values()) <= 1.01:
        raise _not_raw()
    return logprobs


def _not_raw() -> TcrError:
    return TcrError(
        "The server's log-probabilities are not the model's raw ones. Start vLLM without "
        "--logprobs-mode."
    )


def _check_vocabulary(connection: Connection, ask: Ask, vocabulary: Vocabulary) -> None:
    written = connection.write(replace(ask, count=4, top=0))
    if set(written.tokens) & set(vocabulary.tokenizer.added_tokens_decoder):
        return  # Servers differ in which of these they show.
    ours = vocabulary.text(*written.tokens)
    if re.sub(r"[^!-~]", "", ours) != re.sub(r"[^!-~]", "", written.text):
        raise TcrError(
            f"The server's model has another tokenizer: its {written.text!r} reads here as "
            f"{ours!r}. Give that model as `pretrained`, or its own export as `bundle`."
        )


def _check_effect(connection: Connection, ask: Ask, name: str, reference: Reference) -> float:
    """Returns how far the server's plain model is from the exported one, in nats.

    Quantisation blurs an adapter's effect, so that distance is added to the tolerance.
    """
    ask = replace(ask, prompt=reference.prompt)
    intact, adapted = (
        _listed(_logprobs(connection, replace(ask, adapter=adapter)), reference.tokens, expected)
        for adapter, expected in ((None, reference.intact), (name, reference.adapted))
    )
    drift = math.sqrt(np.mean((intact - reference.intact) ** 2))
    effect = np.subtract(reference.adapted, reference.intact)
    if np.std(adapted - intact - effect) > _EFFECT_TOLERANCE * np.std(effect) + drift:
        raise TcrError(
            f"The server holds another adapter under the name {name}: its effect is not the one "
            "that `tcr export` measured. Start it with the command that the export printed."
        )
    return drift


def _check_drift(drifts: list[float]) -> None:
    """Quantisation can overturn one prediction, but only another model is far off in all."""
    if min(drifts, default=0) > _OTHER_MODEL:
        raise TcrError(
            "The server holds another model than the export's: its log-probabilities are off by "
            f"{min(drifts):.1f} nats or more. Start it with the command that `tcr export` printed."
        )
    if max(drifts, default=0) > _SAME_MODEL:
        logger.warning(
            "The server's log-probabilities are up to %.2f nats from the export's, as those of a "
            "quantised copy or a fine-tune would be.",
            max(drifts),
        )


def _listed(logprobs: Logprobs, tokens: list[int], expected: list[float]) -> np.ndarray:
    """Of a token that is not listed, it is only known that it lies below the last one."""
    last, pairs = min(logprobs.values()), zip(tokens, expected, strict=True)
    return np.array([logprobs.get(token, min(value, last)) for token, value in pairs])


def _distance(first: Logprobs, second: Logprobs) -> float:
    shared = first.keys() & second.keys()
    return max((abs(first[token] - second[token]) for token in shared), default=math.inf)
