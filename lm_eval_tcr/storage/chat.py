"""Chat messages as Inspect and OpenAI store them, and the row that one reply becomes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.formats import Stored
from lm_eval_tcr.storage.records import Record

_QUESTION_LABEL = re.compile(r"^(?=(?:Problem|Question|Q):)", re.MULTILINE)


@dataclass(frozen=True)
class Generation(Record):
    """One reply in another tool's log, with our names for its fields. It may lack a task."""

    repeat: int = 0
    cut_off: bool | None = None  # at the token limit; None where the log doesn't tell


class Part(Stored):
    type: str = ""
    text: str = ""
    refusal: str = ""
    reasoning: str = ""
    redacted: bool = False  # then `reasoning` is encrypted
    summary: str | None = None

    @property
    def thinking(self) -> str:
        if self.type == "reasoning":
            return (not self.redacted and self.reasoning) or self.summary or ""
        return self.text if self.type in ("reasoning_text", "summary_text") else ""


class Message(Stored):
    role: str = ""
    content: list[Part] | str | None = None
    refusal: str | None = None
    # Where vLLM, DeepSeek and early Inspect put the thinking.
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def parts(self) -> list[Part]:
        return [Part(text=self.content)] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        texts = (part.text or part.refusal for part in self.parts if not part.thinking)
        return "\n".join(filter(None, texts)) or self.refusal or ""

    def response(self, cut_off: bool | None) -> str:
        """The text behind its thinking, in the markup that the readers know."""
        thoughts = [self.reasoning_content or self.reasoning, *(p.thinking for p in self.parts)]
        if not (thinking := "\n".join(filter(None, thoughts))):
            return self.text
        if cut_off and not self.text:
            return f"<think>{thinking}"
        return f"<think>{thinking}</think>{self.text}"


def question_in(prompt: str | Sequence[Message]) -> str:
    """The last user message, without any labelled demonstrations before its question."""
    if not isinstance(prompt, str):
        asked = [message.text for message in prompt if message.role == "user"]
        if not asked:
            raise TcrError("its prompt has no user message")
        prompt = asked[-1]
    _, *labelled = _QUESTION_LABEL.split(prompt)
    return labelled[-1] if len(labelled) > 1 else prompt
