"""Refuses requests that one of lm-eval's back ends would alter without an error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lm_eval_tcr.errors import TcrError

# lm-eval never tells a task which model will answer it.
_model: ContextVar[Any] = ContextVar("model", default=None)


@contextmanager
def answering(model: Any) -> Iterator[None]:
    token = _model.set(model)
    try:
        yield
    finally:
        _model.reset(token)


def class_names(model: Any) -> set[str]:
    """Back ends are told apart by name, since importing one's class imports its libraries."""
    return {kind.__name__ for kind in type(model).__mro__}


def think_end() -> str | None:
    """The text up to which the back end removes a response's thinking, if it was given one."""
    model = _model.get()
    end = getattr(model, "think_end_token", None)
    return model.tok_decode(end, skip_special_tokens=False) if isinstance(end, int) else end


def loses_thinking() -> bool:
    """Whether lm-eval's own decoding of this model's tokens hides how its thinking ended."""
    from lm_eval_tcr.decoding.vocabulary import Vocabulary

    model = _model.get()
    if "HFLM" not in class_names(model):
        return False
    return bool(think_end() or Vocabulary(model.tokenizer).special_markers)


def check_requests(task: str, requests: Sequence[Any]) -> None:
    model = _model.get()
    kinds = class_names(model)
    if model is None or "TcrLM" in kinds or not requests:  # tcr-hf makes its own checks
        return
    settings = requests[0].args[1]
    unset_means_zero = not kinds.isdisjoint({"HFLM", "TemplateAPI"})
    if unset_means_zero and settings.get("do_sample") and "temperature" not in settings:
        raise TcrError(
            "This back end takes an unset temperature as 0, so do_sample=true would not sample.\n"
            "Add one, as in --gen_kwargs do_sample=true,temperature=0.7."
        )
    if "max_gen_toks" in settings:
        _check_context(task, model, [r.args[0] for r in requests], settings["max_gen_toks"])


def _check_context(task: str, model: Any, prompts: list[Any], budget: int) -> None:
    measured = measure(model, prompts)
    if measured is None:
        return
    context, longest = measured
    # An encoder-decoder model writes into a context of its own.
    reserved = 0 if getattr(model, "backend", None) == "seq2seq" else budget
    if longest + reserved <= context:
        return
    smaller_budget = f"--gen_kwargs max_gen_toks={context - longest}, " if longest < context else ""
    raise TcrError(
        f"{task} needs {longest} tokens of prompt and {budget} of response, but the model's "
        f"max_length is {context}, so the start of the prompt would be cut.\n"
        f"Raise max_length in --model_args if the model allows, or use {smaller_budget}"
        "fewer demonstrations or fewer hops."
    )


def measure(model: Any, prompts: list[Any]) -> tuple[int, int] | None:
    """The context's length and the longest prompt's, where the back end counts tokens itself."""
    if not getattr(model, "tokenized_requests", True):
        return None
    if not all(isinstance(prompt, str) for prompt in prompts):
        return None
    try:
        context = model.max_length
        if not isinstance(context, int):
            return None
        return context, max(len(model.tok_encode(prompt)) for prompt in prompts)
    except (AttributeError, NotImplementedError):
        return None
