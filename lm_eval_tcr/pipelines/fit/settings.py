"""What a user asks of `tcr fit`, and what follows from it. Neither needs a model."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Whole
from lm_eval_tcr.pipelines.settings import (
    AnyPath,
    Count,
    Minutes,
    Names,
    PromptOptions,
    ScanKind,
    Seed,
    family_and_hops,
)
from lm_eval_tcr.problems import Problem, get_family
from lm_eval_tcr.problems.discovery import default_families
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.runs.reading import read_responses
from lm_eval_tcr.storage.records import BadRow
from lm_eval_tcr.storage.sites import Site, Trajectory

STAGES = ("collect", "locate", "cover", "label", "train", "scale", "focus", "abstain", "calibrate")
DEFAULT_BUDGET = 60.0
# Problems a task, when focus is added to a bundle.
DEFAULT_FOCUS = 60
PAPER_FITTED = ["parity_nl", "mdm", "llc", "clf", "moas"]
PAPER_HELD_OUT = ["objc", "nums"]
NO_TASK = "none"
ONLY_ADDS = "With `bundle`, a fit only adds focus or an abstaining selector"
_PAPER_PRESET = {"problems": 20_000, "source": "sampled", "scan": "exact", "selector": "lora+probe"}
_FOR_A_BUNDLE = {
    "bundle",
    "tasks",
    "focus",
    "focus_tasks",
    "abstaining",
    "seed",
    *PromptOptions.names(),
}
_LENGTH_LIMITS = {"stop", "until", "max_new_tokens", "max_gen_toks"}


class FitSettings(PromptOptions):
    one_of_them: ClassVar[str] = "a setting of a fit"

    tasks: Names = Field(default_factory=list)
    preset: Literal["paper"] | None = None
    # Tasks that only test the selector, or `none`. Empty leaves them to the preset.
    hold_out: Names = Field(default_factory=list)
    # One of these two sizes the work, and the other is None.
    budget: Minutes | None = None
    problems: Count | None = None
    # None if all errors come from `run`.
    source: Literal["gold", "sampled", "both"] | None = "gold"
    run: AnyPath | None = None
    scan: ScanKind = "screened"
    heads: Annotated[Whole, Field(ge=1, le=64)] = 8
    selector: Literal["probe", "lora", "probe+lora", "lora+probe"] = "probe"
    backbone: Annotated[str, BeforeValidator(str)] = "Qwen/Qwen2.5-0.5B-Instruct"
    loss: Literal["softmax", "bce", "bpr", "zlpr"] = "softmax"
    seed: Seed = 0
    gen_kwargs: dict[str, Any] = Field(default_factory=dict)
    # Problems a family that train the heads' scales. None leaves their number to the plan.
    scales: Annotated[Whole, Field(ge=0, le=10**5)] | None = None
    scale_tasks: Names = Field(default_factory=list)
    max_new_tokens: Count | None = None
    # As `scales`, but for each of the tasks, whose hop counts are the longest to train on.
    focus: Annotated[Whole, Field(ge=0, le=10**5)] | None = None
    focus_tasks: Names = Field(default_factory=list)
    # Problems a task that train the selector of `combine=abstaining`.
    abstaining: Count | None = None
    # A bundle to add focus or that selector to, in place of all other stages.
    bundle: Annotated[str, BeforeValidator(str)] | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "FitSettings":
        """An option that is left out, or None, takes the preset's value or else its default."""
        given = cls.without_nones(options)
        if "bundle" in given:
            return cls._for_a_bundle(given)
        defaults = dict(_PAPER_PRESET) if "preset" in given else {}
        if "run" in given:
            defaults["source"] = None
        if "budget" in given:
            defaults["problems"] = None
        elif "problems" not in defaults | given:
            defaults["budget"] = DEFAULT_BUDGET
        settings = cls(**defaults | given)
        settings._check()
        has_scales_by_default = settings.source in ("gold", "both") and not settings.preset
        unwanted = {}
        if not (settings.scale_tasks or has_scales_by_default):
            unwanted["scales"] = settings.scales or 0
        if not (settings.focus_tasks or (has_scales_by_default and settings.scales != 0)):
            unwanted["focus"] = settings.focus or 0
        return settings.model_copy(update=unwanted)

    @classmethod
    def _for_a_bundle(cls, given: dict[str, Any]) -> "FitSettings":
        wants_focus = "abstaining" not in given or given.get("focus_tasks")
        settings = cls(**{"focus": DEFAULT_FOCUS if wants_focus else 0} | given)
        if unused := set(settings.model_dump(exclude_defaults=True)) - _FOR_A_BUNDLE:
            raise TcrError(f"{ONLY_ADDS}. Leave `{min(unused)}` out.")
        if not (settings.focus or settings.abstaining):
            raise TcrError(f"{ONLY_ADDS}, so focus can't be 0.")
        if settings.abstaining and not all(settings.hops.values()):
            raise TcrError("With `bundle`, abstaining needs tasks with hop counts, as in objc_6.")
        settings._check()
        return settings

    @cached_property
    def hops(self) -> dict[str, list[int]]:
        """By family, the held-out ones included. An empty list leaves them to the hop search."""
        hops = self._fitted | self._held_out_hops
        if not self.preset:
            return hops
        return {name: counts or _paper_hops(name) for name, counts in hops.items()}

    @property
    def held_out(self) -> list[str]:
        return list(self._held_out_hops)

    @property
    def scale_hops(self) -> dict[str, list[int]]:
        return _hops_by_family(self.scale_tasks)

    @property
    def focus_hops(self) -> dict[str, list[int]]:
        return _hops_by_family(self.focus_tasks)

    @property
    def selectors(self) -> list[str]:
        return self.selector.split("+")

    @property
    def samples(self) -> bool:
        return self.source in ("sampled", "both")

    def learns_from(self, trajectory: Trajectory) -> bool:
        """A fit on sampled responses has gold solutions only to calibrate `tau`."""
        return self.source != "sampled" or trajectory.source == "sampled"

    def learns(self, site: Site, key_types: list[int]) -> bool:
        """Whether it is an error to train on. The paper takes only those of the key types."""
        return site.needs_repair and (not self.preset or site.type in key_types)

    def identity(self) -> dict[str, Any]:
        """The settings that the sites and labels depend on, which a folder can't change.

        What is trained is stored under the name of its selector, loss or scales, so those can.
        """
        names = {"tasks", "preset", "budget", "problems", "source", "scan", "heads", "seed"}
        # Focus is stored under the versions of its own families.
        names_in_use = {} if self.bundle else self.hops
        return {
            **self.model_dump(include=names),
            **self.prompt_style().to_json(),
            **self.model_dump(
                include={"gen_kwargs", "max_new_tokens", "bundle"}, exclude_none=True
            ),
            **({"hold_out": self.hold_out} if self.hold_out else {}),
            "task versions": {name: get_family(name).version for name in names_in_use},
        }

    def run_responses(self) -> Iterator[tuple[Problem, str]]:
        """Those of the training and validation splits, in the named tasks if any are named."""
        named = _hops_by_family(self.tasks)
        for row in read_responses(self.run) if self.run else ():
            if isinstance(row, BadRow):
                raise TcrError(f"{row}. Correct that row, or remove it.")
            family = row.task.family
            # A test problem in other words could pass for one of the training split.
            problem = family.read(row.question, exact=True) if family else None
            if problem is None or split_of(problem.question) not in ("train", "validation"):
                continue
            hops = named.get(problem.family.name, None if named else [])
            if hops is not None and (not hops or problem.hops in hops):
                yield problem, row.text

    @cached_property
    def _fitted(self) -> dict[str, list[int]]:
        tasks = self._tasks_with_run() if self.run else self.tasks
        usual = PAPER_FITTED if self.preset else default_families()
        held_out = self._held_out_hops if self.hold_out else {}
        return _hops_by_family(tasks or [name for name in usual if name not in held_out])

    @cached_property
    def _held_out_hops(self) -> dict[str, list[int]]:
        if self.hold_out:
            return _hops_by_family([] if self.hold_out == [NO_TASK] else self.hold_out)
        return {name: [] for name in PAPER_HELD_OUT if self.preset and name not in self._fitted}

    def _tasks_with_run(self) -> list[str]:
        """The run's tasks, and those that are named if there is another source of errors too."""
        in_run = list(dict.fromkeys(problem.task for problem, _ in self.run_responses()))
        if not in_run:
            raise TcrError(
                f"{self.run} has no response to a training or validation problem of these tasks, "
                "and a fit never sees the test split. Make a run with --metadata split=train."
            )
        if self.source:
            return list(dict.fromkeys(in_run + self.tasks))
        if absent := set(_hops_by_family(self.tasks)) - set(_hops_by_family(in_run)):
            raise TcrError(
                f"{self.run} has no training response for {min(absent)}. "
                "Leave it out of --tasks, or add --source gold."
            )
        return in_run

    def _check(self) -> None:
        if self.budget and self.problems:
            raise TcrError("budget and problems both size the work. Give one of them.")
        if limits := _LENGTH_LIMITS & set(self.gen_kwargs):
            raise TcrError(
                f"A fit uses each task's own limits. Leave `{min(limits)}` out; --max-new-tokens "
                "gives sampled responses more room."
            )
        if self.max_new_tokens and not self.samples:
            raise TcrError("max_new_tokens is for sampled responses. Add --source sampled.")
        if self.hold_out and (both := set(self.held_out) & {*self._fitted, *self.focus_hops}):
            raise TcrError(f"{min(both)} can't be both fitted and held out. Leave it out of one.")
        if self.scale_tasks and self.scales == 0:
            raise TcrError("scales=0 trains no scales. Leave it out, or leave out scale_tasks.")
        if self.focus_tasks and self.focus == 0:
            raise TcrError("focus=0 trains no focus. Leave it out, or leave out focus_tasks.")
        for name in self.focus_hops:
            if not stepwise_lists(get_family(name)):
                raise TcrError(
                    f"Focus can't act in {name}, since its step k doesn't use item k of a list in "
                    "the question. Leave it out of focus_tasks."
                )
        if without_hops := [name for name, hops in self.scale_hops.items() if not hops]:
            raise TcrError(f"scale_tasks needs hop counts, as in {without_hops[0]}_6.")
        if unjudged := set(self.scale_hops) - set(self._fitted):
            raise TcrError(
                f"scale_tasks has {min(unjudged)}, and the fit has no problems of it to judge the "
                "scales on. Add it to the tasks."
            )


def _hops_by_family(tasks: list[str]) -> dict[str, list[int]]:
    """An empty list stands for hop counts that are still to be found."""
    hops: dict[str, list[int]] = {}
    for family, count in map(family_and_hops, tasks):
        hops.setdefault(family.name, []).extend([count] if count else [])
    return hops


def _paper_hops(family: str) -> list[int]:
    hops = get_family(family).paper_hops
    return [hops] if hops else []
