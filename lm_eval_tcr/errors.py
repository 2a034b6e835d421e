"""The one exception that means "the input is at fault", and the words for such faults."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class TcrError(ValueError):
    """A user's mistake. The message names the cause and the fix; commands show no traceback."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may run on for a page."""
    return str(error).strip().partition("\n")[0]


def first_fault(error: "ValidationError") -> str:
    """The first thing that pydantic found, as a sentence without its full stop."""
    fault = error.errors()[0]
    name = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"]).rstrip(".")
    if fault["type"] == "missing":
        return f"`{name}` is missing"
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"`{name}` is not one of its fields"
    is_object = fault["type"] in ("model_type", "dataclass_type")
    demand = "must be a JSON object" if is_object else fault["msg"].replace("Input should", "must")
    return f"{name}={fault['input']!r:.80} {demand}" if name else f"it {demand}"
