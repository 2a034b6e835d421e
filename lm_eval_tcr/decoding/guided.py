"""A template's strict grammar, lifted from characters to one tokenizer's tokens.

A token is allowed if the template accepts its text and the tokenizer would itself have cut the
text there. Where that leaves one token, it is written for the model. So fixed text keeps the
tokenisation of the demonstrations, and a choice falls at its first differing token.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch

from lm_eval_tcr.alignment import Guide
from lm_eval_tcr.decoding.prompting import mid_text_tokens, response_tokens
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import parse_task

# How far past a token the text is spelled out to see where the tokenizer cuts it.
LOOKAHEAD_CHARS = 16
LOOKAHEAD_FORKS = 2
# These stand for the many characters that an open slot accepts.
_SAMPLE_CHARS = frozenset("eqEQ1")
_OPEN_ALPHABET = frozenset("0123456789"), frozenset("abcdefghijklmnopqrstuvwxyz")


class Place(NamedTuple):
    """A point in the template, and the tokens of a character that is not yet whole."""

    guide: Guide
    unfinished: tuple[int, ...] = ()


@dataclass(frozen=True)
class _AfterSpace:
    """Stands in for a `Guide` at its start, where a response's first token holds a space."""

    guide: Guide
    next_chars = frozenset(" ")
    finished = in_open_slot = False

    @property
    def key(self) -> Hashable:
        return " ", self.guide.key

    @property
    def slot(self) -> str | None:
        return self.guide.slot

    def step(self, char: str) -> Guide | None:
        return self.guide if char == " " else None


@dataclass
class _Trie:
    tokens: list[int] = field(default_factory=list)
    children: dict[str, "_Trie"] = field(default_factory=dict)

    def add(self, text: str, token: int) -> None:
        node = self
        for char in text:
            if char not in node.children:
                node.children[char] = _Trie()
            node = node.children[char]
        node.tokens.append(token)

    def accepted(self, guide: Guide) -> Iterator[tuple[int, Guide]]:
        stack = [(self, guide)]
        while stack:
            node, state = stack.pop()
            for char in state.next_chars.intersection(node.children):
                child, after = node.children[char], state.step(char)
                if after is not None:
                    yield from ((token, after) for token in child.tokens)
                    stack.append((child, after))


class TokenGuide:
    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary, self._size = vocabulary, size
        # Only tokens with digits depend on the step's number, and those are few.
        self._numeric, self._other = _Trie(), _Trie()
        for token in range(min(size, len(vocabulary.tokenizer))):
            text = vocabulary.text(token)
            if token not in vocabulary.special and "\ufffd" not in text:
                (self._numeric if any(map(str.isdigit, text)) else self._other).add(text, token)
        self._others: dict[Hashable, tuple[int, ...]] = {}
        self._choices: dict[Place, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self._masks: dict[Hashable, torch.Tensor] = {}

    def start(self, request: Request) -> Place:
        family, hops = parse_task(request.task or "")
        guide = Guide(family.grammar, hops)
        opening = next(_continuations(guide, LOOKAHEAD_CHARS, LOOKAHEAD_CHARS))
        first = response_tokens(self._vocabulary, request.prompt, opening)[0]
        if self._vocabulary.text(first).startswith(" ") and not opening.startswith(" "):
            return Place(cast(Guide, _AfterSpace(guide)))
        return Place(guide)

    def advance(self, place: Place, token: int) -> Place:
        text = self._vocabulary.text(*place.unfinished, token)
        if not self.allows(place, token):
            raise TcrError(
                f"The corrector chose {text!r}, which the template does not allow here. "
                "With guided=true, choose a vote's token, or step.proposed, likeliest or redrawn."
            )
        if text.endswith("\ufffd"):
            return Place(place.guide, (*place.unfinished, token))
        guide = place.guide
        for char in text:
            guide = guide.step(char) or guide
        return Place(guide)

    def allows(self, place: Place, token: int) -> bool:
        return any(token in tokens for tokens in self._allowed(place))

    def fixed_tokens(self, place: Place) -> list[int]:
        """What is written for the model from here up to its next choice."""
        written: list[int] = []
        while not place.guide.finished and sum(map(len, self._allowed(place))) == 1:
            others, rest = self._allowed(place)
            written += others + rest
            place = self.advance(place, written[-1])
        return written

    def mask(self, place: Place, eos: tuple[int, ...], device: torch.device) -> torch.Tensor:
        others, rest = self._allowed(place)
        rest += eos if place.guide.finished else ()
        key = (id(others), rest, device)
        if key not in self._masks:
            mask = torch.zeros(self._size, dtype=torch.bool)
            mask[[*others, *rest]] = True
            self._masks[key] = mask.to(device)
        return self._masks[key]

    def _allowed(self, place: Place) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that all steps share at this place, and the rest."""
        if place not in self._choices:
            guide = place.guide
            others: tuple[int, ...] = ()
            rest = self._partial_characters(place)
            if not place.unfinished:
                if guide.key not in self._others:
                    self._others[guide.key] = self._canonical(self._other, guide)
                others = self._others[guide.key]
                rest += self._canonical(self._numeric, guide)
                if not others and not rest:
                    tries = (self._other, self._numeric)
                    rest = tuple(token for trie in tries for token, _ in trie.accepted(guide))
            if not others and not rest and not guide.finished:
                raise TcrError(
                    f"guided=true needs a token for one of {sorted(guide.next_chars)}, "
                    "and this tokenizer has none."
                )
            self._choices[place] = others, rest
        return self._choices[place]

    def _canonical(self, trie: _Trie, guide: Guide) -> tuple[int, ...]:
        return tuple(
            token
            for token, after in trie.accepted(guide)
            if after.in_open_slot
            or any(
                self._cut(self._vocabulary.text(token) + text)[:1] == (token,)
                for text in _continuations(after, LOOKAHEAD_CHARS, LOOKAHEAD_FORKS)
            )
        )

    def _partial_characters(self, place: Place) -> tuple[int, ...]:
        """The next token of characters that the tokenizer spells in several bytes."""
        spaced = place.guide.step(" ")
        texts = [char for char in place.guide.next_chars if not char.isascii()]
        texts += [
            " " + char for char in (spaced.next_chars if spaced else ()) if not char.isascii()
        ]
        done = len(place.unfinished)
        return tuple(
            {
                tokens[done]
                for tokens in map(self._cut, texts)
                if len(tokens) > done
                and tokens[:done] == place.unfinished
                and "\ufffd" in self._vocabulary.text(tokens[0])
            }
        )

    def _cut(self, text: str) -> tuple[int, ...]:
        return mid_text_tokens(self._vocabulary, text)


def _continuations(guide: Guide, chars: int, forks: int) -> Iterator[str]:
    options = set(guide.next_chars)
    if guide.finished or not chars:
        yield ""
    if not chars:
        return
    for alphabet in _OPEN_ALPHABET:
        for case in (alphabet, frozenset(map(str.upper, alphabet))):
            if case <= options:
                options -= case - _SAMPLE_CHARS
    if len(options) > 1 and not forks:
        yield ""
        return
    for char in sorted(options):
        if (after := guide.step(char)) is not None:
            rests = _continuations(after, chars - 1, forks - (len(options) > 1))
            yield from (char + rest for rest in rests)
