"""The Python interface: a model in memory, decoding in any mode and with any parts."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch

from lm_eval_tcr.correction.record import EarlierRun
from lm_eval_tcr.correction.rule_decoder import RuleDecoder
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.generation import BUDGET_NAMES
from lm_eval_tcr.decoding.given_prompts import Prompt, listed, request_for
from lm_eval_tcr.decoding.prompting import PromptStyle, encode_prompt
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import as_whole
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Heads, parse_heads
from lm_eval_tcr.runtime.hooks import head_outputs
from lm_eval_tcr.storage.traces import Response, Trigger


class CorrectedModel:
    """Takes the settings of `tcr-hf`. Between passes the model is as it was given."""

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._earlier, given = EarlierRun.split(settings)
        if "version" in settings:  # A whole `config.tcr`, which also says how to load the model.
            given = {name: value for name, value in given.items() if _is_meant_as_a_setting(name)}
        self._decoder = RuleDecoder(Backbone(model), tokenizer, Settings(**given))
        self._earlier.check_bundle(self.settings)
        for part in (self._decoder.detector, self._decoder.corrector):
            if hasattr(part, "prepare"):
                part.prepare(self)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that bears on the text, with defaults filled in. It can be passed back."""
        return self._decoder.record()

    @property
    def engine(self) -> str:
        """`fast`, or `general` for a model that has to run through its own forward pass."""
        return self._decoder.backbone.engine

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt] | Mapping[str, Any],
        *,
        chat: bool = False,
        system: str = "",
        demonstrations: int = 2,
        multiturn: bool = True,
        chat_template_args: dict[str, Any] | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        batch_size: int = 32,
        on_text: Callable[[int, str, Trigger | None], None] | None = None,
        **gen_kwargs: Any,
    ) -> list[Response]:
        """One response for each prompt. A `Problem` is asked as lm-eval would ask it.

        Text, chat messages and token ids get no demonstrations. If they ask a task's question,
        they get that problem's rule, token budget and stop strings.

        `on_text` gets the prompt's index, each token's text once it is final, and its trigger.
        `gen_kwargs` are `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty` and `eos_token_id`. A prompt that is listed twice is sampled twice.
        """
        recorded = dict(self._earlier.gen_kwargs)
        budgets = [as_whole(recorded.pop(name)) for name in BUDGET_NAMES if name in recorded]
        max_new_tokens = next(iter(budgets), None) if max_new_tokens is None else max_new_tokens
        until = recorded.pop("until", ())
        stop, gen_kwargs = stop or until, gen_kwargs or recorded
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        style = PromptStyle(chat, system, demonstrations, chat_template_args or {}, multiturn)
        requests: list[Request] = []
        repeats: Counter[str] = Counter()
        for prompt in listed(prompts, self._decoder.backbone.config.vocab_size):
            request = request_for(prompt, self.tokenizer, style, max_new_tokens, stops)
            requests.append(replace(request, key=digest(request.prompt, repeats[request.prompt])))
            repeats[request.prompt] += 1

        def stream(index: int, row: Row, start: int) -> None:
            if on_text:
                triggers = {trigger.position: trigger for trigger in row.triggers}
                for position in range(start, len(row.tokens)):
                    on_text(index, row.states[position + 1].piece, triggers.get(position))

        policy = self._decoder.policy(gen_kwargs)
        self._decoder.check(requests)
        responses = dict(self._decoder.decode(requests, policy, batch_size, stream))
        return [responses[index] for index in range(len(requests))]

    def head_outputs(self, head: Heads, text: str) -> torch.Tensor:
        """The values that a `Gate` on `head` acts on while `text` is read: [tokens, head_dim]."""
        heads = parse_heads(head)
        if len(heads) != 1:
            raise TcrError(f"head_outputs takes one head, not {len(heads)}.")
        with self._decoder.evaluating():
            tokens = encode_prompt(self.tokenizer, text)
            return head_outputs(self._decoder.backbone, heads[0], tokens)


def _is_meant_as_a_setting(name: str) -> bool:
    """A near miss counts, so that it is refused and not dropped."""
    return bool(get_close_matches(name, Settings.names(), cutoff=0.65))
