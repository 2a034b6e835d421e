"""The checks that the pipelines' settings share. They need no model."""

import math
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, TypeVar

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family, get_family, parse_task
from lm_eval_tcr.problems.discovery import locations

SCANS = ("screened", "exact")
SEEDS = (0, 2**31)
DEMONSTRATIONS = (0, 100)
T = TypeVar("T")


def settings_of(kind: type[T], arguments: dict[str, Any], purpose: str) -> T:
    """The dataclass `kind`, from arguments that are all its fields. `purpose` is like "a fit"."""
    names = [own.name for own in fields(kind)]  # type: ignore[arg-type]
    if unknown := set(arguments) - set(names):
        raise TcrError(
            f"`{min(unknown)}` is no setting of {purpose}. Choose from: {', '.join(names)}."
        )
    return kind(**arguments)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise TcrError(f"{name}={value!r} is unknown. Choose from: {', '.join(choices)}.")


def check_whole(name: str, value: object, low: int, high: int) -> None:
    if not (type(value) is int and low <= value <= high):
        raise TcrError(f"{name}={value!r} must be a whole number from {low} to {high:,}.")


def check_budget(minutes: object) -> None:
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise TcrError(f"budget={minutes!r} must be a number of minutes above 0.")


def listed(given: Any) -> list[str]:
    """The distinct names in a text or in several, parted by commas or spaces."""
    items = [given] if isinstance(given, str | int) else given
    names = (name for item in items for name in re.split(r"[,\s]+", str(item)))
    return list(dict.fromkeys(filter(None, names)))


def family_and_hops(name: str) -> tuple[Family, int | None]:
    """A family's own name leaves the hops open."""
    return (get_family(name), None) if name in locations()[0] else parse_task(name)
