"""The Python interface: a model in memory, decoding in any mode and with any parts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
import torch

from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.decoding.records import Request, Response, Trigger
from lm_eval_tcr.decoding.rows import Row
from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.prompts import STOP, chat_messages, plain_prompt
from lm_eval_tcr.runtime.backbone import Backbone
from lm_eval_tcr.runtime.gates import Heads, parse_heads
from lm_eval_tcr.training.bundles import choose_bundle

DEFAULT_MAX_NEW_TOKENS = 256


class _Style(NamedTuple):
    chat: bool
    system: str
    demonstrations: int
    template_arguments: dict[str, Any]


class CorrectedModel:
    """Takes the settings of `tcr-hf`. Between passes the model is as it was given."""

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        given, backbone = Settings.of(settings), Backbone(model)
        fine_tuned = bool(getattr(model, "peft_config", None))
        if bundle := choose_bundle(given, model.name_or_path, fine_tuned):
            bundle.check_shape(backbone.layer_count, backbone.head_count)
            given = bundle.fill(given)
        self._decoder = Decoder(backbone, tokenizer, given)
        for part in (self._decoder.detector, self._decoder.corrector):
            if hasattr(part, "prepare"):
                part.prepare(self)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that bears on the text, with defaults filled in."""
        return self._decoder.description()

    def generate(
        self,
        prompts: str | Problem | Sequence[str | Problem],
        *,
        chat: bool = False,
        system: str = "",
        demonstrations: int = 2,
        chat_template_args: dict[str, Any] | None = None,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        batch_size: int = 32,
        on_text: Callable[[int, str, Trigger | None], None] | None = None,
        **gen_kwargs: Any,
    ) -> list[Response]:
        """One response for each prompt. A `Problem` is asked as lm-eval would ask it.

        `on_text` gets the prompt's index, each token's text once it is final, and its trigger.
        `gen_kwargs` are `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty` and `eos_token_id`. A prompt that is listed twice is sampled twice.
        """
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        style = _Style(chat, system, demonstrations, chat_template_args or {})
        requests: list[Request] = []
        repeats: Counter[str] = Counter()
        for prompt in [prompts] if isinstance(prompts, str | Problem) else prompts:
            request = self._request(prompt, style, max_new_tokens, stops)
            requests.append(replace(request, key=digest(request.prompt, repeats[request.prompt])))
            repeats[request.prompt] += 1

        def stream(index: int, row: Row, start: int) -> None:
            if on_text:
                triggers = {trigger.position: trigger for trigger in row.triggers}
                for position in range(start, len(row.tokens)):
                    on_text(index, row.marks[position + 1].piece, triggers.get(position))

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
            return self._decoder.backbone.head_outputs(heads[0], self._encode(text))

    def _encode(self, text: str) -> list[int]:
        """A chat template may have written the BOS token already."""
        bos = self.tokenizer.bos_token
        return self.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def _request(
        self, prompt: str | Problem, style: _Style, budget: int | None, stop: tuple[str, ...]
    ) -> Request:
        task = question = None
        if isinstance(prompt, str):
            text, messages = prompt, [{"role": "user", "content": prompt}]
            usual_budget = DEFAULT_MAX_NEW_TOKENS
        else:
            task, question, family = prompt.task, prompt.question, prompt.family
            demonstrations = family.demonstrations(style.demonstrations)
            text = plain_prompt(demonstrations, question)
            messages = chat_messages(demonstrations, question)
            usual_budget, stop = family.token_budget(prompt.hops), (*stop, *STOP)
        if not style.chat:
            text = f"{style.system}\n\n{text}" if style.system else text
        elif not self.tokenizer.chat_template:
            raise TcrError("This model has no chat template. Ask it with a plain prompt.")
        else:
            system = [{"role": "system", "content": style.system}] if style.system else []
            arguments = {"tokenize": False, "add_generation_prompt": True}
            try:
                text = self.tokenizer.apply_chat_template(
                    system + messages, **arguments, **style.template_arguments
                )
            except jinja2.TemplateError as error:
                raise TcrError(f"The model's chat template refuses this prompt: {error}") from None
        return Request(
            prompt=text,
            tokens=tuple(self._encode(text)),
            max_new_tokens=usual_budget if budget is None else budget,
            key="",
            stop=tuple(filter(None, stop)),
            task=task,
            question=question,
        )
