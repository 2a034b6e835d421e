"""What goes into the decoding loop."""

from dataclasses import dataclass

from lm_eval_tcr.problems.discovery import family_name


# Its repr is part of a journal's keys, so the names and the order of its fields must stay.
@dataclass(frozen=True)
class Request:
    """One response to write. It holds nothing that a solver computed.

    `key` seeds its random numbers. `task` and `question` are set for a task with a template.
    """

    prompt: str
    tokens: tuple[int, ...]
    max_new_tokens: int
    key: str
    stop: tuple[str, ...] = ()
    think_end: str | None = None
    task: str | None = None
    question: str | None = None

    @property
    def family(self) -> str | None:
        return self.task and family_name(self.task)
