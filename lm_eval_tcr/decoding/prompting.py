"""Prompts as lm-eval would write them, for callers that don't go through it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from typing import Any

import jinja2

from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, Problem, parse_task
from lm_eval_tcr.problems.prompts import STOP, chat_messages, plain_prompt

DEFAULT_MAX_NEW_TOKENS = 256
_ANY_QUESTION, _ANY_ANSWER = "A question?", "An answer."
_ANY_TURNS = [
    {"role": "user", "content": _ANY_QUESTION},
    {"role": "assistant", "content": _ANY_ANSWER},
]
_demonstrations = lru_cache(maxsize=32)(Family.demonstrations)


@dataclass(frozen=True)
class PromptStyle:
    chat: bool = False
    system: str = ""
    demonstrations: int = 2
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    # lm-eval's `fewshot_as_multiturn`. If false, the demonstrations stand in the user's one turn.
    multiturn: bool = True

    @classmethod
    def of(cls, settings: Any) -> "PromptStyle":
        """From settings that have all its fields."""
        return cls(**{item.name: getattr(settings, item.name) for item in fields(cls)})

    @property
    def in_one_turn(self) -> bool:
        return self.chat and self.demonstrations > 0 and not self.multiturn

    def to_json(self) -> dict[str, Any]:
        """Has `multiturn` only where it changes the prompt, as older releases refuse it."""
        return {k: v for k, v in asdict(self).items() if k != "multiturn" or self.in_one_turn}

    def text(self, tokenizer: Any, question: str, family: Family | None) -> str:
        """With no family, `question` is any text, and gets no demonstrations or labels."""
        shown = _demonstrations(family, self.demonstrations) if family else []
        if not self.chat:
            text = plain_prompt(shown, question) if family else question
            return f"{self.system}\n\n{text}" if self.system else text
        if shown and not self.multiturn:
            shown, question = [], plain_prompt(shown, question)
        return self.chat_text(tokenizer, chat_messages(shown, question))

    def chat_text(self, tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> str:
        """A last message of the assistant's is left open, for the model to continue."""
        if not tokenizer.chat_template:
            raise TcrError("This model has no chat template. Ask it with a plain prompt.")
        system = [{"role": "system", "content": self.system}] if self.system else []
        is_begun = messages[-1]["role"] == "assistant"
        try:
            return tokenizer.apply_chat_template(
                [*system, *messages],
                tokenize=False,
                **{"continue_final_message" if is_begun else "add_generation_prompt": True},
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
        if isinstance(prompt, str):
            return request_of(tokenizer, self.text(tokenizer, prompt, None), None, budget, stop)
        text = self.text(tokenizer, prompt.question, prompt.family)
        return request_of(tokenizer, text, prompt, budget, stop)

    def wrote(self, tokenizer: Any, request: Request) -> bool:
        """Whether a task's prompt is in this style."""
        family, _ = parse_task(request.task or "")
        try:
            return self.text(tokenizer, request.question or "", family) == request.prompt
        except TcrError:
            return False

    def __str__(self) -> str:
        system = ", a system prompt" if self.system else ""
        shown = f"{self.demonstrations} demonstrations" + " in one turn" * self.in_one_turn
        return f"{'chat' if self.chat else 'plain'}{system}, {shown}"


def request_of(
    tokenizer: Any, text: str, problem: Problem | None, budget: int | None, stop: tuple[str, ...]
) -> Request:
    """`text` is the whole prompt, and asks `problem` if there is one."""
    usual_budget = problem.family.token_budget(problem.hops) if problem else DEFAULT_MAX_NEW_TOKENS
    return Request(
        prompt=text,
        tokens=tuple(encode_prompt(tokenizer, text)),
        max_new_tokens=usual_budget if budget is None else budget,
        key="",
        stop=tuple(filter(None, (*stop, *STOP) if problem else stop)),
        task=problem.task if problem else None,
        question=problem.question if problem else None,
    )


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """A chat template may have written the BOS token already."""
    bos = tokenizer.bos_token
    return tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))


def response_tokens(vocabulary: Vocabulary, prompt: str, text: str) -> list[int]:
    """`text`, cut as a demonstration's solution is cut after such a prompt.

    SentencePiece may put a space before what follows a special token, as may a chat template.
    """
    ending, lead = _before_an_answer(vocabulary.tokenizer)
    text = lead + text.removeprefix(lead) if lead and prompt.endswith(ending) else text
    before, joint = vocabulary.encode(prompt), vocabulary.encode(prompt + text)
    if joint[: len(before)] == before:
        return joint[len(before) :]
    return list(mid_text_tokens(vocabulary, text)) or vocabulary.encode(text)


def mid_text_tokens(vocabulary: Vocabulary, text: str) -> tuple[int, ...]:
    """How `text` is tokenised behind an anchor that doesn't merge with it."""
    for anchor in "0=a":
        before, tokens = vocabulary.encode(anchor), vocabulary.encode(anchor + text)
        if tokens[: len(before)] == before and not (anchor + text[:1]).isdigit():
            return tuple(tokens[len(before) :])
    return ()


def end_of_turn(vocabulary: Vocabulary) -> list[int]:
    """The token that the chat template puts after an answer, which need not be the EOS token."""
    answered = vocabulary.tokenizer.apply_chat_template(_ANY_TURNS, tokenize=False)
    return vocabulary.encode(answered.rpartition(_ANY_ANSWER)[2].lstrip(" "))[:1]


def _before_an_answer(tokenizer: Any) -> tuple[str, str]:
    """How a chat prompt ends, and the space that the template adds before an answer, if any."""
    if not tokenizer.chat_template:
        return "", ""
    try:
        asked = tokenizer.apply_chat_template(
            _ANY_TURNS[:1], tokenize=False, add_generation_prompt=True
        )
        answered = tokenizer.apply_chat_template(_ANY_TURNS, tokenize=False)
    except jinja2.TemplateError:
        return "", ""
    ending = asked.rpartition(_ANY_QUESTION)[2]
    return ending, " " * (bool(ending) and f"{ending} {_ANY_ANSWER}" in answered)
