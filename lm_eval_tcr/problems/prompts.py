"""The prompt for a question, with worked demonstrations."""

from collections.abc import Iterable

from lm_eval_tcr.problems.family import Problem

__all__ = ["STOP", "chat_messages", "plain_prompt"]

STOP = ("\nProblem:",)


def plain_prompt(demos: Iterable[Problem], question: str) -> str:
    shown = "".join(f"Problem:\n{d.question}\n\nAnswer:\n{d.solution}\n\n" for d in demos)
    return f"{shown}Problem:\n{question}\n\nAnswer:\n"


def chat_messages(demos: Iterable[Problem], question: str) -> list[dict[str, str]]:
    messages = []
    for demo in demos:
        messages.append({"role": "user", "content": demo.question})
        messages.append({"role": "assistant", "content": demo.solution})
    return [*messages, {"role": "user", "content": question}]
