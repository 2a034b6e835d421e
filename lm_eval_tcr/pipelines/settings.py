"""What the settings of all pipelines share. Nothing here needs a model.

A pipeline declares what a user may ask as a frozen subclass of `PromptOptions`, with only the
fields that are its alone. What follows from those, such as a preset's values, is kept apart.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.options import Options, Whole
from lm_eval_tcr.problems import Family, get_family, parse_task
from lm_eval_tcr.problems.discovery import locations
from lm_eval_tcr.problems.family import MAX_DEMONSTRATIONS


def listed(given: Any) -> list[str]:
    """The distinct names in a text or in several, separated by commas or spaces."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = (str(item) for item in items if item is not None)
    names = (name for text in texts for name in re.split(r"[,\s]+", text))
    return list(dict.fromkeys(filter(None, names)))


Names = Annotated[list[str], BeforeValidator(listed)]
Seed = Annotated[Whole, Field(ge=0, le=2**31)]
Count = Annotated[Whole, Field(ge=1, le=10**6)]
Minutes = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ScanKind = Literal["screened", "exact"]


class PromptOptions(Options):
    """The fields of a `PromptStyle`. None stands for the default."""

    chat: bool | None = None
    system: str | None = None
    demonstrations: Annotated[Whole, Field(ge=0, le=MAX_DEMONSTRATIONS)] | None = None
    chat_template_args: dict[str, Any] | None = None
    multiturn: bool | None = None

    def given_prompt_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PromptOptions.names()), exclude_none=True)

    def prompt_style(self, default: PromptStyle | None = None) -> PromptStyle:
        """`default`, which may be a fit's or a protocol's, with the options that were given."""
        return replace(default or PromptStyle(), **self.given_prompt_options())


def family_and_hops(name: str) -> tuple[Family, int | None]:
    """For a task such as `objc_10`, or for a family's name, which leaves the hop count open."""
    return (get_family(name), None) if name in locations()[0] else parse_task(name)


def hops_by_family(tasks: Iterable[str]) -> dict[str, list[int]]:
    """An empty list stands for hop counts that are still to be found."""
    hops: dict[str, list[int]] = {}
    for family, count in map(family_and_hops, tasks):
        hops.setdefault(family.name, []).extend([count] if count else [])
    return hops
