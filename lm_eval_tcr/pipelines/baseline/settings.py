"""What a user asks of `tcr baseline`, checked before any model is loaded."""

from dataclasses import dataclass, fields, replace
from typing import Any

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import setting_checks as checks
from lm_eval_tcr.pipelines.baseline.data import FitFolder
from lm_eval_tcr.problems import families, get_family, parse_task

_OF_THE_SELECTOR = {"epochs": 3, "batch_size": 16, "rate": 1e-4}
DEFAULTS: dict[str, dict[str, Any]] = {
    "lofit": {"problems": 300, "epochs": 5, "batch_size": 8, "rate": 0.01}
    | {"scale_rate": 0.005, "l1": 0.001},
    "exp1": _OF_THE_SELECTOR,
    "exp3": _OF_THE_SELECTOR,
}
_ONLY_FOR_LOFIT = ("heads", "scale_rate", "l1")
_OF_THE_PROMPT = [own.name for own in fields(PromptStyle)]
_LEAST = {"problems": 1, "epochs": 1, "batch_size": 1, "heads": 1, "seed": 0, "demonstrations": 0}
_MOST = 10**6


@dataclass
class BaselineSettings:
    """None stands for "the fit's, else the kind's default"."""

    kind: str
    tasks: Any = ()
    fit: Any = None
    problems: Any = None
    epochs: Any = None
    batch_size: Any = None
    rate: Any = None
    heads: Any = None
    scale_rate: Any = None
    l1: Any = None
    seed: int = 0
    chat: bool | None = None
    system: str | None = None
    demonstrations: int | None = None
    chat_template_args: dict[str, Any] | None = None
    multiturn: bool | None = None

    @classmethod
    def of(cls, kind: str, options: dict[str, Any]) -> "BaselineSettings":
        names = [own.name for own in fields(cls)[1:]]
        for name in options:
            if name not in names:
                raise TcrError(f"A baseline has no `{name}`. Choose from: {', '.join(names)}.")
        return cls(kind, **options)

    def __post_init__(self) -> None:
        self._check()
        for name, value in DEFAULTS[self.kind].items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        self.fitted = None if self.fit is None else FitFolder(self.fit)
        self.style = self._style()
        named = checks.listed(self.tasks or ())
        chosen = [task for name in named for task in self._tasks_of(name)]
        self.tasks = list(dict.fromkeys(chosen or (self.fitted.tasks if self.fitted else ())))
        if not self.tasks:
            raise TcrError("lofit needs problems to train on, as in --tasks objc_10.")

    def of_the_training(self) -> dict[str, Any]:
        """With the prompt format, and without what this kind has no use for."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        own |= {"multiturn": None} | self.style.to_json()
        return {name: value for name, value in own.items() if name != "fit" and value is not None}

    def _check(self) -> None:
        if self.kind == "exp2":
            raise TcrError(
                "Exp2 is the probe that `tcr fit` trains. Load its bundle with "
                "selector=probe,combine=majority."
            )
        if self.kind not in DEFAULTS:
            raise TcrError(f"{self.kind!r} is no baseline. Choose from: {', '.join(DEFAULTS)}.")
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in (given | {"seed": self.seed}).items():
            if name in _ONLY_FOR_LOFIT and self.kind != "lofit":
                raise TcrError(f"{name} is a setting of lofit. Leave it out for {self.kind}.")
            if name in _LEAST:
                checks.check_whole(name, value, _LEAST[name], _MOST)
            if name in ("rate", "scale_rate", "l1"):
                within = type(value) in (int, float) and 0 <= value <= 1
                if not within or (value == 0 and name != "l1"):
                    least = "from 0" if name == "l1" else "above 0"
                    raise TcrError(f"{name}={value!r} must be a number {least}, up to 1.")
        if self.kind != "lofit" and self.fit is None:
            raise TcrError(
                f"{self.kind} trains on the errors that `tcr fit` found. Give its folder as --fit."
            )

    def _style(self) -> PromptStyle:
        given = {name: vars(self)[name] for name in _OF_THE_PROMPT if vars(self)[name] is not None}
        if self.fitted is None:
            return PromptStyle(**given)
        style = self.fitted.style
        for name, value in given.items():
            if replace(style, **{name: value}).to_json() != style.to_json():
                raise TcrError(
                    f"The fit in {self.fit} has {name}={getattr(style, name)!r:.60}, not "
                    f"{value!r:.60}. Leave that option out, and the fit's is used."
                )
        return style

    def _tasks_of(self, name: str) -> list[str]:
        """A family stands for the fit's hop counts, else for the paper's."""
        is_family = name in families()
        if not is_family:
            family, hops = parse_task(name)
            name = f"{family.name}_{hops}"
        known = self.fitted.tasks if self.fitted else []
        if found := [task for task in known if name in (task, task.rpartition("_")[0])]:
            return found
        if self.kind != "lofit":
            raise TcrError(f"The fit has no training errors of {name}. It has: {', '.join(known)}.")
        if not is_family:
            return [name]
        if paper_hops := get_family(name).paper_hops:
            return [f"{name}_{paper_hops}"]
        raise TcrError(f"Give the hop count to train on, as in {name}_5.")
