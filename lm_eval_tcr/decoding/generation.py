"""The names and ranges of generation settings. No torch, so that any run can be checked early."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import as_whole

# Name: (transformers' default, lowest value, highest value).
NUMBERS = {
    "temperature": (1.0, 0, math.inf),
    "top_k": (50, -1, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 1e-6, math.inf),
}
# In order of priority. `max_gen_toks` is last, since it is the one that tasks usually set.
BUDGET_NAMES = ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_gen_toks")
COMMON_NAMES = ("do_sample", *NUMBERS, *BUDGET_NAMES, "until")
# Settings of some servers, which only look like slips.
_LOOKALIKES = ("top_a", "top_h", "top_n", "min_tokens", "min_new_tokens", "repeat_penalty")


def checked_number(name: str, value: Any) -> Any:
    _, lowest, highest = NUMBERS[name]
    number, kinds = (as_whole(value), int) if name == "top_k" else (value, int | float)
    is_number = isinstance(number, kinds) and not isinstance(number, bool)
    if not (is_number and lowest <= number <= highest and math.isfinite(number)):
        kind = "a whole number" if name == "top_k" else "a number"
        limit = f"from {lowest:g} " + ("up" if highest == math.inf else f"to {highest}")
        raise TcrError(f"{name}={number!r} must be {kind} {limit}.")
    return number if name == "top_k" else float(number)


def refuse_misspelt(given: Mapping[str, Any]) -> None:
    """A server ignores a name that it doesn't know, and would decode greedily without a word."""
    for name in given.keys() - {*COMMON_NAMES, *_LOOKALIKES}:
        if meant := difflib.get_close_matches(str(name).lower(), COMMON_NAMES, n=1, cutoff=0.87):
            raise TcrError(f"The generation setting `{name}` is unknown. Write `{meant[0]}`.")
