"""What the tolerant reading passes over, and how it reads numbers.

A model's text can be degenerate, so every repeat is bounded, here or by its caller.
"""

import re
from collections.abc import Iterable

from lm_eval_tcr.problems.slots import WORD_PATTERN

# Text further than this past the place where a reading stops can't change that reading.
LOOKAHEAD = 48
LONG_SENTENCE = 400  # prose with no break is taken in stretches of this length

SPACES = "\t\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
LATEX_SPACE = r"\\(?:[,;:> ]|q?quad|(?:thin|med|thick|en)space)|~"

# One character for one, so that offsets hold for the raw text too.
PLAIN = str.maketrans(
    dict.fromkeys('"`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb', "'")
    | dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d", "-")
    | dict.fromkeys("\u00d7\u00b7\u22c5", "*")
    | dict.fromkeys(SPACES + "\r\u200b\u2060\ufeff", " ")
    | {chr(0xFF10 + digit): str(digit) for digit in range(10)}
    | {"\uff1a": ":", "\u3002": "."}
)

_COMMAND = (
    r"\\(?:text[a-z]{0,4}|math[a-z]{0,4}|boxed|left|right|q?quad|times|cdot|displaystyle"
    r"|(?:thin|med|thick|en)space)"
)
_ENVIRONMENT = r"\\(?:begin|end)\{[a-z*]{1,12}\}"
_TAG = r"</?(?:b|i|u|em|strong|code|p|br|li|ol|ul|answer) ?/?>"
_MARKUP = rf"{_COMMAND}|{_ENVIRONMENT}|{_TAG}|\\[,;:>!]?"
_BULLET = r"\n {0,16}[-+\u2022>](?= )"
_TIGHT = rf"[ *_'$&~()\[\]{{}}]|{_MARKUP}|{_BULLET}|\n"
_NEAR = rf"[,:]|{_TIGHT}"
_WIDE = rf"[.;!?#|\u2014\u2192\u21d2\u2022]|[-=]>|\\(?:[Rr]ightarrow|to)|{_NEAR}"


def _gap(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern}){{0,100}}", re.IGNORECASE)


# What may stand beside an operator, before a value, at a sentence's start, and before a word.
TIGHT_GAP = _gap(_TIGHT)
NEAR_GAP = _gap(_NEAR)
WIDE_GAP = _gap(_WIDE)
WORD_GAP = _gap(rf"{_WIDE}|-")
PRODUCT_GAP = _gap(rf"{_TIGHT}|x|times")
QUOTE_GAP = _gap(rf"(?:the )?(?:word|letter|string|name)(?=:? \*{{0,2}}')|{_NEAR}")
BRACKET_GAP = _gap(rf"(?:now|still|then|just|finally|therefore|thus)(?=:? [\[{{])|{_NEAR}")
LEAD_GAP = _gap(rf"{_WIDE}|-(?=[- \n])|>")
# Markup that the end of the text has cut in two.
CUT_MARKUP = re.compile(
    r"(?:(?<=\\)[a-z]{1,12}(?:\{[a-z*]{0,12})?|</?[a-z]{0,6} ?/?|(?<=[\n ])[-+\u2022])\Z", re.I
)

LABEL = re.compile(
    r"step[ *]{0,3}#?(\d{1,5})(?!\d)|(\d{1,5})\*{0,2}(?:[.):](?!\d)|\](?= ))", re.IGNORECASE
)
ROMAN_LABEL = re.compile(r"(?=[IVX])(X{0,3})(IX|IV|V?I{0,3})[.)](?= )")
ROMAN_UNITS = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
CUT_LABEL = re.compile(r"(?:s|st|ste|step[ *#]{0,4}|(\d{1,5})\*{0,2})\Z", re.IGNORECASE)
NEXT_ITEM = re.compile(r"\d{1,5}[.)] +[^\s\d]")
SENTENCE_BREAK = re.compile(r"\n|[.!?:][*')]{0,3} ")
SENTENCE_CLOSE = re.compile(r"[ *_'$)\]}\\]{0,12}(?:[.\n]|(?<!\\)[!;]|\Z)")
# "Heads down" is the other side.
TURNED_OVER = re.compile(r"[- *_]{1,5}down\b", re.IGNORECASE)
# Arithmetic that goes on shows that a number was not the step's result.
GOES_ON = re.compile(r"[ )]{0,3}(?:[+=](?!>)|(?:plus|minus) |(?:[-*/^x]|\\times) ?[\d(])")
NEW_PROBLEM = re.compile(r"(?:new |next |another )?(?:problem|question)(?: \d{1,3})?\**:", re.I)

