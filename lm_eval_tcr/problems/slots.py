"""The kinds of value that a slot can hold."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lm_eval_tcr.errors import TcrError

MAX_DIGITS = 60
MAX_WORDS = 6
# Letters and digits, joined by inner hyphens or apostrophes; not a bare number.
WORD_PATTERN = r"[^\W\d_][^\W_]*(?:['\u2019-][^\W_]+)*"
SYMBOLS_PATTERN = r"[^\s'\"`\u2018\u2019\u201c\u201d*,:()\[\]]+"

_SEVERAL_WORDS = re.compile(rf"{WORD_PATTERN}(?: {WORD_PATTERN}){{0,{MAX_WORDS - 1}}}")
_SHAPES = {
    "word": re.compile(WORD_PATTERN),
    "name": _SEVERAL_WORDS,
    "words": _SEVERAL_WORDS,
    "symbols": re.compile(SYMBOLS_PATTERN),
}


@dataclass(frozen=True)
class Kind:
    """What a slot may hold, whatever the problem."""

    name: str
    choices: tuple[str, ...] = ()
    synonyms: tuple[tuple[str, str], ...] = ()
    parts: tuple["Kind", ...] = ()  # of a list's items, or of a mapping's keys and values

    @property
    def item(self) -> "Kind | None":
        """That of a list's items or a mapping's values."""
        return INTEGER if self.name == "integers" else self.parts[-1] if self.parts else None

    def holds(self, value: object) -> bool:
        if self.name == "integer":
            return type(value) is int and abs(value) < 10**MAX_DIGITS
        if self.name == "mapping":
            keys, values = map(list_of, self.parts)
            return (
                isinstance(value, dict) and keys.holds([*value]) and values.holds([*value.values()])
            )
        if item := self.item:
            return isinstance(value, list | tuple) and bool(value) and all(map(item.holds, value))
        if self.name == "choice":
            return value in self.choices
        if not isinstance(value, str) or not _SHAPES[self.name].fullmatch(value):
            return False
        # "Mary never" is no name, or "Mary never flips" would be read as a flip.
        return self.name != "name" or not (value[0].isupper() and value.split()[-1].islower())

    @property
    def spellings(self) -> dict[str, str]:
        """Each way to write a choice, mapped to the choice that it means."""
        return {option: option for option in self.choices} | dict(self.synonyms)

    def __str__(self) -> str:
        if self.parts:
            return f"{self.name}_of({', '.join(map(str, self.parts))})"
        return f"choice{self.choices}" if self.choices else self.name.upper()


INTEGER = Kind("integer")
INTEGERS = Kind("integers")  # A list in one slot, which the template prints with `join`.
WORD = Kind("word")  # One word, or a run of letters.
NAME = Kind("name")  # Up to six words, the first and last capitalised.
# Up to six words. Use values that don't hold one another: "red ball" where "ball" is right makes a
# response `off_template`, and is no error.
WORDS = Kind("words")
SYMBOLS = Kind("symbols")  # A run such as "../", with no space, quote, bracket, comma, colon or *.


def choice(*options: str, synonyms: Mapping[str, str] | None = None) -> Kind:
    """A fixed set of texts. `synonyms` maps other spellings, read but never written, to them."""
    synonyms = synonyms or {}
    if not options or not all(isinstance(o, str) and o and o == o.strip() for o in options):
        raise TcrError('choice() takes one or more texts, as in choice("heads", "tails")')
    if len({option.lower() for option in options}) < len(options):
        raise TcrError(f"the options of choice{options} must differ in more than letter case")
    if strays := set(synonyms.values()) - set(options):
        raise TcrError(f"a synonym means {min(strays)!r}, which is not one of {options}")
    return Kind("choice", options, tuple(synonyms.items()))


def _parts(*kinds: Kind) -> tuple[Kind, ...]:
    if not all(isinstance(kind, Kind) and not kind.item and kind != SYMBOLS for kind in kinds):
        raise TcrError("a list or a mapping holds INTEGER, WORD, WORDS, NAME or choice()")
    return kinds


def list_of(item: Kind) -> Kind:
    """One or more items in one slot, which the template prints with `join`."""
    return INTEGERS if item == INTEGER else Kind("list", parts=_parts(item))


def mapping_of(key: Kind, value: Kind) -> Kind:
    """A dict of one or more entries in one slot. A response may give them in any order."""
    return Kind("mapping", parts=_parts(key, value))


def check_value(name: str, kind: Kind, value: object) -> None:
    if not kind.holds(value):
        raise TcrError(
            f"{name} is {value!r:.60}, which is not {kind}; give it a kind that fits in SLOTS"
        )
