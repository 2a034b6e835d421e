"""The stage that trains focus, adds it to a bundle, and makes it the default if it validates."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from lm_eval_tcr.alignment import align
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.corrected_model import CorrectedModel
from lm_eval_tcr.correction.bundles import BundleContents
from lm_eval_tcr.correction.rule import PAPERS_RULE
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import Family, Problem, get_family, parse_task
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.storage.bundles import FOCUS, TrainedFocus
from lm_eval_tcr.storage.fits import FocusCheck, FocusFile, SolutionTraining
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.training.focus import FocusTrainer, curriculum
from lm_eval_tcr.training.trainer import loss_curve

logger = logging.getLogger(__name__)

LONGEST_BY_DEFAULT = 30
_TRIED = 8
# A task is validated at this share of the longest problems that it was trained on.
_VALIDATED_SHARE = 1 / 3
_FEWEST_VALIDATED, _MOST_VALIDATED = 2, 100


@dataclass(frozen=True)
class FocusStage:
    """Each of `tasks` gives `problems` problems, of up to its hop count."""

    prompted: PromptedModel
    work: StageRunner
    tasks: list[str]
    problems: int
    seed: int

    @property
    def name(self) -> str:
        versions = [get_family(name).version for name in self._longest()]
        return f"focus/{digest(self.tasks, self.problems, versions)[:12]}"

    def train(self) -> SolutionTraining:
        return self.work.compute_once(self.name, self._train, SolutionTraining)

    def add_to(self, bundle: BundleContents) -> tuple[BundleContents, FocusFile]:
        """Focus becomes the default if it gets more chains right than the bundle's present rule."""
        training, described = self.train(), bundle.description
        rival = described.rule_with_trigger or PAPERS_RULE
        focus = TrainedFocus(families=list(self._longest()), otherwise=rival)
        tensors = bundle.tensors | {FOCUS: self.work.read_tensors(self.name)}
        candidate = BundleContents(described, tensors).changed(focus=focus, combine=FOCUS)
        checks = self._validate(candidate, rival)
        wins = sum(check.fixed - check.broken for check in checks) > 0
        combine = FOCUS if wins else rival
        report = FocusFile(training=training, rival=rival, validation=checks, combine=combine)
        return candidate.changed(combine=combine), report

    def _train(self) -> SolutionTraining:
        problems = curriculum(self.tasks, self.problems, self.seed)
        styles = training_styles(self.prompted, problems[0])
        styled = list(map(self.prompted.in_style, styles))
        # The longest may overflow a short context, in a style or with words that weren't tried.
        batches = [[problem] for problem in problems if all(_fits(s, problem) for s in styled)]
        trainer = FocusTrainer(self.prompted, batches, styles)
        trainer.run(self.work, f"{self.name}-checkpoint", "Training focus")
        weights = {name: weight.detach() for name, weight in vars(trainer.focus()).items()}
        self.work.write_tensors(self.name, weights)
        losses = [loss / batch[0].hops for loss, batch in zip(trainer.losses, batches, strict=True)]
        return SolutionTraining(tasks=self.tasks, problems=len(batches), curve=loss_curve(losses))

    def _longest(self) -> dict[str, int]:
        longest: dict[str, int] = {}
        for family, hops in map(parse_task, self.tasks):
            longest[family.name] = max(hops, longest.get(family.name, 0))
        return longest

    def _validate(self, candidate: BundleContents, rival: str) -> list[FocusCheck]:
        files = candidate.files()
        unit = f"{self.name}-{digest(files['bundle.json'])[:8]}"
        if self.work.leads:
            for name, data in files.items():
                write_whole(self.work.path / unit / name, data)
        self.work.write_once(unit, dict)
        tasks = list(self._validation_tasks())
        jobs = {
            f"{unit}/{task}-{combine}": partial(self._right_chains, unit, combine, task)
            for task in tasks
            for combine in (rival, FOCUS)
        }
        right = self.work.compute_all("Validating focus", jobs, list[bool])
        return list(map(_check, tasks, right[::2], right[1::2]))

    def _validation_tasks(self) -> Iterator[str]:
        for name, longest in self._longest().items():
            shortest = get_family(name).demo_hops[0]
            yield f"{name}_{min(longest, max(shortest, round(_VALIDATED_SHARE * longest)))}"

    def _right_chains(self, unit: str, combine: str, task: str) -> list[bool]:
        """By real decoding, which is the one measure that suits every rule."""
        family, hops = parse_task(task)
        count = max(_FEWEST_VALIDATED, min(_MOST_VALIDATED, self.problems // 8))
        problems = family.problems(hops, count, "validation", self.seed)
        model, tokenizer = self.prompted.backbone.model, self.prompted.vocabulary.tokenizer
        settings = {"bundle": self.work.path / unit, "combine": combine, "transfer": True}
        corrected = CorrectedModel(model, tokenizer, seed=self.seed, **settings)
        responses = corrected.generate(problems, **asdict(self.prompted.style))
        return [
            align(problem, response.text.split(STOP[0])[0], "template").status == "correct"
            for problem, response in zip(problems, responses, strict=True)
        ]


def focus_tasks(prompted: PromptedModel, settings: FitSettings) -> list[str]:
    """Those that the user names, or else the fit's families that focus can act in.

    A hop count that is left open is the family's longest usual one, up to `LONGEST_BY_DEFAULT`.
    """
    backbone = prompted.backbone
    if settings.focus or settings.focus_tasks:
        backbone.require_fast_engine(
            "Focus", "Fit the other rules, with --focus 0 and no --bundle."
        )
    if backbone.general:
        logger.warning("Focus needs the fast engine, so it is left out of this fit.")
        return []
    named = settings.focus_hops or {
        name: hop_counts if settings.bundle else []
        for name, hop_counts in settings.hops.items()
        if name not in settings.held_out and stepwise_lists(get_family(name))
    }
    tasks = []
    for name, hop_counts in named.items():
        family = get_family(name)
        for hops in hop_counts:
            prompted.request(family.draw(hops, 0))  # It is refused now if it doesn't fit.
        hop_counts = hop_counts or [_longest_usual(prompted, family)]
        if fault := _fault_of(prompted, family, min(max(hop_counts), family.demo_hops[-1])):
            if settings.focus_tasks:
                raise TcrError(f"{fault} Leave it out of focus_tasks.")
            logger.warning("%s It is left out of focus's training.", fault)
        else:
            tasks += [f"{name}_{hops}" for hops in hop_counts]
    return tasks


def _fault_of(prompted: PromptedModel, family: Family, hops: int) -> str | None:
    problems = (family.draw(hops, seed) for seed in range(_TRIED))
    for problem in filter(partial(_fits, prompted), problems):
        if reason := prompted.why_focus_stands_aside(problem):
            return f"Focus stands aside in a right solution of {family.name}, because {reason}."
    return None


def _longest_usual(prompted: PromptedModel, family: Family) -> int:
    longest = min(LONGEST_BY_DEFAULT, max(family.hop_counts))
    return next((n for n in range(longest, 1, -1) if _fits(prompted, family.draw(n, 0))), 1)


def _fits(prompted: PromptedModel, problem: Problem) -> bool:
    """False if the model's context or its chat template refuses the prompt."""
    try:
        prompted.request(problem)
    except TcrError:
        return False
    return True


def training_styles(prompted: PromptedModel, example: Problem) -> list[PromptStyle]:
    """Half in the fit's own style. The rest keep focus from leaning on that one prompt."""
    style, shown = prompted.style, prompted.style.demonstrations
    other = replace(style, chat=not style.chat)
    other = other if _fits(prompted.in_style(other), example) else style
    fewer = replace(style, demonstrations=min(shown, max(1, shown // 2)))
    return [style, style, style, other, other, fewer]


def _check(task: str, before: list[bool], after: list[bool]) -> FocusCheck:
    changes = [new - old for old, new in zip(before, after, strict=True)]
    fixed, broken = changes.count(1), changes.count(-1)
    return FocusCheck(task=task, problems=len(after), right=sum(after), fixed=fixed, broken=broken)
