"""Output in which a model's or a user's text stays text."""

import io
import re
import sys

from rich.console import Console

# Control codes, line and paragraph separators, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Spells out each character that a terminal would act on, except newlines and tabs.

    Square brackets stay as they are: print the result through `console`, or in a `rich` `Text`.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes, and escapes what its encoding lacks."""
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
