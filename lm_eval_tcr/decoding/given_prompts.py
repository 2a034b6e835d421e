"""The forms in which a caller may give a prompt, and the task's question that one may ask."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from lm_eval_tcr.decoding.prompting import PromptStyle, request_of
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Problem, families
from lm_eval_tcr.problems.prompts import plain_prompt
from lm_eval_tcr.runtime.caches import common_length

# Text, a problem, chat messages or token ids.
Prompt = str | Problem | Sequence[Mapping[str, Any]] | Sequence[int] | torch.Tensor

_MARK = "\ue000"
_LABEL, _, _LAST_LABEL = plain_prompt([], _MARK).partition(_MARK)


def listed(prompts: Any, vocabulary_size: int) -> list[Any]:
    """From one prompt, several, or a tokenizer's output, whose padding is left out."""
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        rows = listed(prompts["input_ids"], vocabulary_size)
        if prompts.get("attention_mask") is None:
            return rows
        pairs = zip(rows, listed(prompts["attention_mask"], 2), strict=True)
        return [[t for t, is_real in zip(*pair, strict=True) if is_real] for pair in pairs]
    items = _as_list(prompts)
    is_one = not isinstance(items, list) or (items and isinstance(items[0], Integral | Mapping))
    return [_checked(_as_list(item), vocabulary_size) for item in ([items] if is_one else items)]


def request_for(
    prompt: Any, tokenizer: Any, style: PromptStyle, budget: int | None, stop: tuple[str, ...]
) -> Request:
    """For one of the prompts that `listed` returns."""
    if isinstance(prompt, Problem):
        return style.request(tokenizer, prompt, budget, stop)
    if isinstance(prompt, str):
        text, asked = style.text(tokenizer, prompt, None), prompt
    elif prompt and isinstance(prompt[0], Mapping):
        text = style.chat_text(tokenizer, prompt)
        asked = prompt[-1]["content"] if prompt[-1]["role"] == "user" else ""
    else:
        if style.chat or style.system:
            raise TcrError("Token ids are read as they are. Leave `chat` and `system` out.")
        text = _decoded(tokenizer, prompt)
        problem = _problem_in(text, tokenizer, style)
        return replace(request_of(tokenizer, text, problem, budget, stop), tokens=tuple(prompt))
    # A message's content may be a list of parts, which the template has joined.
    problem = _problem_in(asked if isinstance(asked, str) else text, tokenizer, style)
    return request_of(tokenizer, text, problem, budget, stop)


def _as_list(given: Any) -> Any:
    given = given.tolist() if hasattr(given, "tolist") else given
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_several else given


def _checked(prompt: Any, vocabulary_size: int) -> Any:
    if isinstance(prompt, str | Problem):
        return prompt
    if isinstance(prompt, list):
        if all(isinstance(token, Integral) for token in prompt):
            if unknown := [token for token in prompt if not 0 <= token < vocabulary_size]:
                raise TcrError(
                    f"The token id {unknown[0]} is not one of this model's, which run from 0 to "
                    f"{vocabulary_size - 1}."
                )
            return list(map(int, prompt))
        if all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in prompt):
            return prompt
    raise TcrError(
        f"{prompt!r:.80} is not a prompt. Give text, a Problem, a list of token ids, or a list of "
        "chat messages that each have a `role` and a `content`."
    )


def _decoded(tokenizer: Any, tokens: list[int]) -> str:
    """If it can be found, a text that is cut into these tokens again, as focus needs."""
    specials = "|".join(map(re.escape, tokenizer.added_tokens_encoder))
    for adds_bos in (True, False):
        cut = tokens[1:] if adds_bos and tokens[:1] == [tokenizer.bos_token_id] else tokens
        decoded = tokenizer.decode(cut, clean_up_tokenization_spaces=False)
        # SentencePiece may have put a space after each special token.
        for text in (decoded, re.sub(f"({specials}) ", r"\1", decoded)):
            if tokenizer.encode(text, add_special_tokens=adds_bos) == tokens:
                return text
    return decoded


def _problem_in(text: str, tokenizer: Any, style: PromptStyle) -> Problem | None:
    """The problem that the text asks last: bare, in the plain format, or in a chat's last turn."""
    text = _last_turn(text, tokenizer, style)
    if text.rstrip().endswith(_LAST_LABEL.strip()):
        text = text.rstrip().removesuffix(_LAST_LABEL.strip()).rpartition(_LABEL)[2]
    readings = (family.read(text.strip(), exact=True) for family in families().values())
    return next(filter(None, readings), None)


def _last_turn(text: str, tokenizer: Any, style: PromptStyle) -> str:
    """The user's last message, if the chat template wrote the text. Else the text itself."""
    asking = {"role": "user", "content": _MARK}
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    with suppress(TcrError):  # There is no template, or it refuses these turns.
        first, _, ending = style.chat_text(tokenizer, [asking]).partition(_MARK)
        later = style.chat_text(tokenizer, [*earlier, asking]).partition(_MARK)[0]
        opening = first[len(first) - common_length(first[::-1], later[::-1]) :]
        # Token ids may have lost the white space around special tokens.
        opening, ending = (r"\s*".join(map(re.escape, part.split())) for part in (opening, ending))
        if opening and (end := re.search(rf"{ending}\s*\Z", text)):
            return re.split(opening, text[: end.start()])[-1]
    return text
