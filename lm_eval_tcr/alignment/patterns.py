"""A template's forms, recast as the words and values that a response must show."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems.grammar import STEP_NUMBER, Form, Grammar, Slot

_OPTIONAL_WORDS = ("the", "a", "an", "is")
_TOKEN = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?|\d+|\S")
# The minus of "a - 1" is part of the arithmetic; other dashes are punctuation.
_MINUS = re.compile(r"[ )]*-(?: ?\d| ?\Z)")
_STEM = 7


@dataclass(frozen=True)
class Element:
    """A word, number or operator of the fixed text, or else a slot."""

    key: str | Slot
    before: str  # the template's punctuation and spacing on either side
    after: str
    gap: re.Pattern[str]
    regex: re.Pattern[str]  # of the fixed text, a slot's choices, or a list's separator
    optional: bool = False
    spellings: tuple[tuple[str, str], ...] = ()
    precedes_number: bool = False
    parts: tuple["Element", ...] = ()  # that read each item of a list or entry of a mapping

    @property
    def ends_sentence(self) -> bool:
        return "." in self.after or "\n" in self.after

    @property
    def bracketed(self) -> bool:
        return self.before.endswith(("[", "{")) and self.after.startswith(("]", "}"))


@dataclass(frozen=True, eq=False)
class Pattern:
    macro: str  # for a rewording, the step that it stands for
    elements: tuple[Element, ...]
    last_slot: int  # fixed words after the last value may be left out
    reworded: bool = False

    @cached_property
    def starts_fixed(self) -> bool:
        key = self.elements[0].key
        return isinstance(key, str) or bool(key.kind.choices)

    def shared_with(self, other: "Pattern") -> int:
        """How many elements the two have in common before they part."""
        pairs = zip(self.elements, other.elements, strict=False)
        shorter = min(len(self.elements), len(other.elements))
        return next((i for i, (a, b) in enumerate(pairs) if a.key != b.key), shorter)

    def continues_a_sum(self, index: int) -> bool:
        """Whether an element is the sign or the second term of "number + number"."""
        keys = [element.key for element in self.elements[max(index - 2, 0) : index + 1]]
        return any(_is_number(a) and b in ("+", "-") for a, b in pairwise(keys))

    def same_as(self, other: "Pattern") -> bool:
        return len(self.elements) == len(other.elements) == self.shared_with(other)


def _fixed(token: str) -> str:
    if token.isdigit():
        return rf"{token}(?![0-9])"
    if token in ("=", "is"):
        return r"=(?!>)|(?:is|are|equals)(?![^\W_])"
    if not token[0].isalpha():
        return re.escape(token)
    if len(token) > _STEM + 1:  # "concatenated" for "concatenating"
        return rf"{re.escape(token[:-3])}[^\W\d_]{{0,6}}(?![^\W\d_])"
    stem = token.removesuffix("s") if len(token) > 3 else token
    ending = "s?" if len(token) > 3 else ""
    return re.escape(stem).replace("'", "'?") + rf"{ending}(?![^\W\d_])"


def _choices(slot: Slot) -> str:
    if slot.separator:
        tokens = [key for key, _ in _split((slot.separator,))[0] if isinstance(key, str)]
        return " ?".join(map(re.escape, tokens))
    options = []
    for spelling in sorted(slot.kind.spellings, key=len, reverse=True):
        words = [re.escape(word) for word in lexicon.split_words(spelling)]
        boundary = r"(?![^\W_])" if spelling[-1].isalnum() else ""
        options.append("[- *_]{0,5}".join(words).replace("'", "'?") + boundary)
    one = "|".join(options)
    return rf"(?:{one})(?!(?<=\w)-(?:{one}))"  # "north-east" is neither "north" nor "east"


def _split(pieces: tuple[str | Slot, ...]) -> tuple[list[tuple[str | Slot, str]], str]:
    """Each token or slot with the gap before it, and the gap at the end."""
    found: list[tuple[str | Slot, str]] = []
    gap = ""
    for piece in pieces:
        if isinstance(piece, Slot):
            found.append((piece, gap))
            gap = ""
            continue
        text, at = piece.translate(lexicon.PLAIN), 0
        while at < len(text):
            skipped = lexicon.WIDE_GAP if _MINUS.match(text, at) else lexicon.WORD_GAP
            end = lexicon.skip(skipped, text, at)
            gap += text[at:end]
            if token := _TOKEN.match(text, end):
                found.append((token[0].lower(), gap))
                gap = ""
            at = token.end() if token else max(end, at + 1)
    return found, gap


def _is_operator(key: str | Slot | None) -> bool:
    if isinstance(key, Slot):
        return bool(key.kind.choices) and not any(c[0].isalnum() for c in key.kind.choices)
    return key is not None and not key[0].isalnum()


def _is_number(key: str | Slot | None) -> bool:
    return key.kind.name.startswith("integer") if isinstance(key, Slot) else str(key).isdigit()


def _gap_before(key: str | Slot, before: str, previous: str | Slot | None) -> re.Pattern[str]:
    if before.strip() == "*" and _is_number(key) and _is_number(previous):
        return lexicon.PRODUCT_GAP
    if isinstance(key, str) and key[0].isalpha():
        return lexicon.WORD_GAP
    # Always wide enough for the template's own text.
    gaps = [lexicon.TIGHT_GAP, lexicon.NEAR_GAP, lexicon.WIDE_GAP, lexicon.WORD_GAP]
    if not _is_operator(key) and not _is_operator(previous):
        quoted = isinstance(key, Slot) and key.kind.name == "word" and before.endswith("'")
        near = lexicon.BRACKET_GAP if before.endswith((" [", " {")) else lexicon.NEAR_GAP
        gaps = [lexicon.QUOTE_GAP if quoted else near, *gaps[2:]]
    return next((gap for gap in gaps if gap.fullmatch(before)), lexicon.WORD_GAP)


def _element(
    key: str | Slot, before: str, after: str, gap: re.Pattern[str], precedes_number: bool
) -> Element:
    spellings, parts = (key.kind.spellings, key.parts) if isinstance(key, Slot) else ({}, ())
    return Element(
        key,
        before,
        after,
        gap,
        re.compile(_choices(key) if isinstance(key, Slot) else _fixed(key), re.IGNORECASE),
        optional=key in _OPTIONAL_WORDS,
        spellings=tuple(
            (lexicon.words_of(written), lexicon.words_of(meant))
            for written, meant in spellings.items()
        ),
        precedes_number=precedes_number,
        parts=tuple(_element(part, "", "", gap, True) for part in parts),
    )


def compile_form(form: Form, macro: str) -> Pattern:
    tokens, end = _split(form.pieces)
    keys = [key.name if isinstance(key, Slot) else f"'{key}" for key, _ in tokens]
    for label in ([STEP_NUMBER], ["'step", STEP_NUMBER]):  # read apart, as any list's labels are
        if keys[: len(label)] == label:
            tokens = tokens[len(label) :]
    elements = []
    for index, (key, before) in enumerate(tokens):
        following, after = tokens[index + 1] if index + 1 < len(tokens) else (None, end)
        gap = _gap_before(key, before, tokens[index - 1][0] if index else None)
        elements.append(_element(key, before, after, gap, _is_number(following)))
    if not elements:
        raise TcrError(f"the macro {form.name} needs a word or a slot, not only punctuation")
    slots = [index for index, element in enumerate(elements) if isinstance(element.key, Slot)]
    return Pattern(
        macro, tuple(elements), slots[-1] if slots else len(elements), form.name != macro
    )


def _clauses(pattern: Pattern) -> list[Pattern]:
    """The few words that lead up to each sentence's values, for a conclusion in other words."""
    clauses, start, slots = [], 0, []
    for index, element in enumerate(pattern.elements):
        if isinstance(element.key, Slot):
            slots.append(index)
        if element.ends_sentence or pattern.elements[-1] is element:
            # A value is tied to the one before it only when little text parts them.
            tied = [s for i, s in enumerate(slots) if s - slots[0] <= 3 * i]
            if tied and len(run := pattern.elements[max(start, tied[0] - 3) : tied[-1] + 1]) > 2:
                clauses.append(Pattern(pattern.macro, run, len(run) - 1))
            start, slots = index + 1, []
    return clauses


