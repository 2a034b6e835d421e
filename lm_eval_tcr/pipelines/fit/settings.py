"""What a user asks of `tcr fit`, checked before any model is loaded."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import setting_checks as checks
from lm_eval_tcr.problems import Problem, families, get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runs.reading import read_responses
from lm_eval_tcr.storage.records import BadRow

STAGES = ("collect", "locate", "cover", "label", "train", "scale", "calibrate")
DEFAULT_BACKBONE = "Qwen/Qwen2.5-0.5B-Instruct"
DEFAULT_BUDGET = 60.0
_CHOICES = {
    "preset": ("paper",),
    "source": ("gold", "sampled", "both"),
    "scan": checks.SCANS,
    "selector": ("probe", "lora", "probe+lora", "lora+probe"),
    "loss": ("softmax", "bce", "bpr", "zlpr"),
}
# What is trained is stored under these, so that they may change while the labels stay.
_OF_TRAINING = ("selector", "backbone", "loss", "scales", "scale_tasks")
_RANGES = {
    "problems": (1, 10**6),
    "heads": (1, 64),
    "scales": (0, 10**5),
    "max_new_tokens": (1, 10**6),
    "seed": checks.SEEDS,
    "demonstrations": checks.DEMONSTRATIONS,
}


@dataclass
class FitSettings:
    """None stands for "the preset's, else the default"."""

    tasks: Any = ()
    preset: str | None = None
    budget: float | None = None
    problems: int | None = None
    source: str | None = None
    run: Any = None
    scan: str | None = None
    heads: int = 8
    selector: str | None = None
    backbone: str = DEFAULT_BACKBONE
    loss: str = "softmax"
    seed: int = 0
    chat: bool = False
    system: str = ""
    demonstrations: int = 2
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    scales: int | None = None
    scale_tasks: Any = ()
    multiturn: bool = True
    max_new_tokens: int | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "FitSettings":
        return checks.settings_of(cls, arguments, "a fit")

    def __post_init__(self) -> None:
        self._check()
        paper = Path(__file__).with_name("paper_preset.json")
        preset = json.loads(paper.read_bytes()) if self.preset else {}
        self.backbone = str(self.backbone)
        if limits := {"stop", "until", "max_new_tokens", "max_gen_toks"} & set(self.gen_kwargs):
            raise TcrError(
                f"A fit uses each task's own limits. Leave `{min(limits)}` out; --max-new-tokens "
                "gives sampled responses more room."
            )
        self.scan = self.scan or preset.get("scan", "screened")
        self.selector = self.selector or preset.get("selector", "probe")
        if self.run is None:
            self.source = self.source or preset.get("source", "gold")
        if self.max_new_tokens and not self.samples:
            raise TcrError("max_new_tokens is for sampled responses. Add --source sampled.")
        if self.budget is None:
            self.problems = self.problems or preset.get("problems")
            self.budget = None if self.problems else DEFAULT_BUDGET
        self.scale_hops = _hops_by_family(checks.listed(self.scale_tasks))
        if vague := [name for name, hops in self.scale_hops.items() if not hops]:
            raise TcrError(f"scale_tasks needs hop counts, as in {vague[0]}_6.")
        if self.scale_hops and self.scales == 0:
            raise TcrError("scales=0 trains no scales. Leave it out, or leave out scale_tasks.")
        wanted = self.scale_hops or (self.source in ("gold", "both") and not self.preset)
        if self.scales is None and not wanted:
            self.scales = 0
        named = self.tasks = checks.listed(self.tasks)
        if self.run is not None:
            of_run = list(dict.fromkeys(problem.task for problem, _ in self.run_responses()))
            if not of_run:
                raise TcrError(
                    f"{self.run} has no response to a training or validation problem of these "
                    "tasks, and a fit never sees the test split. Make a run with "
                    "--metadata split=train."
                )
            absent = set(_hops_by_family(named)) - set(_hops_by_family(of_run))
            if absent and not self.source:
                raise TcrError(
                    f"{self.run} has no training response for {min(absent)}. "
                    "Leave it out of --tasks, or add --source gold."
                )
            named = list(dict.fromkeys(of_run + named)) if self.source else of_run
        self.hops = _hops_by_family(named or preset.get("fitted") or list(families()))
        if unjudged := set(self.scale_hops) - set(self.hops):
            raise TcrError(
                f"scale_tasks has {min(unjudged)}, and the fit has no problems of it to judge the "
                "scales on. Add it to the tasks."
            )
        self.held_out = [name for name in preset.get("held_out", ()) if name not in self.hops]
        self.hops |= {name: [] for name in self.held_out}
        for name, hops in self.hops.items() if preset else ():
            if not hops and (paper_hops := get_family(name).paper_hops):
                hops.append(paper_hops)

    @property
    def selectors(self) -> list[str]:
        return str(self.selector).split("+")

    @property
    def samples(self) -> bool:
        return self.source in ("sampled", "both")

    def of_the_data(self) -> dict[str, Any]:
        """All that the sites and labels depend on, the model and the run's content aside."""
        apart = (*_OF_TRAINING, "run", "multiturn", "max_new_tokens")
        own = {k: v for k, v in asdict(self).items() if k not in apart}
        own |= PromptStyle.of(self).to_json()
        own |= {"max_new_tokens": self.max_new_tokens} if self.max_new_tokens else {}
        return own | {"task versions": {name: get_family(name).version for name in self.hops}}

    def run_responses(self) -> Iterator[tuple[Problem, str]]:
        """Those of the training and validation splits, in the named tasks if any are named."""
        named = _hops_by_family(self.tasks)
        for row in read_responses(Path(self.run)) if self.run is not None else ():
            if isinstance(row, BadRow):
                raise TcrError(f"{row}. Correct that row, or remove it.")
            family = row.task.family
            problem = family.read(row.question) if family else None
            if problem is None or split_of(problem.question) not in ("train", "validation"):
                continue
            hops = named.get(problem.family.name, None if named else [])
            if hops is not None and problem.hops in (hops or [problem.hops]):
                yield problem, row.text

    def _check(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) != getattr(FitSettings, name):
                checks.check_choice(name, value, choices)
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not getattr(FitSettings, name):
                checks.check_whole(name, value, *limits)
        if self.budget is not None:
            checks.check_budget(self.budget)
            if self.problems is not None:
                raise TcrError("budget and problems both size the work. Give one of them.")


def _hops_by_family(tasks: list[str]) -> dict[str, list[int]]:
    """An empty list stands for hop counts that are still to be found."""
    hops: dict[str, list[int]] = {}
    for family, count in map(checks.family_and_hops, tasks):
        hops.setdefault(family.name, []).extend([count] if count else [])
    return hops
