"""Prompts as lm-eval would write them, for callers that don't go through it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jinja2

from lm_eval_tcr.decoding.records import Request
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem, parse_task
from lm_eval_tcr.problems.prompts import STOP, chat_messages, plain_prompt

DEFAULT_MAX_NEW_TOKENS = 256
_demonstrations = lru_cache(maxsize=32)(Family.demonstrations)


@dataclass(frozen=True)
class PromptStyle:
    chat: bool = False
    system: str = ""
    demonstrations: int = 2
    chat_template_args: dict[str, Any] = field(default_factory=dict)

    def text(self, tokenizer: Any, question: str, family: Family | None) -> str:
        """With no family, `question` is any text, and gets no demonstrations or labels."""
        shown = _demonstrations(family, self.demonstrations) if family else []
        if not self.chat:
            text = plain_prompt(shown, question) if family else question
            return f"{self.system}\n\n{text}" if self.system else text
        if not tokenizer.chat_template:
            raise TcrError("This model has no chat template. Ask it with a plain prompt.")
        system = [{"role": "system", "content": self.system}] if self.system else []
        try:
            return tokenizer.apply_chat_template(
                system + chat_messages(shown, question),
                tokenize=False,
                add_generation_prompt=True,
                **self.chat_template_args,
            )
        except jinja2.TemplateError as error:
            raise TcrError(f"The model's chat template refuses this prompt: {error}") from None

    def request(
        self,
        tokenizer: Any,
        prompt: str | Problem,
        budget: int | None = None,
        stop: tuple[str, ...] = (),
    ) -> Request:
        task = question = None
        if isinstance(prompt, str):
            text, usual_budget = self.text(tokenizer, prompt, None), DEFAULT_MAX_NEW_TOKENS
        else:
            task, question, family = prompt.task, prompt.question, prompt.family
            text = self.text(tokenizer, question, family)
            usual_budget, stop = family.token_budget(prompt.hops), (*stop, *STOP)
        return Request(
            prompt=text,
            tokens=tuple(encode_prompt(tokenizer, text)),
            max_new_tokens=usual_budget if budget is None else budget,
            key="",
            stop=tuple(filter(None, stop)),
            task=task,
            question=question,
        )

    def wrote(self, tokenizer: Any, request: Request) -> bool:
        """Whether a task's prompt is in this style."""
        family, _ = parse_task(request.task or "")
        try:
            return self.text(tokenizer, request.question or "", family) == request.prompt
        except TcrError:
            return False

    def __str__(self) -> str:
        system = ", a system prompt" if self.system else ""
        return f"{'chat' if self.chat else 'plain'}{system}, {self.demonstrations} demonstrations"


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """A chat template may have written the BOS token already."""
    bos = tokenizer.bos_token
    return tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))
