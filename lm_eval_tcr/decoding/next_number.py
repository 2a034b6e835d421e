"""Guesses the numbers that a chain of reasoning can't copy: a step's number and a sum's result.

It reads only the text that is already written, and its guesses are drafts like any other.
"""

import operator
import re
from typing import NamedTuple

_STEP = re.compile(r"(\D{0,8})(\d{1,6})([.:)])\D*")
_SUM = re.compile(r"(-?\d{1,18}) ?([-+*\u00d7]) ?\(?(-?\d{1,18})\)? ?=$")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "\u00d7": operator.mul}
_LONGEST_SUM = 48


class NextNumber(NamedTuple):
    """`expected` is the text that should come next, and `kind` says why.

    Both stay for one token after that text is complete, when `expected` is empty.
    """

    expected: str = ""
    kind: str = ""
    # The end of the present line, and how the line after the last numbered one should begin.
    line: str = ""
    next_step: str = ""

    def after(self, piece: str) -> "NextNumber":
        expected, kind, line, next_step = self
        if expected and expected.startswith(piece):
            expected = expected[len(piece) :]
        else:
            expected = kind = ""
        if "\n" in piece:
            line = piece.rpartition("\n")[2]
            if next_step.startswith(line) and next_step != line:
                expected, kind = next_step[len(line) :], "step"
            return NextNumber(expected, kind, line, next_step)
        if line[-1:].isdigit() and (step := _STEP.fullmatch(line + piece)):
            next_step = f"{step[1]}{int(step[2]) + 1}{step[3]}"
        line = (line + piece)[-_LONGEST_SUM:]
        if line.endswith("=") and (found := _SUM.search(line)):
            result = _OPERATIONS[found[2]](int(found[1]), int(found[3]))
            expected, kind = f" {result}" if line.endswith(" =") else str(result), "sum"
        return NextNumber(expected, kind, line, next_step)
