"""How many tokens a response may take, without knowing the tokeniser."""

import math
import re
from collections.abc import Iterable

from lm_eval_tcr.problems.trace import TracedStep

MARGIN = 1.3
SPARE_TOKENS = 32
# As the costliest common tokenisers split: each digit alone, and the space before a number too.
_TOKEN = re.compile(r"[^\W\d_]{1,8}|\d| (?=\d)|\n|[^\w\s]{1,2}|_")


def estimate_tokens(trace: Iterable[TracedStep]) -> float:
    total = 0.0
    for step in trace:
        total += len(_TOKEN.findall(step.gap + step.text))
        for text, slot in step.pieces():
            if slot and slot.kind.name in ("word", "name"):  # may be rare, and split finely
                total += len(text) / (2.5 if slot.kind.name == "word" else 8)
    return total


def estimate_text_tokens(text: str) -> int:
    return math.ceil(MARGIN * len(_TOKEN.findall(text)))


def token_budget(traces: Iterable[Iterable[TracedStep]]) -> int:
    return math.ceil(MARGIN * max(map(estimate_tokens, traces))) + SPARE_TOKENS
