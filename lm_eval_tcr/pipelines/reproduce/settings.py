"""What a user asks of `tcr reproduce`, filled in from the protocol. It needs no model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.task_settings import BIG_GSM_FILE, MAX_PROBLEMS, read_generation
from lm_eval_tcr.options import Whole
from lm_eval_tcr.pipelines.fit.settings import PAPER_HELD_OUT, FitSettings
from lm_eval_tcr.pipelines.reproduce import protocols
from lm_eval_tcr.pipelines.reproduce.protocols import PROTOCOLS, Protocol
from lm_eval_tcr.pipelines.settings import (
    Minutes,
    Names,
    PromptOptions,
    Seed,
    family_and_hops,
    listed,
)
from lm_eval_tcr.problems.discovery import default_families
from lm_eval_tcr.runs.cells import METHODS
from lm_eval_tcr.storage.work_folders import WorkRecord

NO_PROTOCOL = "none"
_SET_FOR_EACH_CELL = {
    *("pretrained", "mode", "bundle", "heads", "selector", "tau", "combine", "detector"),
    *("corrector", "guided", "seed", "batch_size", "trace", "journal"),
}
_SET_FOR_THE_FIT = {*PromptOptions.names(), "gen_kwargs"}
_LENGTH_LIMITS = ("max_gen_toks", "until")


def _as_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


ProblemCount = Annotated[Whole, Field(ge=1, le=MAX_PROBLEMS)]
Seeds = Annotated[list[Seed], BeforeValidator(lambda given: [*map(_as_number, listed(given))])]
# None stands for `auto`.
BatchSize = Annotated[
    Annotated[Whole, Field(ge=1, le=2**16)] | None,
    BeforeValidator(lambda given: None if given == "auto" else _as_number(given)),
]


class ReproduceSettings(PromptOptions):
    """Make one with `of`, which fills in what the user left to the protocol."""

    one_of_them: ClassVar[str] = "a setting of a reproduction"

    model: str
    protocol: str | None = None
    # A family's name stands for a task whose hop count is still to be searched for.
    tasks: Names = Field(default_factory=list)
    methods: Names = Field(default_factory=list)
    problems: ProblemCount | None = None
    seeds: Seeds = Field(default_factory=list)
    data_seed: Seed = 0
    split: Literal["test", "validation"] = "test"
    guided: bool = False
    sampled: bool | None = None
    batch_size: BatchSize = None
    sweep: bool = True
    trial_problems: ProblemCount = 40
    bundle: str | None = None
    # Of the paper's rule and its ablations. None leaves it to the bundle.
    tau: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    budget: Minutes | None = None
    fit_args: dict[str, Any] = Field(default_factory=dict)
    baselines: bool = False
    baseline_args: dict[str, Any] = Field(default_factory=dict)
    big_gsm: bool = False
    big_gsm_file: Path | None = None
    model_args: dict[str, Any] = Field(default_factory=dict)
    gen_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "ReproduceSettings":
        asked = cls(**options)
        protocol = asked.protocol or protocols.protocol_named_by(asked.model) or NO_PROTOCOL
        asked = asked.model_copy(update={"protocol": protocol})
        paper, bundle, generation = asked.paper, asked.bundle, _generation(asked)
        if bundle is not None and Path(bundle).expanduser().is_dir():
            bundle = str(Path(bundle).expanduser().resolve())
        filled = {
            "tasks": _tasks(asked),
            "seeds": list(dict.fromkeys(asked.seeds or (protocols.SEEDS if paper else [0]))),
            "gen_kwargs": generation,
            "sampled": generation["do_sample"],
            "model_args": (paper.model_args if paper else {}) | asked.model_args,
            "tau": paper.tau if paper and asked.tau is None else asked.tau,
            "bundle": bundle,
        }
        settings = asked.model_copy(update=filled)
        FitSettings.of(settings.fit_options(settings.tasks))  # Refuses bad --fit-args now.
        return settings

    @model_validator(mode="after")
    def _agree(self) -> "ReproduceSettings":
        _check_choice("protocol", self.protocol or NO_PROTOCOL, [*PROTOCOLS, NO_PROTOCOL])
        for method in self.methods:
            _check_choice("methods", method, list(METHODS))
        if taken := _SET_FOR_EACH_CELL & set(self.model_args):
            raise TcrError(
                f"tcr reproduce sets {min(taken)} for each cell. Leave it out of --model-args."
            )
        if taken := _SET_FOR_THE_FIT & set(self.fit_args):
            raise TcrError(f"The fit takes {min(taken)} from the run. Leave it out of --fit-args.")
        if self.bundle is not None and (self.budget or self.fit_args):
            raise TcrError("With --bundle nothing is fitted. Leave --budget and --fit-args out.")
        if self.with_big_gsm and self.split != "test":
            raise TcrError("Big-GSM has only test problems. Leave it out of a validation run.")
        if self.with_big_gsm and self.guided:
            raise TcrError("Big-GSM has no template to guide by. Run it in a separate folder.")
        return self

    def resuming(self, record: WorkRecord) -> "ReproduceSettings":
        """A folder goes on with the layout of demonstrations that it was started with."""
        if self.multiturn is not None:
            return self
        return self.model_copy(update={"multiturn": record.settings.get("multiturn", True)})

    @property
    def paper(self) -> Protocol | None:
        return PROTOCOLS.get(self.protocol or NO_PROTOCOL)

    @property
    def task_heads(self) -> dict[str, str]:
        """By family, where the protocol has one head for each in place of a bundle."""
        return self.paper.heads if self.paper and self.bundle is None else {}

    @property
    def style(self) -> PromptStyle:
        paper = self.paper
        usual = PromptStyle(chat=True, system=paper.system, multiturn=False) if paper else None
        style = self.prompt_style(usual)
        # With no demonstration both layouts give one prompt, which the logs must not tell apart.
        return style if style.demonstrations else replace(style, multiturn=True)

    @property
    def with_big_gsm(self) -> bool:
        return self.big_gsm or self.big_gsm_file is not None

    @property
    def sampling(self) -> dict[str, Any]:
        """The generation settings that are the model's, and not a task's."""
        return {k: v for k, v in self.gen_kwargs.items() if k not in _LENGTH_LIMITS}

    @property
    def thinks(self) -> bool:
        return "think_end_token" in self.model_args

    @property
    def metadata(self) -> dict[str, str | int]:
        file = {BIG_GSM_FILE: str(self.big_gsm_file)} if self.big_gsm_file else {}
        return {"split": self.split, "data_seed": self.data_seed, "reader": "template", **file}

    def fit_options(self, tasks: list[str]) -> dict[str, Any]:
        """The paper's preset is fitted on its five families, whichever tasks are measured."""
        paper = self.paper
        # A fit that samples its errors does so even where the cells are greedy.
        sampling = {name: value for name, value in self.sampling.items() if name != "do_sample"}
        options: dict[str, Any] = {"tasks": tasks, "gen_kwargs": sampling}
        if paper:
            fitted = [name for name in paper.hops if name not in PAPER_HELD_OUT]
            options |= {
                "preset": "paper",
                "tasks": [f"{name}_{paper.hops[name]}" for name in fitted],
                "heads": paper.candidates,
                "gen_kwargs": paper.sampling | sampling,
            }
        options |= {"budget": self.budget} | vars(self.style) | self.fit_args
        if (budget := self.gen_kwargs.get("max_gen_toks")) and FitSettings.of(options).samples:
            options.setdefault("max_new_tokens", budget)
        return options

    def departures(self) -> list[str]:
        """What was asked for that is not the paper's protocol."""
        if not self.paper:
            return []
        usual = self.of({"model": self.model, "protocol": self.protocol})._conditions()
        conditions = self._conditions().items()
        return [f"{name}={value!r}" for name, value in conditions if value != usual.get(name)]

    def _conditions(self) -> dict[str, object]:
        """All that can depart from a protocol."""
        style = self.style
        return {
            "guided": self.guided,
            "split": self.split,
            "chat": style.chat,
            "system": style.system,
            "demonstrations": style.demonstrations,
            "tau": self.tau,
            "generation": self.gen_kwargs,
            **self.model_dump(include={"seeds", "bundle", "budget", "fit_args", "baseline_args"}),
            "multiturn": bool(style.chat and style.demonstrations and style.multiturn),
            **self.model_args,
            "problems": self.problems or protocols.PROBLEMS,
        }


