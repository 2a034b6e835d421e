"""What a user asks of `tcr baseline`, and what follows from it. Neither needs a model."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Number
from lm_eval_tcr.pipelines.baseline.data import FitFolder
from lm_eval_tcr.pipelines.settings import (
    AnyPath,
    Count,
    Names,
    PromptOptions,
    Seed,
    family_and_hops,
)
from lm_eval_tcr.problems.discovery import family_name

KINDS = ("lofit", "exp1", "exp3")
ONE_ADAPTER = (
    "A baseline is an adapter, and lm-eval loads only one adapter or delta. Merge this model's own "
    "into its weights, and train on the merged model."
)
_ONLY_FOR_LOFIT = ("heads", "scale_rate", "l1")
_LOFIT_DEFAULTS = {"problems": 300, "epochs": 5, "batch_size": 8, "rate": 0.01}
Rate = Annotated[Number, Field(gt=0, le=1)]


class BaselineSettings(PromptOptions):
    one_of_them: ClassVar[str] = "a setting of a baseline"

    tasks: Names = Field(default_factory=list)
    fit: AnyPath | None = None
    # Exp1 and Exp3 train as the paper's selector does, on all of the fit's errors.
    problems: Count | None = None
    epochs: Count = 3
    batch_size: Count = 16
    rate: Rate = 1e-4
    # These are LoFiT's alone. `heads` is 0 until the model is known, whose size sets the default.
    heads: Count = 0
    scale_rate: Rate = 0.005
    l1: Annotated[Number, Field(ge=0, le=1)] = 0.001
    seed: Seed = 0

    @classmethod
    def of(cls, kind: str, options: dict[str, Any]) -> "BaselineSettings":
        """An option that is left out, or None, takes the fit's value or else the kind's default."""
        given = cls.without_nones(options)
        settings = cls(**(_LOFIT_DEFAULTS if kind == "lofit" else {}) | given)
        settings._check_kind(kind)
        settings._check_prompt()
        named = [task for name in settings.tasks for task in settings._tasks_named(name, kind)]
        tasks = named or (settings.fitted.tasks if settings.fitted else [])
        if not tasks:
            raise TcrError("lofit needs problems to train on, as in --tasks objc_10.")
        return settings.model_copy(update={"tasks": list(dict.fromkeys(tasks))})

    @cached_property
    def fitted(self) -> FitFolder | None:
        return FitFolder(self.fit) if self.fit else None

    @property
    def style(self) -> PromptStyle:
        return self.fitted.style if self.fitted else self.prompt_style()

    def identity(self, kind: str) -> dict[str, Any]:
        """The settings that this kind's training depends on, which a folder can't change."""
        unused = {"fit", *PromptOptions.names(), *(() if kind == "lofit" else _ONLY_FOR_LOFIT)}
        settings = {"kind": kind} | self.model_dump(exclude=unused) | self.style.to_json()
        if kind == "exp1" and self.fitted:
            settings["loss"] = self.fitted.loss
        return {name: value for name, value in settings.items() if value is not None}

    def _check_kind(self, kind: str) -> None:
        if kind == "exp2":
            raise TcrError(
                "Exp2 is the probe that `tcr fit` trains. Load its bundle with "
                "selector=probe,combine=majority."
            )
        if kind not in KINDS:
            raise TcrError(f"{kind!r} is no baseline. Choose from: {', '.join(KINDS)}.")
        if kind == "lofit":
            return
        if unused := self.model_fields_set & set(_ONLY_FOR_LOFIT):
            raise TcrError(f"{min(unused)} is a setting of lofit. Leave it out for {kind}.")
        if self.fit is None:
            raise TcrError(
                f"{kind} trains on the errors that `tcr fit` found. Give its folder as --fit."
            )

    def _check_prompt(self) -> None:
        """A fit's errors were made under its prompt, so an option may only repeat that."""
        for name, value in self.given_prompt_options().items():
            if replace(self.style, **{name: value}).to_json() != self.style.to_json():
                raise TcrError(
                    f"The fit in {self.fit} has {name}={getattr(self.style, name)!r:.60}, not "
                    f"{value!r:.60}. Leave that option out, and the fit's is used."
                )

    def _tasks_named(self, name: str, kind: str) -> list[str]:
        """A family stands for the fit's hop counts, else for the paper's."""
        family, hops = family_and_hops(name)
        name = f"{family.name}_{hops}" if hops else family.name
        known = self.fitted.tasks if self.fitted else []
        if matching := [task for task in known if name in (task, family_name(task))]:
            return matching
        if kind != "lofit":
            raise TcrError(f"The fit has no training errors of {name}. It has: {', '.join(known)}.")
        if hops := hops or family.paper_hops:
            return [f"{family.name}_{hops}"]
        raise TcrError(f"Give the hop count to train on, as in {name}_5.")
