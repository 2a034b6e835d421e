"""Reading a question back into the facts that it was written from.

The template is rendered on sampled facts whose values print as marks. The fixed text seen between
one mark and the next makes a small graph, and reading a question is finding a path through it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import slots
from lm_eval_tcr.problems.slots import INTEGER, INTEGERS, Kind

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


def _plain(text: str) -> str:
    return " ".join(_LABELS.sub("", text).translate(_PLAIN).replace("\\times", "*").split())


def _squeezed(text: str) -> str:
    return text.replace(" ", "").replace(",", "").lower()


def _values(kind: Kind, text: str, start: int) -> Iterator[tuple[Any, int]]:
    """Each value that could begin at `start`, with its end, the likeliest first."""
    if kind.name == "integer":
        for pattern in (_INTEGER, _GROUPED_INTEGER):
            if match := pattern.match(text, start):
                yield int(match[0].replace(",", "")), match.end()
    elif kind.name == "choice":
        for option in kind.choices:
            plain = option.translate(_PLAIN).lower()
            if text[start : start + len(plain)].lower() == plain:
                yield option, start + len(plain)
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
        return INTEGER if kind == INTEGERS else kind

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
        parts = _MARK.split(_plain(written))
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
            tokens = [re.escape(word).replace("0", _ANY_DIGITS) for word in words]
            start = r"(?!(?<=\w)\w)" if edge.text.startswith(" ") else ""
            end = r"(?!(?<=\w)\w)" if edge.text.endswith(" ") else ""
            pattern = start + " ?".join(["", *tokens, ""]) + (end if edge.to else r"\Z")
            self._edges[place][edge] = re.compile(pattern, re.IGNORECASE)

    def _path(self, text: str) -> list[tuple[_Edge, Any]] | None:
        """Depth first. No place is tried twice at one position, so the time is linear."""
        pending: list[tuple[_Place | None, int, Any]] = [(None, 0, None)]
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
                if edge.to is None:
                    path = []
                    while trail:
                        trail, taken = trail
                        path.append(taken)
                    return path[::-1]
                kind = self._kind(edge.to.field or edge.to.fact)
                for value, end in _values(kind, text, match.end()):
                    onward.append((edge.to, end, (trail, (edge, value))))
            pending += reversed(onward)
        return None

    def read(self, question: str) -> Facts | None:
        if len(question) > MAX_QUESTION_LENGTH:
            return None
        text = _plain(question)
        if (path := self._path(text)) is None:
            return None
        facts: Facts = {name: [] for name in self._lists}
        for edge, value in path:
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
        # Writing it again catches a fact that the question states in two different ways.
        return facts if _squeezed(_plain(self._write(facts))) == _squeezed(text) else None