def _check_choice(name: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise TcrError(f"{name}={value!r} is unknown. Choose from: {', '.join(choices)}.")


def _tasks(asked: ReproduceSettings) -> list[str]:
    paper, heads = asked.paper, asked.task_heads
    if heads and (asked.with_big_gsm or asked.baselines):
        raise TcrError("Big-GSM and the baselines need a selector. Give --bundle.")
    paper_hops, tasks = paper.hops if paper else {}, []
    for name in asked.tasks or paper_hops or default_families():
        family, hops = family_and_hops(name)
        if heads and family.name not in heads:
            raise TcrError(
                f"The paper has a head of this model only for {', '.join(heads)}. "
                f"Leave {name} out, or give --bundle."
            )
        hops = hops or paper_hops.get(family.name)
        tasks.append(f"{family.name}_{hops}" if hops else family.name)
    return list(dict.fromkeys(tasks))


def _generation(asked: ReproduceSettings) -> dict[str, Any]:
    paper, given = asked.paper, read_generation(asked.gen_kwargs)
    implied = given.get("do_sample", given["temperature"] > 0 if "temperature" in given else None)
    wishes = {asked.sampled, implied} - {None}
    if len(wishes) > 1:
        raise TcrError("--gen-kwargs and --sampled/--greedy disagree on sampling. Keep one.")
    samples = wishes.pop() if wishes else paper is not None
    usual = paper.generation | (paper.sampling if samples else {}) if paper else {}
    return usual | given | {"do_sample": samples}
