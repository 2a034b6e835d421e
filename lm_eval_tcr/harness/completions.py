"""A response's text, with what only the back end knows of how it ended."""

from collections.abc import Sequence
from typing import Any

from lm_eval.models.utils import postprocess_generated_text

from lm_eval_tcr.alignment.thinking import ends_in_thinking, is_marker, with_opening
from lm_eval_tcr.decoding.vocabulary import Vocabulary

# A chat template that switches thinking off closes an empty block within this many characters.
_PROMPT_END = 100


class Completion(str):
    """Still a string for lm-eval. `--use_cache` pickles it, so it must keep its import path."""

    reached_limit: bool | None = None  # None where the back end doesn't tell
    thinking_removed: bool = False  # a finished thinking block stood before this text

    @classmethod
    def of(cls, text: str, source: Any = None, **known: Any) -> "Completion":
        """`text`, with all that is known of `source` and the fields in `known`."""
        completion = cls(text)
        vars(completion).update(getattr(source, "__dict__", {}), **known)
        return completion


def postprocess(generation: str, stop: Any, think_end_token: str | None) -> Completion:
    """lm-eval's `postprocess_generated_text`, but noting what it cut off."""
    if think_end_token and ends_in_thinking(generation):
        think_end_token = None  # In gpt-oss's format, `<|message|>` also opens the thinking.
    text = Completion.of(postprocess_generated_text(generation, stop, think_end_token), generation)
    if think_end_token and think_end_token in generation:
        text.thinking_removed = True
    if text != postprocess_generated_text(generation, None, think_end_token):
        text.reached_limit = False
    return text


def from_tokens(
    vocabulary: Vocabulary,
    tokens: list[int],
    stop: Sequence[str],
    think_end: int | str | None,
    reached_limit: bool,
) -> Completion:
    """As `hf` would return them, except that thinking markers stay where they are special."""
    if isinstance(think_end, str):
        special = {vocabulary.text(token): token for token in vocabulary.special}
        think_end = special.get(think_end, think_end)
    start = 0
    if isinstance(think_end, int) and not ends_in_thinking(vocabulary.response_text(tokens)):
        start = max((i + 1 for i, token in enumerate(tokens) if token == think_end), default=0)
    text = vocabulary.response_text(tokens[start:])
    if isinstance(think_end, int):
        text, think_end = text.lstrip(), None
    known = Completion.of(text, reached_limit=reached_limit, thinking_removed=start > 0)
    return postprocess(known, list(stop), think_end)


def with_unfinished_thinking_marked(prompt: Any, response: str, think_end: str | None) -> str:
    """Thinking that never ended gets its opening marker, so that the text alone can be scored."""
    if getattr(response, "thinking_removed", bool(think_end)):
        return response
    # A chat API applies its template out of sight.
    seen = prompt if isinstance(prompt, str) else ""
    marked = with_opening(seen, response)
    if think_end and getattr(response, "reached_limit", False):
        told_by_markers = seen and is_marker(think_end)
        switched_off = think_end in seen[-_PROMPT_END:]
        if not (told_by_markers or switched_off or ends_in_thinking(marked)):
            marked = with_opening("<think>", marked)
    return Completion.of(marked, response)
