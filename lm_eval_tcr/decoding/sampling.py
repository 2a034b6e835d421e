"""Generation settings, resolved as transformers resolves them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import MinPLogitsWarper, TopPLogitsWarper

from lm_eval_tcr.decoding.generation import BUDGET_NAMES, NUMBERS, checked_number, refuse_misspelt
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import as_whole

logger = logging.getLogger(__name__)

# These would change the text and are not implemented, so only the neutral value is accepted.
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": 0,
    "bad_words_ids": 0,
    "suppress_tokens": 0,
    "begin_suppress_tokens": 0,
    "sequence_bias": 0,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "exponential_decay_length_penalty": 0,
    "penalty_alpha": 0,
    "watermarking_config": 0,
    "stop_strings": 0,
    "token_healing": 0,
}


# Its repr is part of a journal's keys, so the names and the order of its fields must stay.
@dataclass(frozen=True)
class Sampling:
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    eos_token_ids: tuple[int, ...] = ()

    @classmethod
    def resolve(cls, given: Mapping[str, Any], config: Any, eos_token_id: int | None) -> "Sampling":
        """`given` beats the model's generation config. Greedy unless `given` asks otherwise."""
        given = {name: value for name, value in given.items() if value is not None}
        _check_given(given, config)
        do_sample = given.get("do_sample", given.get("temperature", 0) > 0)
        if do_sample and given.get("temperature") == 0:
            logger.warning("do_sample=true with temperature 0: the model's temperature is used.")
            del given["temperature"]
        if not do_sample and given.get("temperature"):
            logger.warning("do_sample is false, so the temperature is ignored. Add do_sample=true.")
        values = {}
        for name, (default, _, _) in NUMBERS.items():
            value = given.get(name, getattr(config, name, None))
            if do_sample or name == "repetition_penalty":
                values[name] = checked_number(name, default if value is None else value)
        if values.get("temperature") == 0:
            raise TcrError("The model's temperature is 0. To sample, give a temperature above 0.")
        eos = given.get("eos_token_id", getattr(config, "eos_token_id", None))
        ends = {eos_token_id, *(eos if isinstance(eos, list | tuple) else [eos])}
        eos_token_ids = tuple(sorted(end for end in ends if end is not None))
        return cls(do_sample=bool(do_sample), eos_token_ids=eos_token_ids, **values)

    def shortlist(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores after temperature, top-k, top-p and min-p, and the tokens they belong to."""
        if 0 < self.top_k < scores.shape[1]:
            scores, tokens = scores.topk(self.top_k)
        else:
            tokens = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        warped: Any = scores / self.temperature
        unused: Any = None
        if self.top_p < 1:
            warped = TopPLogitsWarper(self.top_p)(unused, warped)
        if self.min_p > 0:
            warped = MinPLogitsWarper(self.min_p)(unused, warped)
        return warped, tokens


def check_generation(gen_kwargs: Mapping[str, Any]) -> None:
    """Refuses what no model could be decoded with, so that none need be loaded first."""
    given = {name: value for name, value in gen_kwargs.items() if value is not None}
    for name in (*BUDGET_NAMES, "max_length"):
        budget = as_whole(given.pop(name, 1))
        if isinstance(budget, bool) or not isinstance(budget, int) or budget < 1:
            raise TcrError(f"{name}={budget!r} must be a whole number from 1 up.")
    for name, kind, words in (("until", str, "text"), ("eos_token_id", int, "token id")):
        value = given.get(name, [])
        if not all(
            isinstance(v, kind) for v in (value if isinstance(value, list | tuple) else [value])
        ):
            raise TcrError(f"{name}={value!r} must be a {words}, or a list of them.")
    elsewhere = ("until", "stop", "dola_layers")
    _check_given({name: value for name, value in given.items() if name not in elsewhere}, None)


def _check_given(given: Mapping[str, Any], config: Any) -> None:
    refuse_misspelt(given)
    for name in NUMBERS.keys() & given.keys():
        checked_number(name, given[name])
    if given.get("do_sample", False) not in (True, False):
        raise TcrError(f"do_sample={given['do_sample']!r} is neither true nor false.")
    known = ("do_sample", *NUMBERS, "eos_token_id")
    if unknown := sorted(set(given) - {*known, *_NEUTRAL, "use_cache", "pad_token_id"}):
        raise TcrError(
            f"The generation setting `{unknown[0]}` is unknown. "
            f"Choose from: max_new_tokens, until, {', '.join(known)}."
        )
    for name, neutral in _NEUTRAL.items():
        value = given.get(name, getattr(config, name, None))
        if value and value != neutral:
            raise TcrError(
                f"The generation setting {name}={value!r} is not implemented here. Switch it off "
                f"with {name}={neutral} among the generation settings, or use --model hf."
            )
