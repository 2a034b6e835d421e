"""Tries a server before a run, so that no rule's name is put on text that did not follow it."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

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

_TOP = 20
# In nats: more than float32's rounding of a log-probability.
_ROUNDING = 1e-3
# How far an adapter's effect may be from the exported one, as a share of that. An adapter that is
# ignored is off by 1, and so is one that acts twice.
_EFFECT_TOLERANCE = 0.75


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
        if name in references:
            _check_effect(connection, replace(ask, top=max_logprobs), name, references[name])
        elif _distance(intact, answers[name]) <= noise:
            raise TcrError(f"The server ignores the adapter {name}: it changes no probability.")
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


def _check_effect(connection: Connection, ask: Ask, name: str, reference: Reference) -> None:
    if (error := effect_error(connection, ask, name, reference)) > _EFFECT_TOLERANCE:
        raise TcrError(
            f"The server ignores the adapter {name}, or holds another adapter or model: the effect "
            f"on its probabilities is off by {error:.0%} of what `tcr export` measured. Start it "
            "with the command that the export printed."
        )


def effect_error(connection: Connection, ask: Ask, name: str, reference: Reference) -> float:
    """Quantisation moves log-probabilities by much more than it moves an adapter's effect."""
    ask = replace(ask, prompt=reference.prompt)
    intact, adapted = (_logprobs(connection, replace(ask, adapter=n)) for n in (None, name))
    expected, errors = [], []
    for token, before, after in zip(
        reference.tokens, reference.intact, reference.adapted, strict=True
    ):
        if token in intact:
            # Of a token that has left the list, it is only known that it lies below the last.
            found = adapted.get(token, min(after, *adapted.values()))
            expected.append(after - before)
            errors.append(found - intact[token] - expected[-1])
    if len(expected) < 2 or not statistics.pstdev(expected):
        return 1.0
    return statistics.pstdev(errors) / statistics.pstdev(expected)


def _distance(first: Logprobs, second: Logprobs) -> float:
    shared = first.keys() & second.keys()
    return max((abs(first[token] - second[token]) for token in shared), default=math.inf)