WORD = re.compile(r"[^\W_]+(?:['-][^\W_]{1,100}){0,8}")
_LETTER_GAP = r"(?:[-+, ~]|\\[,;:! ]){1,3}"
SPELLED_WORD = re.compile(rf"[^\W_]{{1,100}}(?:{_LETTER_GAP}[^\W_]{{1,100}}){{1,200}}(?=')")
CUT_SPELLED_WORD = re.compile(rf"(?:[^\W_]{{1,100}}{_LETTER_GAP}){{1,200}}[^\W_]{{0,100}}\Z")
FIRST_WORD = re.compile(WORD_PATTERN.replace("*(", "{0,100}(").replace("+)*", "{1,100}){0,8}"))
NEXT_WORD = re.compile(rf"[ *_]{{1,5}}(?={FIRST_WORD.pattern})")
CUT_WORDS = re.compile(r"['-]?[ *_]{0,5}\Z")
NEXT_LISTED = re.compile(rf"[ *_']{{0,4}}[,;][ *_']{{0,5}}(?={FIRST_WORD.pattern})")
SYMBOLS = re.compile(r"[^\s'*,:()\[\]]{1,200}")

_SEPARATOR = rf"(?:,|\{{,\}}| |\\text\{{[ ,]\}}|(?:,|\{{,\}}| )?(?:{LATEX_SPACE}|\\!) ?)"
PLAIN_NUMBER = re.compile(r"(?:- ?)?[0-9]{1,80}(?:\.[0-9]{1,20})?")
GROUPED_NUMBER = re.compile(
    rf"(?:- ?)?[1-9][0-9]{{0,2}}(?:{_SEPARATOR}[0-9]{{3}}(?![0-9])){{1,25}}(?:\.[0-9]{{1,20}})?"
    r"|(?<=boxed\{)-?[1-9][0-9]{0,2}(?:, [0-9]{3}){1,25}(?=\})"  # a box holds one value
)
CUT_GROUPED_NUMBER = re.compile(
    rf"((?:- ?)?[1-9][0-9]{{0,2}}(?:{_SEPARATOR}[0-9]{{3}}){{0,25}})"
    rf"(?:{_SEPARATOR}([0-9]{{0,2}})|(?:,|\{{,\}}| )?\\[a-z]{{0,9}}(?:\{{[ ,]?)?|\{{,?)\Z"
)
NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate(
        re.findall(
            r"\w+",
            "zero one two three four five six seven eight nine ten eleven twelve thirteen "
            "fourteen fifteen sixteen seventeen eighteen nineteen twenty",
        )
    )
}
_NOT_NUMERAL = re.compile(r"[^-0-9.]")
_SPACING = re.compile(r"[\s*_]+|(?<=\w)-|'")
_WORD_BREAK = re.compile(r"\s+|(?<=[^\W\d])-(?=[^\W\d])")
_NOT_LETTER = re.compile(r"[\W_]+")


def number_of(text: str) -> str:
    if text.isdigit():
        return text if text.strip("0") else "0"
    whole, _, fraction = _NOT_NUMERAL.sub("", text).partition(".")
    return f"{whole}.{fraction}" if fraction.strip("0") else whole


def words_of(text: str) -> str:
    """A text apart from its case, spacing and markup."""
    return text.lower() if text.isalpha() else _SPACING.sub("", text.translate(PLAIN)).lower()


def split_words(text: str) -> list[str]:
    return _WORD_BREAK.split(text.translate(PLAIN).strip())


def without_last_and(text: str) -> str:
    """A list such as "cup, ball and pen", less the word that is none of its items."""
    head, _, last = text.rpartition(" and ")
    return f"{head} {last}" if "," in head else text


def letters_of(text: str) -> str:
    return _NOT_LETTER.sub("", text).lower()


def mentions(text: str, values: Iterable[object]) -> bool:
    """Whether any of a step's values stands in the text as words of its own."""
    words = f" {_NOT_LETTER.sub(' ', text).lower()} "
    spelled = (_NOT_LETTER.sub(" ", str(value)).lower().strip() for value in values)
    return any(value and f" {value} " in words for value in spelled)


def skip(gap: re.Pattern[str], text: str, at: int) -> int:
    found = gap.match(text, at)
    return found.end() if found else at
