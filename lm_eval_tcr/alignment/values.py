"""Reading one slot's value at a place in the text, and holding it against the solver's."""

import re
from typing import Any, NamedTuple

from lm_eval_tcr.alignment import lexicon
from lm_eval_tcr.alignment.patterns import Element
from lm_eval_tcr.problems.grammar import Slot
from lm_eval_tcr.problems.slots import MAX_WORDS

MAX_ITEMS = 2000
_LONGEST_CHOICE = 200
_CUT_WORD = re.compile(r"['-]?\Z")
_CUT_CHOICE = re.compile(r"[- *_]{0,5}\Z")
_CUT_MINUS = re.compile(r"- ?\Z")
_SPACES = re.compile(r"'?[ *_,;]+'?")
_CUT_LISTED = re.compile(r"[ *_']{0,4}(?:[,;][ *_']{0,5})?\Z")
_COMMA = re.compile(r"(?: ?[,;*] ?)?")
_OTHER_BREAK = re.compile(r",? and (?=-?\d)| {1,3}(?=-?\d)")
_CUT_AND = re.compile(r",? (?:a|an|and ?)\Z")
_LEADS_TO_QUOTE = re.compile(r"(?:the )?[a-z]{0,13}:? ?\*{0,2}\Z", re.IGNORECASE)
_CUT_LIST = re.compile(r" {0,3}\Z")


class Value(NamedTuple):
    start: int
    end: int
    expected: Any  # None where the value isn't checked
    wrong: bool  # for a value still open: no continuation can make it right
    open: bool  # the text ends in it
    whole: bool = True  # it is a value as it stands, and if it isn't wrong, the right one
    element: int | str | None = None  # the wrong one in a list or a mapping


def _judge(start: int, end: int, found: str, wanted: str, expected: Any, cut: bool) -> Value:
    if expected is None or found == wanted:
        return Value(start, end, expected, False, cut)
    if cut and wanted.startswith(found):
        return Value(start, end, expected, False, True, whole=False)
    return Value(start, end, expected, True, cut)


def _integer(
    element: Element, text: str, at: int, expected: Any, listed: bool = False
) -> Value | None:
    wanted = str(expected)
    plain = lexicon.PLAIN_NUMBER.match(text, at)
    if plain is None:
        if _CUT_MINUS.match(text, at):
            return _judge(at, at + 1, "-", wanted, expected, True)._replace(whole=False)
        # "seven lemons"
        if element.after == " " and (word := lexicon.FIRST_WORD.match(text, at)):
            spelled, cut = word[0].lower(), word.end() == len(text)
            options = {n for w, n in lexicon.NUMBER_WORDS.items() if cut and w.startswith(spelled)}
            if spelled in lexicon.NUMBER_WORDS or wanted in options:
                number = wanted if wanted in options else lexicon.NUMBER_WORDS[spelled]
                return _judge(at, word.end(), number, wanted, expected, cut)
        return None
    if plain[0].startswith("- ") and not wanted.startswith("-"):
        return None  # a dash, not a sign
    end, found = plain.end(), lexicon.number_of(plain[0])
    if text[end : end + 1] in (",", " ", "\\", "{", "~"):
        if found != wanted and (cut_short := lexicon.CUT_GROUPED_NUMBER.match(text, at)):
            head = lexicon.number_of(cut_short[1])
            groups_left, stray_digits = divmod(len(wanted) - len(head), 3)
            if wanted.startswith(head + (cut_short[2] or "")) and groups_left and not stray_digits:
                return Value(at, len(text), expected, False, True, whole=False)
        if grouped := lexicon.GROUPED_NUMBER.match(text, at):
            number = lexicon.number_of(grouped[0])
            # In "[100,200]" the comma parts two values.
            followed = element.precedes_number or listed
            if wanted.startswith(number) or not (followed and found == wanted):
                end, found = grouped.end(), number
    return _judge(at, end, found, wanted, expected, end == len(text))


def _integers(element: Element, text: str, at: int, expected: Any) -> Value | None:
    """A list, as its first wrong item if it has one."""
    start, end, count = at, at, 0
    wrong: Value | None = None
    while count < MAX_ITEMS:
        wanted = expected[count] if expected and count < len(expected) else None
        if (item := _integer(element, text, at, wanted, listed=True)) is None:
            break
        end, count = item.end, count + 1
        if item.wrong or (expected and count > len(expected)):
            wrong = item._replace(wrong=True, expected="" if wanted is None else wanted)
            wrong = wrong._replace(element=count)
            break
        at = lexicon.skip(lexicon.TIGHT_GAP if element.regex.pattern else _COMMA, text, end)
        # Where commas part the items, spaces or "and" may, so long as an item is missing.
        loose = not element.regex.pattern and count < len(expected or ())
        if loose and (other := _OTHER_BREAK.match(text, end)):
            at = other.end()
            continue
        if item.open or _CUT_LIST.match(text, end) or (loose and _CUT_AND.match(text, end)):
            return Value(start, end, expected, False, True, whole=False)
        if not (separator := element.regex.match(text, at)) or separator.end() == end:
            break
        at = lexicon.skip(lexicon.TIGHT_GAP, text, separator.end())
        if at == len(text) or _CUT_MINUS.match(text, at):
            extra = bool(expected) and count == len(expected)
            return Value(start, len(text), expected, extra, True, whole=False)
    if wrong or not count:
        return wrong
    is_short = bool(expected) and count < len(expected)
    return Value(start, end, expected, is_short, False, element=count + 1 if is_short else None)


