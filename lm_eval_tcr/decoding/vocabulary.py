"""A tokenizer, seen one token at a time."""

from typing import Any

# A character is at most four bytes, and so at most four tokens.
LONGEST_CHARACTER = 4


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special = frozenset(tokenizer.all_special_ids) | {
            token for token, entry in added.items() if entry.special
        }
        self._anchor = self.encode("a")
        self._anchor_length = len(self._decode(self._anchor))
        self._texts: dict[tuple[int, ...], str] = {}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, *tokens: int) -> str:
        """As the tokens read in mid-text: some tokenizers drop a space at the very start."""
        if tokens not in self._texts:
            self._texts[tokens] = self._decode([*self._anchor, *tokens])[self._anchor_length :]
        return self._texts[tokens]

    def response_text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
