"""Settings of difficulty apart from hops, such as a number of people.

At other settings than its defaults, a family has a name of its own, such as
`shuffled_objects_people3`. Task names and ids are made from that name, so whatever is keyed by them
keeps difficulties apart.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lm_eval_tcr.errors import TcrError

_NAME = r"[a-z]{1,20}(?:_[a-z]{1,20}){0,3}"
_IN_A_NAME = re.compile(rf"_({_NAME})(-?[0-9]{{1,30}})")
# The arguments of sample(), and what else the metadata of a task may hold.
_TAKEN = ("rng", "hops", "data_seed", "num_problems", "split", "reader", "seed", "version")


@dataclass(frozen=True)
class Setting:
    """A whole number that `sample` takes by name."""

    default: int
    lowest: int
    highest: int

    def __post_init__(self) -> None:
        numbers = self.lowest, self.default, self.highest
        if set(map(type, numbers)) != {int} or not 0 <= self.lowest <= self.default <= self.highest:
            raise TcrError(f"{self} needs whole numbers with 0 <= lowest <= default <= highest")


def read_settings(declared: object) -> dict[str, Setting]:
    if not isinstance(declared, dict) or not all(isinstance(s, Setting) for s in declared.values()):
        raise TcrError('DIFFICULTY must map names to settings, as in {"people": Setting(5, 2, 9)}')
    for name in declared:
        if not re.fullmatch(_NAME, str(name)) or name in _TAKEN:
            raise TcrError(
                f"{name!r:.60} can't name a setting; use lower-case words with no digits, and "
                f"none of {', '.join(_TAKEN)}"
            )
    return dict(sorted(declared.items()))


def described(settings: Mapping[str, Setting]) -> str:
    ranges = (f"{name} ({s.lowest} to {s.highest:,})" for name, s in settings.items())
    return ", ".join(ranges) or "no setting of difficulty"


def check_difficulty(
    family: str, settings: Mapping[str, Setting], given: Mapping[str, int]
) -> None:
    for name, value in given.items():
        if name not in settings:
            raise TcrError(f"{family} has no setting {name!r:.60}; it takes {described(settings)}")
        lowest, highest = settings[name].lowest, settings[name].highest
        if type(value) is not int or not lowest <= value <= highest:
            raise TcrError(
                f"{name} is {value!r:.60}; in {family} it must be a whole number from {lowest} "
                f"to {highest:,}"
            )


def suffix_of(settings: Mapping[str, Setting], values: Mapping[str, int]) -> str:
    """Defaults are left out, so that each difficulty has one name."""
    return "".join(f"_{k}{values[k]}" for k, s in settings.items() if values[k] != s.default)


def read_suffix(suffix: str) -> dict[str, int] | None:
    """None unless it is a run of distinct settings, such as `_digits3_distractors20`."""
    found = _IN_A_NAME.findall(suffix)
    if not found or "".join(f"_{name}{value}" for name, value in dict(found).items()) != suffix:
        return None
    return {name: int(value) for name, value in found}