def _choice(element: Element, text: str, at: int, expected: Any) -> Value | None:
    wanted = lexicon.words_of(str(expected))
    whole, written = None, ""
    if found := element.regex.match(text, at):
        written = lexicon.words_of(found[0])
        meant = next((m for spelling, m in element.spellings if spelling == written), written)
        may_grow = _CUT_CHOICE.match(text, found.end()) is not None and any(
            spelling.startswith(written) and spelling != written
            for spelling, _ in element.spellings
        )
        whole = Value(at, found.end(), expected, expected is not None and meant != wanted, may_grow)
    if len(text) - at < _LONGEST_CHOICE and not (whole and "\n" in text[whole.end :]):
        rest = lexicon.words_of(text[at:])
        options = {m for s, m in element.spellings if s.startswith(rest) and s != rest}
        if options and (whole is None or rest != written or (whole.wrong and wanted in options)):
            # After a right "north", a "w" may begin the template's next word and not "west".
            may_be_over = whole is not None and not whole.wrong and element.after == " "
            wrong = expected is not None and wanted not in options and not may_be_over
            return Value(at, len(text), expected, wrong, True, whole=False)
    return whole


def _word(element: Element, text: str, at: int, expected: Any) -> Value | None:
    # A running string may be long, but one that outgrows the right one by this much is a loop.
    limit = at + 1000 + (len(expected) if expected else 500)
    if (found := lexicon.WORD.match(text, at, limit)) is None:
        return None
    cut = _CUT_WORD.match(text, found.end()) is not None
    quoted = text[at - 1 : at] == "'"
    if quoted and text[found.end() : found.end() + 1] != "'":  # 'n, d, d'
        if spelled := lexicon.SPELLED_WORD.match(text, at):
            found, cut = spelled, False
        elif spelled := lexicon.CUT_SPELLED_WORD.match(text, at):
            found, cut = spelled, True
    elif quoted and "'" not in str(expected)[len(found[0]) :][:1]:
        cut = False
    letters, wanted = lexicon.letters_of(found[0]), lexicon.letters_of(str(expected))
    value = _judge(at, found.end(), letters, wanted, expected, cut)
    unquoted = not quoted and element.before.endswith("'")
    if value.wrong and unquoted and _LEADS_TO_QUOTE.match(text, at):
        return Value(at, len(text), expected, False, True, whole=False)
    return value


def _spaced(text: str) -> str:
    return _SPACES.sub(" ", text.lower().replace("\u2019", "'"))


def _words(element: Element, slot: Slot, text: str, at: int, expected: Any) -> list[Value]:
    """Each number of words that the slot might take, the right reading first."""
    wanted = lexicon.words_of(str(expected))
    spaced = _spaced(str(expected))
    readings: list[Value] = []
    word = lexicon.FIRST_WORD.match(text, at)
    while word and len(readings) < MAX_WORDS:
        found = lexicon.words_of(_spaced(lexicon.without_last_and(text[at : word.end()])))
        value = _judge(at, word.end(), found, wanted, expected, word.end() == len(text))
        begun = _spaced(text[at : word.end() + 1])
        undecided = expected is not None and (found != wanted or readings)
        if undecided and lexicon.CUT_WORDS.match(text, word.end()):
            # A space at the end of the text may be the one that closes the value too early.
            on_course = f"{spaced} ".startswith(begun) or begun == f"{spaced}'"
            whole = not on_course or found == wanted
            value = Value(at, word.end(), expected, not on_course, on_course or value.open, whole)
        # A comma may part the words of a list: in brackets, or where the right one goes on.
        so_far = _spaced(text[at : word.end()]) + " "
        listed = slot.kind.name == "words" and (element.bracketed or spaced.startswith(so_far))
        if listed and spaced.startswith(so_far) and _CUT_LISTED.match(text, word.end()):
            value = Value(at, word.end(), expected, False, True, whole=False)
        readings.append(value)
        space = lexicon.NEXT_WORD.match(text, word.end())
        if listed and not space:
            space = lexicon.NEXT_LISTED.match(text, word.end())
        if not space:
            break
        # A name runs on only through capitals, or through the words of the right name.
        goes_on = text[space.end()].isupper() or spaced.startswith(begun)
        if slot.kind.name == "name" and not goes_on:
            break
        word = lexicon.FIRST_WORD.match(text, space.end())
    return sorted(readings, key=lambda value: value.wrong) if len(readings) > 1 else readings


def _symbols(element: Element, text: str, at: int, expected: Any) -> Value | None:
    if (found := lexicon.SYMBOLS.match(text, at)) is None:
        return None
    wanted, written = str(expected).lower(), found[0].lower().replace("\\", "")
    end = found.end()
    on_course = written == wanted or (end == len(text) and wanted.startswith(written))
    if not on_course and written[-1:] == element.after[:1] != "":  # the sentence's full stop
        written, end = written[:-1], end - 1
    return _judge(at, end, written, wanted, expected, end == len(text))


_READERS = {
    "integer": _integer,
    "integers": _integers,
    "choice": _choice,
    "word": _word,
    "symbols": _symbols,
}


def read_values(element: Element, slot: Slot, text: str, at: int, expected: Any) -> list[Value]:
    """The ways to read a slot's value at `at`, the likeliest first."""
    if (reader := _READERS.get(slot.kind.name)) is None:
        return _words(element, slot, text, at, expected)
    value = reader(element, text, at, expected)
    return [value] if value else []
