"""A tokenizer, seen one token at a time."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from lm_eval_tcr.alignment.thinking import is_marker
from lm_eval_tcr.errors import TcrError

# A character is at most four bytes, and so at most four tokens.
LONGEST_CHARACTER = 4


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(t for t, entry in added.items() if entry.special)}
        # Tokens that are left out of a response's text. A thinking block must stay visible.
        markers = {text: t for t in special if is_marker(text := self._decode([t]))}
        if "<|channel|>" not in markers:
            markers.pop("<|end|>", None)  # Outside gpt-oss's format it ends a turn, as in Phi-3.
        self.special_markers = tuple(markers)
        self.special = special - set(markers.values())
        self._anchor = self.encode("a")
        self._anchor_length = len(self._decode(self._anchor))
        self._texts: dict[tuple[int, ...], str] = {}
        self._first_tokens: dict[str, int | None] = {}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, *tokens: int) -> str:
        """As the tokens read in mid-text: some tokenizers drop a space at the very start."""
        if tokens not in self._texts:
            self._texts[tokens] = self._decode([*self._anchor, *tokens])[self._anchor_length :]
        return self._texts[tokens]

    def first_token(self, text: str) -> int | None:
        """The one that `text` begins with in mid-text, where no space is added before it."""
        if text not in self._first_tokens:
            fitting = (token for token in self.encode(text) if text.startswith(self.text(token)))
            self._first_tokens[text] = next(fitting, None)
        return self._first_tokens[text]

    def token_ends(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Where each of `text`'s tokens ends in it. A BOS token that was added ends at 0."""
        for special in (False, True):
            cut = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
            if cut["input_ids"] == list(tokens) and "offset_mapping" in cut:
                return list(accumulate((end for _, end in cut["offset_mapping"]), max))
        raise TcrError(
            "This tokenizer can't say where a prompt's tokens lie, which combine=focus needs. "
            "Use its fast version, or another rule."
        )

    def response_text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.special])

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
