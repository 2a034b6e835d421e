"""Finds and normalises a value of each kind of answer, in lower-case text without markup."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

from lm_eval_tcr.alignment.lexicon import TURNED_OVER, split_words, without_last_and
from lm_eval_tcr.errors import TcrError

_LINK = (
    r"(?:\b(?:is|are|was|be|equals?|equal to|gets?|got|gives?|returns?|yields?|becomes?|forms?"
    r"|obtain|spells?|produces?|makes?|results? in|ha(?:ve|s)|(?:total|value|depth|count) of"
    r"|(?:comes?|up|evaluates|simplifies) to|(?:up|left) with)\b:?|[=:\u2248])"
)
_FILLER = (
    r"(?: (?:us|therefore|thus|then|indeed|exactly|simply|just|still|approximately|about|only)"
    r"\b,?){0,2}"
)
_EDGES = " \n\"'.!()[]{}<>*_"


class Values(Protocol):
    def alone(self, text: str) -> str | None:
        """The value, if the text is nothing else."""

    def within(self, clause: str, announced: bool) -> str | None:
        """The value that a clause arrives at. `announced`: it is known to hold an answer."""


class Integers:
    """Numbers stay strings throughout, so that no length loses a digit."""

    _UNITS = (
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
        "fifteen sixteen seventeen eighteen nineteen"
    )
    _TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
    _WORDS = {word: value for value, word in enumerate(_UNITS.split())} | {
        word: 10 * value for value, word in enumerate(_TENS.split(), 2)
    }
    _DIGITS = r"[0-9]+(?:[,._][0-9]+| [0-9]{3}(?![0-9]))*"
    _SPELLED = (
        rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_UNITS.split()[1:10])}))?"
        rf"|{_UNITS.replace(' ', '|')})\b(?! of\b| by\b)"
    )
    _SIGN = r"(?:[-+] ?|negative |minus )?[\u20ac\u00a3]?"
    _NUMBER = re.compile(rf"({_SIGN})({_DIGITS}|{_SPELLED})")
    _LINKED = re.compile(rf"{_LINK}{_FILLER} ?[\"'(\[{{]?{_NUMBER.pattern}")
    _ANYWHERE = re.compile(rf"(?<![\w.,])({_SIGN})({_DIGITS})")
    _WELL_FORMED = re.compile(r"(\d+|\d{1,3}(?:[, _]\d{3})+|\d{1,2}(?:,\d\d)+,\d{3})(?:\.(\d+))?")
    _DOTTED = re.compile(r"\d{1,3}(?:\.\d{3}){2,}")
    # What shows that a number is only a part of an expression, a guess or a longer number, or
    # that it counts something else.
    _GOES_ON = re.compile(
        r"\)? ?(?:[-+*/^=x] ?(?:[\d(-]|$)|\u2026|,$|(?:or|and|to) -?\d"
        r"|(?:plus|minus|times|hundred|thousand|[mb]illion)\b)|[a-z]| \d"
        r"|(?:, -?\d{1,80}){1,80}\.?$| (?:(?:different|distinct|unique) )?(?:kinds|types) of\b"
    )

    def alone(self, text: str) -> str | None:
        text = text.rstrip(_EDGES).lstrip(_EDGES.replace(".", ""))
        number = self._NUMBER.fullmatch(text.replace(", ", ","))
        return self._normalise(number) if number else None

    def within(self, clause: str, announced: bool) -> str | None:
        numbers = list(self._LINKED.finditer(clause))
        if not numbers and announced:
            numbers = list(self._ANYWHERE.finditer(clause))
            if len(numbers) > 1:
                return None
        if not numbers:
            return None
        end = numbers[-1].end()
        if self._GOES_ON.match(clause, end) or "=" in clause[end:]:
            return None
        return self._normalise(numbers[-1])

    def _normalise(self, number: re.Match[str]) -> str | None:
        sign, body = number.groups()
        if body[0].isalpha():
            body = str(sum(self._WORDS[word] for word in re.split("[- ]", body)))
        elif self._DOTTED.fullmatch(body):
            body = body.replace(".", "")
        parts = self._WELL_FORMED.fullmatch(body)
        if parts is None:
            return None
        whole = re.sub("[, _]", "", parts[1]).lstrip("0") or "0"
        fraction = (parts[2] or "").rstrip("0")
        value = f"{whole}.{fraction}" if fraction else whole
        return f"-{value}" if sign.startswith(("-", "n", "m")) and value != "0" else value


class Letters:
    _LETTER = r"[^\W\d_]"
    _RUN = re.compile(rf"{_LETTER}+")
    _SEPARATOR = re.compile(r"(?:[-+, \"']|\band\b)+")
    _ONE_STRING = re.compile(r"[^\"'+]+")
    _QUOTED = re.compile(r"(?<!\w)(?:\"([^\"]*)\"|'([^']*)'(?!\w))")
    _LINKED = re.compile(rf"{_LINK}{_FILLER}(?: (?:the|a)(?: \w{{1,15}})? (?:word|string):?)? ")
    # A word of the question, or one letter of a list, is quoted too.
    _MENTION = re.compile(
        r"(?:\b(?:(?:(?<!output )(?<!result )(?<!answer )(?<!string )of|from"
        r"|(?<!result )(?<!results )(?<!resulting )in)(?: the word)?"
        r"|phrase|words|names?)|[\"'],?(?: and| \+)?|letter(?: of .{1,40})? is) $"
    )
    _IS_EXPLAINED = re.compile(
        r"[\"'](?:[a-z],?[\"'] \(?(?:from|for|of|in)|[a-z ]+[\"'] (?:means|refers|implies)) "
    )
    _ORDINARY = re.compile(
        r"the|a|that|this|it|not|as|correct|right|wrong|incorrect|follows|below|obtained|formed"
        r"|complete|done|unknown|empty|concatenated|combined|joined|together|them|letters?"
    )
    _LABELLED = re.compile(r"(?:[a-z]+ )?(?:concatenat|combin|join|result)[a-z ]{0,20}: [a-z]{2,}")
    _PROSE = re.compile(rf"{_ORDINARY.pattern}|answer|final|your|here|sure|known?")
    _SHORT_WORD = re.compile(
        r"the|and|but|for|not|you|are|was|can|has|see|let|get|all|one|two|now|yes"
        r"|a[mnst]|b[ey]|do|go|[hmw]e|hi|i[fnst]|my|no|o[fknr]|[st]o|u[ps]"
    )

    def __init__(self, question: str = "") -> None:
        self._asked = set(self._RUN.findall(question.lower()))

    def alone(self, text: str) -> str | None:
        quoted = self._QUOTED.fullmatch(text.strip(" .")) is not None
        text = text.strip(_EDGES + ",")
        if self._RUN.fullmatch(text):
            return text
        groups = self._SEPARATOR.split(text)
        if not all(map(str.isalpha, groups)):
            return None
        if all(len(group) == 1 for group in groups):
            return "".join(groups)
        if self._ONE_STRING.fullmatch(text) is None or self._asked.issuperset(groups):
            return None
        # Outside quotes, only short groups that are no words can be told from prose.
        short = all(len(group) <= 3 and not self._SHORT_WORD.fullmatch(group) for group in groups)
        prose = any(len(group) > 3 and self._PROSE.fullmatch(group) for group in groups)
        return "".join(groups) if short or (quoted and not prose) else None

    def within(self, clause: str, announced: bool) -> str | None:
        links = list(self._LINKED.finditer(clause))
        tail = clause[links[-1].end() :] if links else ""
        quotes = list(self._QUOTED.finditer(clause))
        if quotes and (not links or quotes[-1].end() > links[-1].end()):
            last = quotes[-1]
            if clause[last.end() :].strip(" ,+") in ("'", '"') or "+" in clause[last.end() :]:
                return None
            if self._IS_EXPLAINED.match(clause, last.start()):
                return None
            if not self._MENTION.search(clause[max(0, last.start() - 60) : last.start()]):
                return self.alone(last[0])
            return self.alone(tail) if announced and clause.endswith(".") else None
        if not tail.startswith(("'", '"')) and (value := self.alone(tail)):
            is_spelt = clause.endswith(f"{' + '.join(value)} = {value}") and len(value) > 2
            is_whole = (
                announced
                or is_spelt
                or tail.endswith((".", "!"))
                or self._LABELLED.fullmatch(clause)
            )
            return value if is_whole and not self._ORDINARY.fullmatch(value) else None
        before_link = quotes and links and quotes[-1].end() + 1 == links[-1].start()
        if before_link and re.match(r"the (?:final )?(?:answer|result)", tail):
            return self.alone(quotes[-1][0])
        return None

    def quoted_string(self, values: Iterable[str], text: str) -> str | None:
        """The first of several letters that is in quotes, and is no word of the question."""
        quoted = {self.alone(quote[0]) for quote in self._QUOTED.finditer(text)} - self._asked
        return next((value for value in values if len(value) > 1 and value in quoted), None)


class Choices:
    _NEGATED = re.compile(r"(?:\bnot|n't|\bnever|no longer|rather than|instead of)(?: \w+){0,2} $")
    _EARLIER = re.compile(
        r"\b(?:start\w*|beg[aiu]n\w*|initial\w*|original\w*|from|whether|if)"
        r"(?: (?!ends?\b|and\b|but\b|to\b|up is\b)\w+){0,4}:? $"
    )

    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = [" ".join(choice.lower().split()) for choice in choices]
        spellings = {choice: choice for choice in self._choices}
        for choice in self._choices:
            if choice.endswith("s") and len(choice) > 3:
                spellings.setdefault(choice[:-1], choice)
        self._meanings = {"".join(split_words(s)): c for s, c in spellings.items()} | spellings
        one = "|".join(
            "[- ]?".join(map(re.escape, split_words(spelling)))
            for spelling in sorted(spellings, key=len, reverse=True)
        )
        # Two choices joined by a hyphen, unless that makes a third, are neither of them.
        self._compound = re.compile(rf"(?<!\w)(?:{one})(?:-(?:{one})){{1,8}}(?!\w)")
        self._one = re.compile(rf"(?<!\w)(?:{one})(?!\w)")
        self._alone = re.compile(rf"(?:the )?({one})(?:[- ]\w+){{0,2}}")
        self._either = re.compile(rf"(?<!\w)(?:{one})(?:[- ]\w+)?,?(?: or |/| nor )(?:{one})(?!\w)")

    def alone(self, text: str) -> str | None:
        text = text.strip(_EDGES)
        found = self._alone.fullmatch(text)
        if found is None or len(self._one.findall(text)) > 1 or text.endswith(" or"):
            return None
        if self._is_turned_over(text, found.end(1)):
            return self.within(text, True)
        return self._meaning(found[1])

    def _meaning(self, written: str) -> str | None:
        joined = "".join(split_words(written))
        return self._meanings.get(written) or self._meanings.get(joined)

    def _is_turned_over(self, text: str, at: int) -> bool:
        return "down" not in self._choices and TURNED_OVER.match(text, at) is not None

    def within(self, clause: str, announced: bool) -> str | None:
        if clause.endswith(" or"):
            return None
        clause = self._either.sub("", clause.replace('"', "").replace(" '", " "))
        clause = self._compound.sub(lambda found: self._meaning(found[0]) or "", clause)
        affirmed, denied = None, set()
        for mention in self._one.finditer(clause):
            before = clause[max(0, mention.start() - 50) : mention.start()]
            if self._NEGATED.search(before) or self._is_turned_over(clause, mention.end()):
                denied.add(self._meaning(mention[0]))
            elif not self._EARLIER.search(before):
                affirmed = self._meaning(mention[0])
        left = [choice for choice in self._choices if choice not in denied]
        return affirmed or (left[0] if denied and len(left) == 1 else None)


class Words:
    _LINKED = re.compile(rf"{_LINK}{_FILLER} ")
    _ARTICLE = re.compile(r"^(?:now )?(?:(?:the|an?) )?")
    _COMMA = re.compile(r"[\"']?(?:, |,(?!\d))[\"']?")

    def alone(self, text: str) -> str | None:
        words = " ".join(self._COMMA.sub(" ", without_last_and(text)).split()).strip(_EDGES + ",")
        if words.endswith((":", "?", "\u2026")) or words == "the":
            return None
        return self._ARTICLE.sub("", words).strip(_EDGES) or None

    def within(self, clause: str, announced: bool) -> str | None:
        link = self._LINKED.search(clause)
        return self.alone(clause[link.end() :]) if link and announced else None


@lru_cache(maxsize=64)
def values_of(kind: str, choices: tuple[str, ...]) -> Values:
    if kind == "integer":
        return Integers()
    if kind == "letters":
        return Letters()
    if kind == "text":
        return Words()
    if kind == "choice" and choices:
        return Choices(choices)
    raise TcrError(
        f"cannot read an answer of kind {kind!r}: use integer, letters, text, "
        "or choice together with its choices"
    )