def _without_names(pattern: Pattern) -> list[Pattern]:
    """The pattern less a link that only names its variable again: "x = [x + 4 =] 49 + 4 = 53"."""
    keys = [element.key for element in pattern.elements]
    for at, key in enumerate(keys):
        is_name = isinstance(key, Slot) and not _is_number(key)
        if is_name and keys[at + 1 : at + 2] == ["="] and "=" in keys[at + 2 : pattern.last_slot]:
            end = keys.index("=", at + 2) + 1
            if key in keys[at + 2 : end]:
                elements = pattern.elements[: at + 2] + pattern.elements[end:]
                last_slot = pattern.last_slot - (end - at - 2)
                return [Pattern(pattern.macro, elements, last_slot, pattern.reworded)]
    return []


class Patterns:
    """All of a grammar's patterns."""

    def __init__(self, grammar: Grammar) -> None:
        self.by_macro = {
            name: [compile_form(f, name) for f in (form, *grammar.rewordings.get(name, ()))]
            for name, form in grammar.forms.items()
        }
        for patterns in self.by_macro.values():
            patterns += [short for pattern in patterns for short in _without_names(pattern)]
        keys = (e.key for patterns in self.by_macro.values() for p in patterns for e in p.elements)
        self.words = {k.removesuffix("s") for k in keys if isinstance(k, str) and len(k) > 3}
        self.by_stage = [
            [pattern for form in stage.forms for pattern in self.by_macro[form.name]]
            for stage in grammar.stages
        ]
        self.rivals = {
            form.name: [
                pattern
                for pattern in patterns
                if not any(pattern.same_as(known) for known in self.by_macro[form.name])
            ]
            for stage, patterns in zip(grammar.stages, self.by_stage, strict=True)
            for form in stage.forms
        }
        self.clauses = {
            form.name: [c for pattern in self.by_macro[form.name] for c in _clauses(pattern)]
            for form in grammar.stages[-1].forms
        }


@cache
def patterns_of(grammar: Grammar) -> Patterns:
    return Patterns(grammar)
