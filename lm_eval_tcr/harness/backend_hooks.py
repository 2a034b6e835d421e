"""Keeps what lm-eval's back ends throw away: thinking markers, and why a response ended.

The hooks are in place only while a back end answers one of our tasks.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.harness import completions
from lm_eval_tcr.harness.backends import class_names
from lm_eval_tcr.harness.completions import Completion


@contextmanager
def returning_completions(lm: Any, tasks: set[str]) -> Iterator[None]:
    """Within it, `lm` answers the requests of these tasks with `Completion`s."""
    generate = lm.generate_until

    def generate_until(requests: list[Any], **options: Any) -> list[str]:
        ours = [request for request in requests if request.task_name in tasks]
        others = [request for request in requests if request.task_name not in tasks]
        with _hooks(lm):
            our_texts = iter(generate(ours, **options) if ours else ())
        other_texts = iter(generate(others, **options) if others else ())
        return [next(our_texts if r.task_name in tasks else other_texts) for r in requests]

    with patch.object(lm, "generate_until", generate_until):
        yield


def _hooks(lm: Any) -> ExitStack:
    stack, kinds = ExitStack(), class_names(lm)
    for name in {kind.__module__ for kind in type(lm).__mro__}:
        if hasattr(module := sys.modules.get(name), "postprocess_generated_text"):
            hook = patch.object(module, "postprocess_generated_text", completions.postprocess)
            stack.enter_context(hook)
    for kind, patched in {"HFLM": _transformers, "VLLM": _vllm, "TemplateAPI": _api}.items():
        if kind in kinds:
            stack.enter_context(patched(lm))
    return stack


def _transformers(lm: Any) -> AbstractContextManager[Any]:
    """`hf` generates a batch, and then decodes its rows in order."""
    generate, decode, think_end = lm._model_generate, lm.tok_decode, lm.think_end_token
    vocabulary, undecoded = Vocabulary(lm.tokenizer), deque[Completion]()
    eos = getattr(getattr(lm.model, "generation_config", None), "eos_token_id", None)
    ends = {lm.eot_token_id, lm.tokenizer.pad_token_id, *(eos if isinstance(eos, list) else [eos])}

    def model_generate(context: Any, max_length: int, stop: list[str], **options: Any) -> Any:
        rows = generate(context=context, max_length=max_length, stop=stop, **options)
        for row in rows.tolist():
            reached = len(row) >= max_length and row[-1] not in ends
            tokens = row[context.shape[1] :] if lm.backend == "causal" else row
            undecoded.append(completions.from_tokens(vocabulary, tokens, stop, think_end, reached))
        return rows

    def tok_decode(tokens: Any, **options: Any) -> str:
        return undecoded.popleft() if undecoded else decode(tokens, **options)

    return patch.multiple(
        lm, _model_generate=model_generate, tok_decode=tok_decode, think_end_token=None
    )


def _vllm(lm: Any) -> AbstractContextManager[Any]:
    generate = lm._model_generate

    def model_generate(*arguments: Any, **options: Any) -> Any:
        results = generate(*arguments, **options)
        for output in (result.outputs[0] for result in results):
            output.text = Completion.of(output.text, reached_limit=output.finish_reason == "length")
        return results

    return patch.object(lm, "_model_generate", model_generate)


def _api(lm: Any) -> AbstractContextManager[Any]:
    parse = lm.parse_generations

    def parse_generations(outputs: Any, **options: Any) -> list[str | None]:
        texts = parse(outputs=outputs, **options)
        replies = outputs if isinstance(outputs, list) else [outputs]
        endings = [ending for reply in replies for ending in _endings(reply)]
        if len(endings) != len(texts):
            return texts
        # A server that keeps the thinking apart sends no text if the limit came first.
        return [
            Completion.of(text or "", text, **ending)
            if text is not None or ending.get("reached_limit")
            else None
            for text, ending in zip(texts, endings, strict=True)
        ]

    return patch.object(lm, "parse_generations", parse_generations)


def _endings(reply: Any) -> Iterator[dict[str, bool]]:
    """For each text of a reply in OpenAI's format or in Anthropic's."""
    if not isinstance(reply, dict):
        return
    for choice in sorted(reply.get("choices") or [reply], key=lambda c: c.get("index", 0)):
        reason = choice.get("finish_reason") or choice.get("stop_reason")
        ending = {"reached_limit": reason in ("length", "max_tokens")} if reason else {}
        message = choice.get("message") or {}
        if message.get("content") and (
            message.get("reasoning") or message.get("reasoning_content")
        ):
            ending["thinking_removed"] = True
        yield ending
