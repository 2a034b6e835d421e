"""Reading a question back into the facts that it was written from.

The template is rendered on sampled facts whose values print as marks. The fixed text seen between
one mark and the next makes a small graph, and reading a question is finding a path through it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import slots
from lm_eval_tcr.problems.instructions import ends_in_instruction, instruction_ends
from lm_eval_tcr.problems.slots import INTEGER, NAME, Kind

Facts = dict[str, Any]
MAX_QUESTION_LENGTH = 1_000_000

_MARK = re.compile("\ue000aZ(\\w+):(\\d*):(\\w*)\ue001")
_PLAIN = str.maketrans(
    dict.fromkeys('"\u2018\u2019\u201c\u201d', "'")
    | {"\u2264": "<=", "\u2265": ">=", "\u00d7": "*", "$": "", "\ufeff": "", "\u200b": ""}
    | dict.fromkeys("\u2212\u2013\u2014\u2010\u2011", "-")
)
_LABELS = re.compile(r"^[ \t]*Problem:|\bAnswer:\s*\Z", re.MULTILINE)
_ANY_DIGITS = rf"\d{{1,{slots.MAX_DIGITS}}}(?!\d)"
_INTEGER = re.compile("-?" + _ANY_DIGITS)
_GROUPED_INTEGER = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3}){1,19}(?!\d)")
_WORD = re.compile(slots.WORD_PATTERN)
_NEXT_WORD = re.compile(" " + slots.WORD_PATTERN)
_SYMBOLS = re.compile(slots.SYMBOLS_PATTERN)
_OPEN, _OR, _CLOSE = "\ue002\ue003\ue004"  # what `either` prints around and between its options
_GROUPING = {_OPEN: "(?:", _OR: "|", _CLOSE: ")"}
_NO_NAME = re.compile(
    r"(?:no|not|never|none|nothing|neither|nor|nobody|no-?one|every\w*|any(?:one|body)|each|all|both"
    r"|if|unless|whether|when|maybe|perhaps|who|and|or|then|twice|thrice)(?: |$)",
    re.IGNORECASE,
)


class _Place(NamedTuple):
    """Where a question prints a fact, the index in a list aside."""

    fact: str
    listed: bool
    field: str
    occurrence: int


class _Edge(NamedTuple):
    text: str
    to: _Place | None  # None ends the question
    starts_item: bool


class _Taken(NamedTuple):
    edge: _Edge
    text: str  # the edge's, as the question has it
    value: Any


class _MarkedText(str):
    mark: str

    def __str__(self) -> str:
        return self.mark


class _MarkedInteger(int):
    mark: str

    def __str__(self) -> str:
        return self.mark


def marked(value: int | str, mark: str) -> int | str:
    """Acts as `value` in a template, but prints as `mark`."""
    stand_in = _MarkedText(value) if isinstance(value, str) else _MarkedInteger(value)
    stand_in.mark = mark
    return stand_in


def either(options: str) -> str:
    """For a template: fixed text that may be any of the `options`, which "|" joins."""
    return _OPEN + _OR.join(sorted(options.split("|"), key=len, reverse=True)) + _CLOSE


def plain(text: str) -> str:
    return " ".join(_LABELS.sub("", text).translate(_PLAIN).replace("\\times", "*").split())


def _squeezed(text: str) -> str:
    return text.replace(" ", "").replace(",", "").lower()


def _may_read_as(written: str, text: str) -> bool:
    """Whether what a template wrote is that text, with some option of each `either`."""
    text, ends = _squeezed(text), {0}
    for piece in re.split(f"[{_OPEN}{_CLOSE}]", _squeezed(plain(written))):
        options = piece.split(_OR)
        ends = {at + len(o) for at in ends for o in options if text.startswith(o, at)}
    return len(text) in ends


def _is_only_a_name(name: str) -> bool:
    """Where fixed words are optional, "mona never" or "If Mona" could pass for a name."""
    words = name.split()
    capitalised = all(word[0].isupper() for word in words)
    return (len(words) == 1 or capitalised) and not any(map(_NO_NAME.match, words))


def _values(kind: Kind, text: str, start: int) -> Iterator[tuple[Any, int]]:
    """Each value that could begin at `start`, with its end, the likeliest first."""
    if kind.name == "integer":
        for pattern in (_INTEGER, _GROUPED_INTEGER):
            if match := pattern.match(text, start):
                yield int(match[0].replace(",", "")), match.end()
    elif kind.name == "choice":
        for spelling, option in kind.spellings.items():
            written = spelling.translate(_PLAIN).lower()
            if text[start : start + len(written)].lower() == written:
                yield option, start + len(written)
    elif match := (_SYMBOLS if kind.name == "symbols" else _WORD).match(text, start):
        ends = [match.end()]
        while kind.name in ("name", "words") and len(ends) < slots.MAX_WORDS:
            if not (match := _NEXT_WORD.match(text, ends[-1])):
                break
            ends.append(match.end())
        if kind.name == "name":  # a name runs on while its words are capitalised
            ends.sort(key=lambda end: text[end + 1 : end + 2].isupper() and text[end] == " ")
        yield from ((text[start:end], end) for end in ends if kind.holds(text[start:end]))


class QuestionReader:
    def __init__(
        self, write: Callable[[Facts], str], kinds: Mapping[str, Kind], examples: Iterable[Facts]
    ) -> None:
        self._write, self._kinds = write, kinds
        self._lists: set[str] = set()
        self._edges: dict[_Place | None, dict[_Edge, re.Pattern[str]]] = defaultdict(dict)
        for facts in examples:
            self._learn(facts)

    def _kind(self, name: str) -> Kind:
        kind = self._kinds.get(name, INTEGER)
        return kind.item or kind

    def _kind_at(self, place: _Place) -> Kind:
        return self._kind(place.field or place.fact)

    def _marked(self, value: Any, fact: str, index: int | str = "", field: str = "") -> Any:
        if isinstance(value, list | tuple) and index == "":
            self._lists.add(fact)
            return [self._marked(item, fact, i) for i, item in enumerate(value)]
        if isinstance(value, dict) and index != "" and not field:
            return {key: self._marked(item, fact, index, key) for key, item in value.items()}
        if type(value) not in (int, str):
            raise TcrError(
                f"{field or fact} is {value!r:.40}, which can't be read back from a question; "
                "facts are integers, texts, lists of those, or lists of dicts of those"
            )
        slots.check_value(field or fact, self._kind(field or fact), value)
        return marked(value, f"\ue000aZ{fact}:{index}:{field}\ue001")

    def _learn(self, facts: Facts) -> None:
        written = self._write({name: self._marked(value, name) for name, value in facts.items()})
        parts = _MARK.split(plain(written))
        printed: Counter[tuple[str, ...]] = Counter()
        place, item = None, None
        for at in range(0, len(parts) - 1, 4):
            text, fact, index, field = parts[at : at + 4]
            following = _Place(fact, bool(index), field, printed[fact, index, field])
            printed[fact, index, field] += 1
            self._connect(place, _Edge(text, following, bool(index) and (fact, index) != item))
            place, item = following, (fact, index) if index else item
        self._connect(place, _Edge(parts[-1], None, False))

    def _connect(self, place: _Place | None, edge: _Edge) -> None:
        # Fixed text may count the items, so any number fits here; `read` checks it afterwards.
        edge = edge._replace(text=re.sub(r"\d+", "0", edge.text))
        if edge not in self._edges[place]:
            words = re.findall(r"\w+|\S", edge.text)
            tokens = [
                _GROUPING.get(word) or " ?" + re.escape(word).replace("0", _ANY_DIGITS)
                for word in words
            ]
            start = r"(?!(?<=\w)\w)" if edge.text.startswith(" ") else ""
            end = r"(?!(?<=\w)\w)" if edge.text.endswith(" ") else ""
            self._edges[place][edge] = re.compile(f"{start}{''.join(tokens)} ?{end}", re.IGNORECASE)

    def unprinted(self, facts: Facts) -> list[str]:
        printed = {place.fact for place in self._edges if place}
        return [name for name in facts if name not in printed]

    def _path(
        self, text: str, starts: Sequence[int], may_end: Callable[[int], bool]
    ) -> list[_Taken] | None:
        """Depth first. No place is tried twice at one position, so the time is linear."""
        pending: list[tuple[_Place | None, int, Any]] = [(None, at, None) for at in starts[::-1]]
        tried = set()
        while pending:
            place, at, trail = pending.pop()
            if (place, at) in tried:
                continue
            tried.add((place, at))
            onward = []
            for edge, pattern in self._edges[place].items():
                if not (match := pattern.match(text, at)):
                    continue
                if edge.to is not None:
                    for value, end in _values(self._kind_at(edge.to), text, match.end()):
                        onward.append((edge.to, end, (trail, _Taken(edge, match[0], value))))
                elif may_end(match.end()):
                    path = [_Taken(edge, match[0], "")]
                    while trail:
                        trail, taken = trail
                        path.append(taken)
                    return path[::-1]
            pending += reversed(onward)
        return None

    def _facts(self, path: list[_Taken]) -> Facts:
        facts: Facts = {name: [] for name in self._lists}
        for edge, _, value in path:
            place = edge.to
            if place is None or place.occurrence:
                continue
            if not place.listed:
                facts[place.fact] = value
            elif not place.field:
                facts[place.fact].append(value)
            elif edge.starts_item or not facts[place.fact]:
                facts[place.fact].append({place.field: value})
            else:
                facts[place.fact][-1][place.field] = value
        return facts

    def read(self, question: str) -> Facts | None:
        if len(question) > MAX_QUESTION_LENGTH:
            return None
        text = plain(question)
        if (path := self._path(text, [0], lambda at: at == len(text))) is None:
            return None
        facts = self._facts(path)
        # Writing it again catches a fact that the question states in two different ways.
        return facts if _may_read_as(self._write(facts), text) else None

    def read_loosely(self, question: str) -> Facts | None:
        """As `read`, but an instruction may stand around it, and a choice may be a synonym."""
        if len(question) > MAX_QUESTION_LENGTH:
            return None
        text = plain(question)
        starts = list(instruction_ends(text, 0))
        path = self._path(text, starts, lambda at: ends_in_instruction(text, at))
        if path is None:
            return None
        names = (t.value for t in path if t.edge.to and self._kind_at(t.edge.to) == NAME)
        if not all(map(_is_only_a_name, names)):
            return None
        facts = self._facts(path)
        asked = plain("".join(f"{taken.text}{taken.value}" for taken in path))
        return facts if _may_read_as(self._write(facts), asked) else None
