"""A response without its markup, which still knows where each character came from.

A model's text can be degenerate, so every repeat in this folder is bounded or can't backtrack far.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lm_eval_tcr.alignment.lexicon import LATEX_SPACE, PLAIN

Span = tuple[int, int]

_NEAR = 200  # A sentence is taken to reach no further than this from any of its parts.
_SENTENCE_END = re.compile(r"\n|(?<=[^.][.!?])[')]{0,2} ")
_MARKUP = [
    (re.compile(pattern, re.M), plain)
    for pattern, plain in (
        (r"'''(?:python|py)\b(?:[^']|'(?!'')){0,5000}(?:''')?", "\n"),  # Code states nothing.
        (r"\{,\}|,\\!|(?<=\d),\\,(?=\d{3})", ","),
        (r"\\\\(?:\[\w{1,5}\])? *\n?|<br ?/?>|</?(?:think|answer)\w{0,3}>", "\n"),
        (r"\\hline|\\cline\{[\d-]{1,9}\}", "\n---\n"),
        (r"\\(?:times|cdot|ast)(?![a-z])|\\\*|[\u2715\u2716\u2217]", "*"),
        (r"\\div(?![a-z])|\u00f7", "/"),
        (r"\\leq?(?![a-z])|\u2264", "<="),
        (r"\\(?:[rR]ightarrow|to|implies)(?![a-z])|(?<!-)-{1,2}>|=>|[\u21d2\u27f6]", "\u2192"),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\\[dt]?frac(?=\{[\d.]{1,40}\}\{[\d.]{1,40}\})\{", "("),
        (r"(?<=\d)\}\{(?=\d)", "/"),
        (r"\([\d.]{1,40}/[\d.]{1,40}(\})", ")"),
        (r"\\(?:begin|end)\{[a-z*]{1,12}\}(?:\{[rlc@{}\\,| ]{1,20}\})?", ""),
        (r"\\(?:phantom|hspace)\{[^{}]{0,40}\}|\\(?:left|right|displaystyle|!)(?![a-z])", ""),
        (r"\\(?:text[a-z]{0,4}|math[a-z]{0,4}|boxed|underline)\{|\\[\[\]()$]|\\(?=[_%])", ""),
        (r"\*\*(?=[a-zA-Z]\*\*)|\*\*(?<=\*\*[a-zA-Z]\*\*)", "'"),
        (r"\*\*|'''|[${}&]|</?(?:b|i|em|strong|code)>", ""),
        (r"(?<![\w*)])\*(?=[^\s*][^\n]{0,200}?[\w.:]\*[.,]?(?:\s|$))", ""),  # italics
        (r"(?<=[\w.:])\*(?=[.,]? *$|[.,]| [a-zA-Z]{2})", ""),
        (LATEX_SPACE.removesuffix("|~"), " "),
        (r"  +", " "),
        (r"^ | $", ""),
        (r"= (-?\d[\d,]{0,120})( )(?=\1 [-+*] )", "\n"),  # The next equation, on the same line.
        (
            r"(?i)^[#> ]{0,8}(?:step \d{1,4}(?: ?[.:)]| -|$)|(?:\d{1,4}[.)]|\(?\w\))(?= \S)) ?",
            "",
        ),
        (r"^#{1,6} (?:\d{1,4}: )?|^> ", ""),
        (r"^\*(?= )", "\u2022"),
    )
]


@dataclass(frozen=True)
class Text:
    plain: str
    origins: Sequence[int]  # for each character, its offset in the response

    @classmethod
    def of(cls, response: str) -> "Text":
        """One spelling for each sign and quote, with no LaTeX, Markdown or step numbers."""
        text = cls(response.translate(PLAIN), range(len(response)))
        for pattern, plain in _MARKUP:
            text = text.sub(pattern, plain)
        return text

    def sub(self, pattern: re.Pattern[str], new: str) -> "Text":
        """Replaces each match, or only its group if it has one."""
        spans = (found.span(found.lastindex or 0) for found in pattern.finditer(self.plain))
        return self.replace(spans, new)

    def replace(self, spans: Iterable[Span], new: str) -> "Text":
        pieces: list[str] = []
        origins: list[int] = []
        at = 0
        for start, end in spans:
            pieces += self.plain[at:start], new
            origins += self.origins[at:start]
            origins += [self.origins[start]] * len(new)
            at = end
        if not pieces:
            return self
        return Text("".join(pieces) + self.plain[at:], [*origins, *self.origins[at:]])

    def span(self, start: int, end: int) -> Span:
        """Where a stretch of the plain text lies in the response."""
        return self.origins[start], self.origins[end - 1] + 1

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        return re.finditer(pattern, self.plain, re.I | re.M)

    def before(self, at: int) -> str:
        """The part of its sentence that comes before an offset."""
        return _SENTENCE_END.split(self.plain[max(at - _NEAR, 0) : at])[-1]

    def after(self, at: int) -> str:
        start = max(at - 2, 0)  # The end of a sentence shows in the characters before it.
        rest = self.plain[start : at + _NEAR]
        end = _SENTENCE_END.search(rest, at - start)
        return rest[at - start : end.start() if end else None]
