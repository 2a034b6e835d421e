"""The instructions that may stand around a question, since they don't change what it asks.

They are a closed list of phrases. Any other word, and any digit, could be a further operation. A
word that could be one, such as "last" or "number", is listed only inside a longer phrase.
"""

import re
from collections.abc import Iterator

MAX_CHARACTERS = 1000  # on each side of the question

_PHRASES = r"""
please|can you|could you|let's|lets|let us|now|carefully|remember to|make sure|be sure|thanks
|solve|calculate|compute|evaluate|simplify|find|determine|work out|figure out|tell me
|what is|what's|how much is|what does|equal to|equal|equals|value of|here is
|state|give|provide|write|put|place|return|output|print|reply|respond|enclose|wrap|finish|end
|think|reason|reasoning|explain|explanation|show|work|working|step by step|step-by-step|your steps
|all steps|each step|before answering|before giving|think first
|answer|result|solution|response|final answer|final result|final numerical answer|exact|correct
|question|problem|task|exercise|expression|equation|calculation|arithmetic|math|maths|mathematical
|following|below|above|this|it|the|your|you|me|to|of|in|on|as|at|for|with|and|then|only|just
|should|must|be|form|format|box|tags|inside|within|between|last line|its own line|a new line
|a number|a single number|an integer|a single integer|the number only|only the number
|just the number|one word|a single word|yes or no|'yes' or 'no'|nothing else|without quotes
|without commas|without spaces|with no spaces|without explanation|no explanation|do not explain
|without a calculator|where answer is the answer|the answer is|do not need to use a \boxed command
|q:|a:|\boxed{}|\boxed{answer}|\boxed|<answer>|</answer>|####|**|\(|\)|\[|\]
"""
_LONGEST_FIRST = sorted((p.strip() for p in _PHRASES.split("|")), key=len, reverse=True)
# A point before a digit is a decimal one, and an exclamation mark after one a factorial.
_PUNCTUATION = r"[:;?=()]|[.,](?!\d)|(?<=[a-z])!"
_QUOTE = r"(?<=[\w}>:])'|(?<=: )'|'(?=[\w\\<#])"  # around words, but not around a separator
_PIECE = re.compile(
    rf" ?(?!(?<=\w)\w)(?:{'|'.join(map(re.escape, _LONGEST_FIRST))}|{_PUNCTUATION}|{_QUOTE})"
    r"(?!(?<=\w)[-\w])",  # a dash that touches a word is no minus sign
    re.IGNORECASE,
)


def instruction_ends(text: str, start: int) -> Iterator[int]:
    """Each place at which an instruction that begins at `start` may end, from the empty one on."""
    at = start
    yield at
    while at - start < MAX_CHARACTERS and (piece := _PIECE.match(text, at)):
        yield (at := piece.end())


def ends_in_instruction(text: str, start: int) -> bool:
    return len(text) - start <= MAX_CHARACTERS and len(text) in instruction_ends(text, start)
