"""What the baselines learn from: gold solutions, or a fit's errors. Both are of the train split."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.site_stages import part_of
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.prompts import STOP
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights
from lm_eval_tcr.storage.bundles import FINGERPRINT
from lm_eval_tcr.storage.fits import FitFile, LabelCounts
from lm_eval_tcr.storage.sites import Trajectory
from lm_eval_tcr.training.examples import Example, examples_of
from lm_eval_tcr.training.texts import TrainingText

_ANY_ANSWER = "An answer."


def solution_texts(
    prompted: PromptedModel, tasks: list[str], count: int, seed: int
) -> list[TrainingText]:
    """Every token of each gold solution, and of what ends it."""
    texts, ending = [], _ending(prompted)
    for task in tasks:
        family, hops = parse_task(task)
        for problem in family.stream(hops, count, "train", seed):
            request = prompted.request(problem)
            response = prompted.tokens_after(request, problem.solution + ending)
            tokens = torch.tensor([*request.tokens, *response[:-1]], dtype=torch.int32)
            positions = range(len(request.tokens) - 1, len(tokens))
            texts.append(TrainingText(task, tokens, positions, [[token] for token in response]))
    return texts


def _ending(prompted: PromptedModel) -> str:
    """What follows a demonstration's solution. A model that is never shown it may not stop."""
    if not prompted.style.chat:
        return "\n" + STOP[0]
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _ANY_ANSWER}]
    text = prompted.vocabulary.tokenizer.apply_chat_template(
        turns, tokenize=False, **prompted.style.chat_template_args
    )
    return text.partition(_ANY_ANSWER)[2].rstrip()


class FitFolder:
    """A finished `tcr fit`, which is only read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._work = StageRunner(self.path, "fit")
        if not (self._work.has("label") and (self.path / "bundle.json").is_file()):
            raise TcrError(
                f"{path} is not the folder of a finished `tcr fit`, with its work/ folder. "
                f"Shipped bundles have none: run `tcr fit MODEL --out DIR`."
            )
        self.bundle = load_bundle(self.path)
        self.style = self.bundle.prompt or PromptStyle()
        settings = FitFile.read(self.path / FitFile.NAME).settings
        self.loss: str = settings["loss"]
        self._held_out: list[str] = settings["held_out"]

    @property
    def tau(self) -> float | None:
        """Exp2's, so that Exp1 differs from it in the training alone."""
        return self.bundle.trained.get("probe", self.bundle).tau

    @cached_property
    def tasks(self) -> list[str]:
        """Those with errors to train on."""
        sites: Counter[str] = Counter()
        for example in self.examples():
            sites[example.trajectory.task] += len(example)
        expected = self._work.read("label", dict[str, LabelCounts])["train"].repairable
        if sites.total() != expected:
            raise TcrError(
                f"{self._work.path} holds {sites.total()} of the fit's {expected} training errors. "
                "Rerun its `tcr fit` command."
            )
        return sorted(sites)

    def check_model(self, prompted: PromptedModel, tokenizer_digest: str) -> None:
        fault = difference(
            self.bundle.tensors(FINGERPRINT), sample_weights(prompted.backbone.model)
        )
        if not fault and self._work.record().settings["tokenizer"] != tokenizer_digest:
            fault = "tokens, or another chat template"
        if not fault and (setting := self._work.difference({}, prompted.backbone.model)):
            fault = f"settings ({setting})"
        self._work.warn_of_older_errors(prompted.vocabulary)
        if fault:
            raise TcrError(
                f"The fit in {self.path} is of {self.bundle.model.name}, and this model has other "
                f"{fault}. Give a fit of this model."
            )

    def examples(self) -> Iterator[Example]:
        """What its selectors were trained on: the errors that some candidate head repairs."""
        for path in sorted(self._work.path.glob("labels/*.json")):
            if "-validation-" not in path.stem:
                name = f"labels/{path.stem}"
                trajectories = self._work.read(name, list[Trajectory])
                for example in examples_of(trajectories, self._work.read_tensors(name)):
                    if part_of(example.trajectory, self._held_out) == "train":
                        yield from filter(len, [example.repairable()])

    def training_texts(
        self, tasks: list[str], most: int | None, of_heads: bool
    ) -> list[TrainingText]:
        """Up to `most` texts of each task. Wanted are the repairing heads, or the right tokens."""
        texts, taken = [], Counter[str]()
        for example in self.examples():
            trajectory, task = example.trajectory, example.trajectory.task
            if task in tasks and taken[task] != most:
                taken[task] += 1
                heads = [row.nonzero()[:, 0].tolist() for row in example.labels]
                right = heads if of_heads else [site.right for site in trajectory.sites]
                tokens = torch.tensor(trajectory.context, dtype=torch.int32)
                texts.append(TrainingText(task, tokens, trajectory.positions, right))
        return texts
