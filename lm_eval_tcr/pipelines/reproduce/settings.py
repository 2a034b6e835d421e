"""What a user asks of `tcr reproduce`, checked and filled in before any model is loaded."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.task_settings import BIG_GSM_FILE, MAX_PROBLEMS, read_generation
from lm_eval_tcr.pipelines import setting_checks as checks
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.reproduce import protocols
from lm_eval_tcr.problems import families
from lm_eval_tcr.runs.cells import METHODS

NO_PROTOCOL = "none"
TRIAL_PROBLEMS = 40
_SET_FOR_EACH_CELL = (
    *("pretrained", "mode", "bundle", "heads", "selector", "tau", "combine", "detector"),
    *("corrector", "guided", "seed", "batch_size", "trace", "journal"),
)
_OF_THE_PROMPT = ("chat", "system", "demonstrations", "multiturn")
_SET_FOR_THE_FIT = (*_OF_THE_PROMPT, "chat_template_args", "gen_kwargs")
_OF_TASKS = ("max_gen_toks", "until")


@dataclass
class ReproduceSettings:
    """None, or an empty list, stands for "the protocol's, else the default"."""

    model: str
    protocol: str | None = None
    tasks: Any = ()
    methods: Any = ()
    problems: int | None = None
    seeds: Any = ()
    data_seed: int = 0
    split: str = "test"
    guided: bool = False
    sampled: bool | None = None
    batch_size: Any = "auto"
    sweep: bool = True
    trial_problems: int = TRIAL_PROBLEMS
    bundle: str | None = None
    tau: float | None = None
    budget: float | None = None
    fit_args: dict[str, Any] = field(default_factory=dict)
    baselines: bool = False
    baseline_args: dict[str, Any] = field(default_factory=dict)
    big_gsm: bool = False
    big_gsm_file: Any = None
    chat: bool | None = None
    system: str | None = None
    demonstrations: int = 2
    model_args: dict[str, Any] = field(default_factory=dict)
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    multiturn: bool | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "ReproduceSettings":
        return checks.settings_of(cls, arguments, "a reproduction")

    def __post_init__(self) -> None:
        self.protocol = self.protocol or protocols.protocol_named_by(self.model) or NO_PROTOCOL
        checks.check_choice("protocol", self.protocol, [*protocols.PROTOCOLS, NO_PROTOCOL])
        self.paper = paper = protocols.PROTOCOLS.get(self.protocol)
        self.methods = checks.listed(self.methods)
        seeds = checks.listed(self.seeds) or checks.listed(protocols.SEEDS if paper else 0)
        self.seeds = list(dict.fromkeys(map(_number, seeds)))
        self.batch_size = _number(self.batch_size)
        self.big_gsm = self.big_gsm or self.big_gsm_file is not None
        self.chat = bool(paper) if self.chat is None else self.chat
        self.system = (paper.system if paper else "") if self.system is None else self.system
        self._turns_are_given = self.multiturn is not None
        self.multiturn = not paper if self.multiturn is None else self.multiturn
        # With no demonstration both layouts give one prompt, which the logs must not tell apart.
        self.multiturn = self.multiturn or not self.demonstrations
        self._check()
        self.model_args = (paper.model_args if paper else {}) | self.model_args
        self.tau = paper.tau if paper and self.tau is None else self.tau
        self.generation = self._generation()
        self.tasks = self._tasks()
        if self.bundle is not None and Path(self.bundle).expanduser().is_dir():
            self.bundle = str(Path(self.bundle).expanduser().resolve())
        FitSettings.of(self.of_the_fit(self.tasks))

    def keep_turns_of(self, stored: dict[str, Any]) -> None:
        """A folder goes on with the demonstrations' layout that it was started with."""
        if not self._turns_are_given:
            self.multiturn = stored.get("multiturn", True)

    @property
    def task_heads(self) -> dict[str, str]:
        return self.paper.heads if self.paper and self.bundle is None else {}

    @property
    def metadata(self) -> dict[str, Any]:
        file = {} if self.big_gsm_file is None else {BIG_GSM_FILE: str(self.big_gsm_file)}
        return {"split": self.split, "data_seed": self.data_seed} | file

    @property
    def sampling(self) -> dict[str, Any]:
        """The generation settings that are the model's, and not a task's."""
        return {name: value for name, value in self.generation.items() if name not in _OF_TASKS}

    def of_the_fit(self, tasks: list[str]) -> dict[str, Any]:
        """The paper's preset is fitted on its own five families, whichever are measured."""
        own: dict[str, Any] = {"tasks": tasks, "budget": self.budget}
        if self.paper:
            fitted = FitSettings.of({"preset": "paper"})
            hops = {k: v for k, v in self.paper.hops.items() if k not in fitted.held_out}
            own |= {"preset": "paper", "tasks": [f"{name}_{n}" for name, n in hops.items()]}
            own["heads"] = self.paper.candidates
        # A fit that samples its errors does so even where the cells are greedy.
        sampling = {name: value for name, value in self.sampling.items() if name != "do_sample"}
        own["gen_kwargs"] = (self.paper.sampling if self.paper else {}) | sampling
        prompt = {name: getattr(self, name) for name in _OF_THE_PROMPT}
        own |= prompt | self.fit_args
        if (budget := self.generation.get("max_gen_toks")) and FitSettings.of(own).samples:
            own.setdefault("max_new_tokens", budget)
        return own

    def departures(self) -> list[str]:
        """What was asked for that is not the protocol."""
        if not self.paper:
            return []
        usual = ReproduceSettings(self.model, self.protocol)
        names: tuple[str, ...] = (
            "guided",
            "split",
            "chat",
            "system",
            "demonstrations",
            "tau",
            "generation",
        )
        names += ("seeds", "bundle", "budget", "fit_args", "baseline_args")
        names += ("multiturn",) * bool(self.chat and self.demonstrations)
        changed = {name: getattr(self, name) for name in names}
        changed = {name: own for name, own in changed.items() if own != getattr(usual, name)}
        changed |= {k: v for k, v in self.model_args.items() if v != usual.model_args.get(k)}
        if self.problems not in (None, protocols.PROBLEMS):
            changed["problems"] = self.problems
        return [f"{name}={value!r}" for name, value in changed.items()]

    def _check(self) -> None:
        for method in self.methods:
            checks.check_choice("methods", method, METHODS)
        for seed in self.seeds:
            checks.check_whole("seeds", seed, *checks.SEEDS)
        checks.check_whole("data_seed", self.data_seed, *checks.SEEDS)
        checks.check_whole("trial_problems", self.trial_problems, 1, MAX_PROBLEMS)
        checks.check_choice("split", self.split, ("test", "validation"))
        if self.problems is not None:
            checks.check_whole("problems", self.problems, 1, MAX_PROBLEMS)
        if self.batch_size != "auto":
            checks.check_whole("batch_size", self.batch_size, 1, 2**16)
        if self.tau is not None and not 0 <= self.tau < math.inf:
            raise TcrError(f"tau={self.tau!r} must be a number of nats, 0 or more.")
        if taken := set(_SET_FOR_EACH_CELL) & set(self.model_args):
            raise TcrError(
                f"tcr reproduce sets {min(taken)} for each cell. Leave it out of --model-args."
            )
        if taken := set(_SET_FOR_THE_FIT) & set(self.fit_args):
            raise TcrError(f"The fit takes {min(taken)} from the run. Leave it out of --fit-args.")
        if self.bundle is not None and (self.budget is not None or self.fit_args):
            raise TcrError("With --bundle nothing is fitted. Leave --budget and --fit-args out.")
        if self.big_gsm and self.split != "test":
            raise TcrError("Big-GSM has only test problems. Leave it out of a validation run.")
        if self.big_gsm and self.guided:
            raise TcrError("Big-GSM has no template to guide by. Run it in a folder of its own.")

    def _generation(self) -> dict[str, Any]:
        given = read_generation(self.gen_kwargs)
        implied = given.get(
            "do_sample", given["temperature"] > 0 if "temperature" in given else None
        )
        if None not in (implied, self.sampled) and implied != self.sampled:
            raise TcrError("--gen-kwargs and --sampled/--greedy disagree on sampling. Keep one.")
        self.sampled = next(
            own for own in (self.sampled, implied, bool(self.paper)) if own is not None
        )
        usual = self.paper.generation if self.paper else {}
        if self.paper and self.sampled:
            usual = usual | self.paper.sampling
        return usual | given | {"do_sample": self.sampled}

    def _tasks(self) -> list[str]:
        """A family's own name stays where its hop count is still to be searched for."""
        known, tasks = self.paper.hops if self.paper else {}, []
        for name in checks.listed(self.tasks) or known or families():
            family, hops = checks.family_and_hops(name)
            if self.task_heads and family.name not in self.task_heads:
                raise TcrError(
                    f"The paper has a head of this model only for {', '.join(self.task_heads)}. "
                    f"Leave {name} out, or give --bundle."
                )
            hops = hops or known.get(family.name)
            tasks.append(f"{family.name}_{hops}" if hops else family.name)
        if self.task_heads and (self.big_gsm or self.baselines):
            raise TcrError("Big-GSM and the baselines need a selector. Give --bundle.")
        return list(dict.fromkeys(tasks))


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value
