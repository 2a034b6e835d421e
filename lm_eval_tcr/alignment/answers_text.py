"""Cuts a response down to the sentences that can state its answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from lm_eval_tcr.alignment.lexicon import LATEX_SPACE, SPACES

_PROBLEM_HEADING = re.compile(
    r"^[ \t#*]{0,8}(?:(?:new|next|another|example|practice) )?"
    r"(?:problem|question|exercise|example|q|user|human|python code)(?: ?#?\d{1,3})?\*{0,2}:"
    r"|\b(?:try|solve|here is|here's) another (?:problem|example|question|one)\b",
    re.I | re.M,
)
_END_OF_TURN = re.compile(
    r"<\|(?:im_end|endoftext|end|eot_id|end_of_text|return|END_RESPONSE|end_of_solution)\|>"
    r"|</s>|<end_of_turn>|<turn\|>|</response>"
)
_FRESH_START = re.compile(
    r"(?<!if )\b(?:i (?:have )?made an? (?:mistake|error)|that(?:'s| is) (?:wrong|incorrect)"
    r"|now,? (?:[\w']{1,9},? ){0,4}(?:your|our|the (?:actual|real|given)) (?:problem|question))\b",
    re.I,
)
# A fresh start that takes back what came before, unlike "tell me if you think that's wrong".
_TAKES_BACK = re.compile(
    r"(?:^|[.!?] )\W{0,4}(?:(?:wait|oops|actually|sorry|no|hmm|but|oh)\W{1,4}){0,3}"
    r"(?:i (?:have )?made|that)\b[^.!?\n]{0,30}\Z",
    re.I | re.M,
)
_WORK = re.compile(r"=|^[ \t]{0,8}\d{1,4}[.)] ", re.M)

_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d", "-"),
        **dict.fromkeys("\u2018\u2019`", "'"),
        **dict.fromkeys("\u201c\u201d\u00ab\u00bb", '"'),
        **dict.fromkeys(SPACES, " "),
        **dict.fromkeys("\u00d7\u00b7\u22c5", "*"),
        **dict.fromkeys("\u200b\u2060\ufeff\r", None),
        **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
        "\uff1a": ":",
        "\u3002": ".",
    }
)
_LATEX_WRAPPER = re.compile(r"\\(?:text|math)[a-z]{0,6}\{([^{}]*)\}")
_LATEX_SPACE = re.compile(rf"{LATEX_SPACE}|\\hspace\{{[^{{}}]{{1,12}}\}}")
_SPACED_COMMA = re.compile(rf"(?<=\d,)(?:{LATEX_SPACE}) ?(?=\d{{3}}(?!\d))")
_BRACED_COMMA = re.compile(r"(?:\\(?:text|math)[a-z]{0,6})?\{,\}")
_OTHER_SEPARATOR = re.compile(r"(?<=\d)(?:\{ ?\}|'|&(?:nb|thin)sp;)(?=\d{3}(?!\d))")
_LATEX_OPERATOR = re.compile(r"\\(?:times|cdot)")
_MARKUP = re.compile(r"\*\*+|__|\\[\[\]()$]|\$|\\displaystyle|</?(?:b|strong|em|i|p)>|'''")
_ITALIC = re.compile(r"(?<![\w*)])\*([^\s*][^*\n]{0,80})(?<! )\*(?![\w(])")
_SPACES = re.compile(r"  +")
_LABEL = re.compile(r"(?:#{1,6} ?)?(?:step ?(\d{1,6})\b[.:)]? ?|(\d{1,6})[.):] )|[-*\u2022] ", re.I)
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[.!?][\"')]) ")


class Sentence(NamedTuple):
    text: str
    label: int | None  # the number of the list item that holds it; 0 for a bullet
    starts_line: bool
    after_gap: bool  # a blank line comes just before


def own_end(text: str, start: int, after_work: bool = False) -> int:
    """Where the turn ends or another problem begins. `after_work`: only once work is shown."""
    turn = _END_OF_TURN.search(text, start)
    end = turn.start() if turn else len(text)
    if after_work:
        work = _WORK.search(text, start, end)
        if work is None:
            return end
        start = work.end()
    heading = _PROBLEM_HEADING.search(text, start, end)
    return heading.start() if heading else end


def plain_characters(text: str) -> str:
    """One spelling for each quote, sign, space and thousands separator."""
    text = _BRACED_COMMA.sub(",", text.translate(_CHARACTERS)).replace("\\!", "")
    text = _LATEX_SPACE.sub(" ", _SPACED_COMMA.sub("", text))
    text = _OTHER_SEPARATOR.sub(" ", _LATEX_WRAPPER.sub(r"\1", text))
    return _SPACES.sub(" ", _LATEX_OPERATOR.sub("*", text))


def without_markup(text: str) -> str:
    return _SPACES.sub(" ", _ITALIC.sub(r"\1", _MARKUP.sub("", text)))


def without_open_markup(text: str) -> str:
    """Drops a box, formula or bold run that the end of the text leaves open: it was cut off."""
    last_line = text.rfind("\n") + 1
    last_paragraph = text.rfind("\n\n") + 1
    cuts = [text.rfind("**")] if text.count("**", last_line) % 2 else []
    for opening, closing in (("\\[", "\\]"), ("\\(", "\\)"), ("\\boxed", "}"), ("<answer>", "\n")):
        start = text.rfind(opening, last_paragraph)
        if start > text.rfind(closing):
            cuts.append(start)
    # A full stop after the value shows that only the closing mark was forgotten.
    if not cuts or (text.endswith(".") and "=" not in text[min(cuts) :]):
        return text
    return text[: min(cuts)] + "\u2026"


def candidate_parts(text: str, question: str) -> Iterator[str]:
    """The stretches of text that may answer this problem and not another, likeliest first."""
    text = _END_OF_TURN.split(text, maxsplit=1)[0]
    unheaded, *headed = _PROBLEM_HEADING.split(text)
    yield _after_last_fresh_start(unheaded)
    # After work of its own, a heading starts an invented problem. Before any, it starts a
    # recited example or a restatement of the question.
    if headed and not _WORK.search(unheaded):
        asked = _letters_and_digits(question.strip().rpartition("Problem:")[2])
        restated = (part for part in headed if asked and asked in _letters_and_digits(part))
        yield _after_last_fresh_start(next(restated, headed[-1]))


def revision(text: str) -> tuple[str, bool] | None:
    """What follows the last fresh start in this problem, and whether that is a retraction."""
    if not _FRESH_START.search(text):
        return None
    text = _END_OF_TURN.split(text, maxsplit=1)[0]
    work = _WORK.search(text)
    if heading := _PROBLEM_HEADING.search(text, work.end() if work else 0):
        text = text[: heading.start()]
    rest = _after_last_fresh_start(text)
    end = len(text) - len(rest)
    return (rest, _TAKES_BACK.search(text, max(end - 80, 0), end) is not None) if end else None


def _after_last_fresh_start(text: str) -> str:
    return text[max((found.end() for found in _FRESH_START.finditer(text)), default=0) :]


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def split_sentences(text: str) -> list[Sentence]:
    sentences = []
    after_gap = False
    for raw_line in text.split("\n"):
        line = raw_line.strip()
        if not line:
            after_gap = True
            continue
        label = None
        if marker := _LABEL.match(line):
            label = int(marker[1] or marker[2] or 0)
            line = line[marker.end() :]
        for index, part in enumerate(_SENTENCE_END.split(line.lstrip("#> "))):
            sentences.append(Sentence(part, label, index == 0, after_gap and index == 0))
        after_gap = False
    return sentences
