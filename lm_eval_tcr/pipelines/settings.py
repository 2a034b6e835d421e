"""What the settings of all pipelines share. Nothing here needs a model.

A pipeline declares what a user may ask as a subclass of `PromptOptions`.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.options import Options, Whole
from lm_eval_tcr.problems import Family, get_family, parse_task
from lm_eval_tcr.problems.discovery import is_family, tasks_in_range
from lm_eval_tcr.problems.family import MAX_DEMONSTRATIONS


def listed(given: Any) -> list[str]:
    """The distinct names in a text or in several, separated by commas or spaces."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = (str(item) for item in items if item is not None)
    names = (name for text in texts for name in re.split(r"[,\s]+", text))
    return list(dict.fromkeys(filter(None, names)))


def _with_ranges_spelt_out(given: Any) -> list[str]:
    return listed(task for name in listed(given) for task in tasks_in_range(name) or [name])


Names = Annotated[list[str], BeforeValidator(_with_ranges_spelt_out)]
AnyPath = Annotated[Path, BeforeValidator(lambda p: Path(p) if isinstance(p, os.PathLike) else p)]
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

    @classmethod
    def without_nones(cls, options: dict[str, Any]) -> dict[str, Any]:
        """An unknown name stays, so that it is refused."""
        return {k: v for k, v in options.items() if v is not None or k not in cls.names()}

    def given_prompt_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PromptOptions.names()), exclude_none=True)

    def prompt_style(self, default: PromptStyle | None = None) -> PromptStyle:
        """`default`, which may be a fit's or a protocol's, with the options that were given."""
        return replace(default or PromptStyle(), **self.given_prompt_options())


def family_and_hops(name: str) -> tuple[Family, int | None]:
    """For a task such as `objc_10`, or for a family's name, which leaves the hop count open."""
    return (get_family(name), None) if is_family(name) else parse_task(name)
