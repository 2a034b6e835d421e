"""What a user asks of `tcr baseline`, and what follows from it. Neither needs a model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Number
from lm_eval_tcr.pipelines.baseline.data import FitFolder
from lm_eval_tcr.pipelines.settings import Count, Names, PromptOptions, Seed, family_and_hops

KINDS = ("lofit", "exp1", "exp3")
ONE_ADAPTER = (
    "A baseline is an adapter, and lm-eval loads only one adapter or delta. Merge this model's own "
    "into its weights, and train on the merged model."
)
_OF_EVERY_KIND = ("problems", "epochs", "batch_size", "rate")
_ONLY_FOR_LOFIT = ("heads", "scale_rate", "l1")
_LOFIT_DEFAULTS = {"problems": 300, "epochs": 5, "batch_size": 8, "rate": 0.01}
Rate = Annotated[Number, Field(gt=0, le=1)]


class BaselineOptions(PromptOptions):
    """What the user gave. `BaselineSettings` fills in each None, from the fit or the defaults."""

    one_of_them: ClassVar[str] = "a setting of a baseline"

    tasks: Names = Field(default_factory=list)
    fit: Path | None = None
    problems: Count | None = None
    epochs: Count | None = None
    batch_size: Count | None = None
    rate: Rate | None = None
    heads: Count | None = None
    scale_rate: Rate | None = None
    l1: Annotated[Number, Field(ge=0, le=1)] | None = None
    seed: Seed = 0


@dataclass(frozen=True)
class BaselineSettings:
    kind: str
    tasks: list[str]
    fitted: FitFolder | None
    style: PromptStyle
    seed: int
    # Exp1 and Exp3 train as the paper's selector does, on all of the fit's errors.
    problems: int | None = None
    epochs: int = 3
    batch_size: int = 16
    rate: float = 1e-4
    # These are LoFiT's alone. `heads` is 0 until the model is known, whose size sets the default.
    heads: int = 0
    scale_rate: float = 0.005
    l1: float = 0.001

    @classmethod
    def of(cls, kind: str, options: dict[str, Any]) -> "BaselineSettings":
        asked = BaselineOptions(**options)
        given = asked.model_dump(include={*_OF_EVERY_KIND, *_ONLY_FOR_LOFIT}, exclude_none=True)
        _check_kind(kind, asked)
        fitted = FitFolder(asked.fit) if asked.fit else None
        style = _style(asked, fitted)
        named = [task for name in asked.tasks for task in _tasks_named(name, kind, fitted)]
        tasks = list(dict.fromkeys(named or (fitted.tasks if fitted else ())))
        if not tasks:
            raise TcrError("lofit needs problems to train on, as in --tasks objc_10.")
        defaults: dict[str, Any] = _LOFIT_DEFAULTS if kind == "lofit" else {}
        return cls(kind, tasks, fitted, style, asked.seed, **defaults | given)

    def identity(self) -> dict[str, Any]:
        """The settings that this kind's training depends on, which a folder can't change."""
        of_lofit = _ONLY_FOR_LOFIT if self.kind == "lofit" else ()
        names = ("kind", "tasks", *_OF_EVERY_KIND, *of_lofit, "seed")
        settings = {name: getattr(self, name) for name in names} | self.style.to_json()
        if self.kind == "exp1" and self.fitted:
            settings["loss"] = self.fitted.loss
        return {name: value for name, value in settings.items() if value is not None}


def _check_kind(kind: str, asked: BaselineOptions) -> None:
    if kind == "exp2":
        raise TcrError(
            "Exp2 is the probe that `tcr fit` trains. Load its bundle with "
            "selector=probe,combine=majority."
        )
    if kind not in KINDS:
        raise TcrError(f"{kind!r} is no baseline. Choose from: {', '.join(KINDS)}.")
    if kind == "lofit":
        return
    if unused := [name for name in _ONLY_FOR_LOFIT if getattr(asked, name) is not None]:
        raise TcrError(f"{unused[0]} is a setting of lofit. Leave it out for {kind}.")
    if asked.fit is None:
        raise TcrError(
            f"{kind} trains on the errors that `tcr fit` found. Give its folder as --fit."
        )


def _style(asked: BaselineOptions, fitted: FitFolder | None) -> PromptStyle:
    """A fit's errors were made under its prompt, so an option may only repeat that."""
    if fitted is None:
        return asked.prompt_style()
    style = fitted.style
    for name, value in asked.given_prompt_options().items():
        if replace(style, **{name: value}).to_json() != style.to_json():
            raise TcrError(
                f"The fit in {asked.fit} has {name}={getattr(style, name)!r:.60}, not "
                f"{value!r:.60}. Leave that option out, and the fit's is used."
            )
    return style


def _tasks_named(name: str, kind: str, fitted: FitFolder | None) -> list[str]:
    """A family stands for the fit's hop counts, else for the paper's."""
    family, hops = family_and_hops(name)
    name = f"{family.name}_{hops}" if hops else family.name
    known = fitted.tasks if fitted else []
    if matching := [task for task in known if name in (task, task.rpartition("_")[0])]:
        return matching
    if kind != "lofit":
        raise TcrError(f"The fit has no training errors of {name}. It has: {', '.join(known)}.")
    if hops := hops or family.paper_hops:
        return [f"{family.name}_{hops}"]
    raise TcrError(f"Give the hop count to train on, as in {name}_5.")
