"""Rewrites the ways in which models word arithmetic, so that each equation is a run of symbols."""

import re

from lm_eval_tcr.alignment.claims.expressions import NUMBER, TAKEN_FROM
from lm_eval_tcr.alignment.claims.text import Text

YIELDS = "\u2192"  # an arrow, a colon or a table's bar, which may or may not mean "equals"
REMARK = "\u00a4"  # stands for words that may change what the number before them means

_N = rf"\(?-?(?<![\d,.]){NUMBER}\)?"
_ALONE = rf"(?=-?{NUMBER}(?![\d,.]?\d| ?[-+*/^=] ?[\d(]))"  # A number that begins no further sum.
_SOLE_OPERAND = rf"(?={NUMBER}(?![\d,.]?\d| ?[-+*/^{TAKEN_FROM}] ?[-\d(]))"
_OPERATOR_AHEAD = r"(?= ?[-+*/=] ?[-(]?\d)"
_NEXT = r"(?: the (?:next|last|final|remaining)(?: number| term)?,?| another)?"
_NO_UNIT = (
    r"(?!(?:and|or|so|then|to|is|are|gives?|we|the|total|sum|result|but|now|next|plus|minus)\b)"
)
_EQUALS = (
    r"(?:(?:which|that|this|it|and (?:that|this)|(?:the|our) (?:result|sum|product|total)) )?"
    r"(?:is equal to|is|equals?|equall?ing|(?:give|yield|make|leave|become)s|giving|yielding|making"
    r"|leaving|result(?:s|ing) in|comes to|(?:to|we|you|I|and) (?:get|obtain)|getting|brings)"
    r"(?: (?:us|me|you|it|the total))?(?: with| to| a total of)?:?"
)


def _compiled(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern, re.I | re.M), new) for pattern, new in rules]


_OPERATORS = _compiled(
    (r"(?<![=])[<>!=+*/-]=(?!=)", " \u2260 "),  # Comparisons and updates break a run.
    (r"(?<=[\d)])(?: x |x(?=\d)| times | multiplied by )(?=[-(]?\d)", " * "),
    (r"^x(?= ?\d)", "*"),
    (r"(?<=[\d)]) divided by (?=[-(]?\d)", " / "),
    (r"(?<=[\d)]) plus (?=[-(]?\d)", " + "),
    (r"(?<=[\d)]) minus (?=[-(]?\d)", " - "),
    (r"\bnegative (?=\d)", "-"),
    (rf"\b(?:multipl\w+|product of)(?: the numbers)? {_N}( (?:by|and|with) )(?={_N})", " * "),
    (rf"\bdivid\w+ {_N}( by )(?={_N})", " / "),
    (rf"\badd(?:ing)? {_N}( to )(?={_N})", " + "),
    (rf"\bsubtract(?:ing)? {_N}( from )(?={_N})", f" {TAKEN_FROM} "),
)
_LISTED = re.compile(rf"\b(?:add(?:ing)?|sum of)(?: up)? (?:{_N},? ){{1,60}}and {_N}", re.I)
_LIST_GAP = re.compile(r",? and |, ")
_SAME_UNITS = re.compile(rf"{_N} ([a-z]+)(?: [-+] {_N} \1){{1,60}} = {_N} \1\b")
_UNIT = re.compile(r" [a-z]+")
_REMARKS = _compiled(
    (r"(?<=\d) ?\((?:carr\w+|[a-z' ]{0,20}(?:place|digit|column))\)", ""),
    (rf"(?<=\d) ?\((?=[^()]{{0,40}}[a-z])[^()=\n]{{1,40}}\){_OPERATOR_AHEAD}", REMARK),
    (rf"(?<=\d)(?! {_EQUALS} -\d)(?: {_NO_UNIT}[a-z]{{2,20}}){{1,3}}{_OPERATOR_AHEAD}", REMARK),
)
_LINKS = _compiled(
    (rf"\b(?:add(?:ing)?|plus){_NEXT} {_SOLE_OPERAND}", "+"),
    (rf"\b(?:subtract(?:ing)?|minus|less|take away){_NEXT} {_SOLE_OPERAND}", "-"),
    (r"(?<=\d) (?:to|from) (?:it|this|that|the (?:\w+ )?(?:result|total|sum))\b", ""),
    (rf"(?<=[\d)]),? {_EQUALS} {_ALONE}", " = "),
    (rf"(?<=[\d)])(?:: | ?\| ?){_ALONE}(?=\S{{1,160}}(?: ?\||$|(?<=[.,;]) ))", f" {YIELDS} "),
    (rf"(?<=[\d)])[a-z .:]{{0,12}}\n(?:[-\u2022] )?result ?[:=] {_ALONE}", f" {YIELDS} "),
    (rf"(?:\u2248|\\approx)(?= ?-?{NUMBER}(?<!0)(?![\d,.]?\d))", YIELDS),  # It isn't rounded.
    # Lines that go on with the one above, perhaps after a remark.
    (r" \([a-z][^()=\n]{0,80}\)(?=\n{1,3}=[^=])", ""),
    (r"(?<=[\d)]):?\n{1,3}(?:[-\u2022] )?(?==[^=])", " "),
    (r"(?<=[\d)] [+*])\n(?=[\d(])", " "),
    (r"(?<=[^=]=)\n{1,2}(?=[^=\n]{1,2000}(?:=$|$(?!\n[-+*\u2022]? ?\d)))", " "),
)


def with_operators(text: Text) -> Text:
    """With signs for the words between two operands, and without remarks on them."""
    for pattern, new in _OPERATORS:
        text = text.sub(pattern, new)
    for whole, part, new in ((_LISTED, _LIST_GAP, " + "), (_SAME_UNITS, _UNIT, "")):
        plain = text.plain
        gaps = (
            gap for found in whole.finditer(plain) for gap in part.finditer(plain, *found.span())
        )
        text = text.replace((gap.span() for gap in gaps), new)
    for pattern, new in _REMARKS:
        text = text.sub(pattern, new)
    return text


def with_links(text: Text) -> Text:
    """With a sign between each calculation and its result, and each equation on one line."""
    for pattern, new in _LINKS:
        text = text.sub(pattern, new)
    return text
