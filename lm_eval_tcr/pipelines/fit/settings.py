"""What a user asks of `tcr fit`, and what follows from it. Neither needs a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Whole
from lm_eval_tcr.pipelines.settings import (
    Count,
    Minutes,
    Names,
    PromptOptions,
    ScanKind,
    Seed,
    hops_by_family,
)
from lm_eval_tcr.problems import Problem, families, get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runs.reading import read_responses
from lm_eval_tcr.storage.records import BadRow

STAGES = ("collect", "locate", "cover", "label", "train", "scale", "calibrate")
DEFAULT_BACKBONE = "Qwen/Qwen2.5-0.5B-Instruct"
DEFAULT_BUDGET = 60.0
_LENGTH_LIMITS = {"stop", "until", "max_new_tokens", "max_gen_toks"}


@dataclass(frozen=True)
class Preset:
    """The values of options that were left out. With no `fitted` families, all are fitted."""

    fitted: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    problems: int | None = None
    source: str = "gold"
    scan: ScanKind = "screened"
    selector: str = "probe"


PAPER_PRESET = Preset(
    fitted=("parity_nl", "mdm", "llc", "clf", "moas"),
    held_out=("objc", "nums"),
    problems=20_000,
    source="sampled",
    scan="exact",
    selector="lora+probe",
)


class FitOptions(PromptOptions):
    """What the user gave. `FitSettings` fills in each None."""

    one_of_them: ClassVar[str] = "a setting of a fit"

    tasks: Names = Field(default_factory=list)
    preset: Literal["paper"] | None = None
    budget: Minutes | None = None
    problems: Count | None = None
    source: Literal["gold", "sampled", "both"] | None = None
    run: Path | None = None
    scan: ScanKind | None = None
    heads: Annotated[Whole, Field(ge=1, le=64)] = 8
    selector: Literal["probe", "lora", "probe+lora", "lora+probe"] | None = None
    backbone: Annotated[str, BeforeValidator(str)] = DEFAULT_BACKBONE
    loss: Literal["softmax", "bce", "bpr", "zlpr"] = "softmax"
    seed: Seed = 0
    gen_kwargs: dict[str, Any] = Field(default_factory=dict)
    scales: Annotated[Whole, Field(ge=0, le=10**5)] | None = None
    scale_tasks: Names = Field(default_factory=list)
    max_new_tokens: Count | None = None

    @model_validator(mode="after")
    def _agree(self) -> "FitOptions":
        if self.budget and self.problems:
            raise TcrError("budget and problems both size the work. Give one of them.")
        if limits := _LENGTH_LIMITS & set(self.gen_kwargs):
            raise TcrError(
                f"A fit uses each task's own limits. Leave `{min(limits)}` out; --max-new-tokens "
                "gives sampled responses more room."
            )
        if self.scale_tasks and self.scales == 0:
            raise TcrError("scales=0 trains no scales. Leave it out, or leave out scale_tasks.")
        return self


@dataclass(frozen=True)
class FitSettings:
    """The options that a preset can fill in, and the tasks. All others are read from `asked`."""

    asked: FitOptions
    # None if all errors come from `asked.run`.
    source: str | None
    scan: ScanKind
    selector: str
    # One of these two sizes the work, and the other is None.
    budget: float | None
    problems: int | None
    # Problems a family that train the heads' scales. None leaves their number to the plan.
    scales: int | None
    # By family, the held-out ones included. An empty list leaves them to the hop search.
    hops: dict[str, list[int]]
    held_out: list[str]
    scale_hops: dict[str, list[int]]

    @classmethod
    def of(cls, options: dict[str, Any]) -> "FitSettings":
        asked = FitOptions(**options)
        preset = PAPER_PRESET if asked.preset else Preset()
        source = asked.source if asked.run else asked.source or preset.source
        problems = None if asked.budget else asked.problems or preset.problems
        wants_scales = asked.scale_tasks or (source in ("gold", "both") and not asked.preset)
        tasks = _tasks_with_run(asked) if asked.run else asked.tasks
        fitted = hops_by_family(tasks or preset.fitted or families())
        held_out = [name for name in preset.held_out if name not in fitted]
        hops: dict[str, list[int]] = fitted | {name: [] for name in held_out}
        if asked.preset:
            hops = {name: counts or _paper_hops(name) for name, counts in hops.items()}
        settings = cls(
            asked=asked,
            source=source,
            scan=asked.scan or preset.scan,
            selector=asked.selector or preset.selector,
            budget=None if problems else asked.budget or DEFAULT_BUDGET,
            problems=problems,
            scales=asked.scales if wants_scales else asked.scales or 0,
            hops=hops,
            held_out=held_out,
            scale_hops=_scale_hops(asked, fitted),
        )
        if asked.max_new_tokens and not settings.samples:
            raise TcrError("max_new_tokens is for sampled responses. Add --source sampled.")
        return settings

    @property
    def selectors(self) -> list[str]:
        return self.selector.split("+")

    @property
    def samples(self) -> bool:
        return self.source in ("sampled", "both")

    def identity(self) -> dict[str, Any]:
        """The settings that the sites and labels depend on, which a folder can't change.

        What is trained is stored under the name of its selector, loss or scales, so those can.
        """
        asked = self.asked
        return {
            "tasks": asked.tasks,
            "preset": asked.preset,
            "budget": self.budget,
            "problems": self.problems,
            "source": self.source,
            "scan": self.scan,
            "heads": asked.heads,
            "seed": asked.seed,
            **asked.prompt_style().to_json(),
            "gen_kwargs": asked.gen_kwargs,
            **asked.model_dump(include={"max_new_tokens"}, exclude_none=True),
            "task versions": {name: get_family(name).version for name in self.hops},
        }


def run_responses(asked: FitOptions) -> Iterator[tuple[Problem, str]]:
    """Those of the training and validation splits, in the named tasks if any are named."""
    named = hops_by_family(asked.tasks)
    for row in read_responses(asked.run) if asked.run else ():
        if isinstance(row, BadRow):
            raise TcrError(f"{row}. Correct that row, or remove it.")
        family = row.task.family
        problem = family.read(row.question) if family else None
        if problem is None or split_of(problem.question) not in ("train", "validation"):
            continue
        hops = named.get(problem.family.name, None if named else [])
        if hops is not None and (not hops or problem.hops in hops):
            yield problem, row.text


def _tasks_with_run(asked: FitOptions) -> list[str]:
    """The run's tasks, and those that are named if there is another source of errors too."""
    in_run = list(dict.fromkeys(problem.task for problem, _ in run_responses(asked)))
    if not in_run:
        raise TcrError(
            f"{asked.run} has no response to a training or validation problem of these tasks, and "
            "a fit never sees the test split. Make a run with --metadata split=train."
        )
    if asked.source:
        return list(dict.fromkeys(in_run + asked.tasks))
    if absent := set(hops_by_family(asked.tasks)) - set(hops_by_family(in_run)):
        raise TcrError(
            f"{asked.run} has no training response for {min(absent)}. "
            "Leave it out of --tasks, or add --source gold."
        )
    return in_run


def _paper_hops(family: str) -> list[int]:
    hops = get_family(family).paper_hops
    return [hops] if hops else []


def _scale_hops(asked: FitOptions, fitted: dict[str, list[int]]) -> dict[str, list[int]]:
    scale_hops = hops_by_family(asked.scale_tasks)
    for name, hops in scale_hops.items():
        if not hops:
            raise TcrError(f"scale_tasks needs hop counts, as in {name}_6.")
        if name not in fitted:
            raise TcrError(
                f"scale_tasks has {name}, and the fit has no problems of it to judge the scales "
                "on. Add it to the tasks."
            )
    return scale_hops
