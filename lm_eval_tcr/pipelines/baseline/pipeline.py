"""Trains one of the paper's baselines (G.5, G.6) into a folder that lm-eval loads."""

import hashlib
import math
import os
from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import cards
from lm_eval_tcr.pipelines.baseline.data import solution_texts
from lm_eval_tcr.pipelines.baseline.recipes import RECIPES
from lm_eval_tcr.pipelines.baseline.settings import ONE_ADAPTER, BaselineSettings
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.memory import frozen_weights
from lm_eval_tcr.storage.baselines import BaselineFile, BaselinePlan, TaskData
from lm_eval_tcr.training.lofit import SHARE_OF_HEADS
from lm_eval_tcr.training.texts import TrainingText, schedule, tokens_read

_TITLES = {
    "lofit": "LoFiT: offsets on a few attention heads",
    "exp1": "Exp1: the model, trained together with a head classifier",
    "exp3": "Exp3: the model, trained on the right tokens at its errors",
}
_OUT_OF_MEMORY = "One text's gradients don't fit in memory. Use fewer hops, or parallelize=True."


def train_baseline(
    model: Any, tokenizer: Any, kind: str, out: str | os.PathLike[str], **options: Any
) -> dict[str, Any]:
    """Takes the options of `tcr baseline`, and leaves the model as it was.

    Returns what `baseline.json` holds, and as `model_args` the arguments of `tcr-hf` that load the
    result. Of several processes, the first trains and the others wait for it.
    """
    settings, work = BaselineSettings.of(kind, options), StageRunner(out, "baseline")
    work.check_out()
    _check_model(model)
    prompted = PromptedModel(model, tokenizer, settings.style)
    prompted.backbone.require_fast_engine("Training a baseline", "Use another model.")
    identity = prompted.identity()
    del identity["sampling"]
    if settings.fitted:
        settings.fitted.check_model(prompted, identity["tokenizer"])
    if is_lofit := kind == "lofit":
        heads = _head_count(settings.heads, len(prompted.heads))
        settings = settings.model_copy(update={"heads": heads})
    texts, recorded = _training_texts(kind, prompted, settings), settings.identity(kind)
    work.start_or_resume(recorded | identity | {"training data": _digest(texts)}, model)
    if work.leads:
        batches = schedule(texts, settings.epochs, settings.batch_size, not is_lofit, settings.seed)
        plan = _plan(texts, batches, stages=2 if is_lofit else 1)
        plan_lines = _plan_lines(kind, settings.epochs, plan)
        work.announce("\n".join([_TITLES[kind], *plan_lines]))
        with prompted.decoder.evaluating(), frozen_weights(model, _OUT_OF_MEMORY):
            trained = RECIPES[kind](prompted, settings, work, batches)
        report = BaselineFile(
            model=model.name_or_path,
            fingerprint=identity["weights"],
            settings=recorded,
            plan=plan,
            heads=trained.heads,
            losses=trained.losses,
        )

        card = _card(_TITLES[kind], plan_lines, report)
        about = {"README.md": card.encode(), report.NAME: report.to_bytes(indent=1)}
        work.write_results(trained.files | about)
        work.write("report", report)
    work.wait_for("report")
    report = work.read("report", BaselineFile)
    return report.to_json() | {"model_args": _model_args(model, kind, work.out)}


def _check_model(model: Any) -> None:
    if getattr(model, "peft_config", None):
        raise TcrError(ONE_ADAPTER)
    if model.dtype == torch.float16:
        raise TcrError("Small gradients vanish in float16. Train with dtype=bfloat16 or float32.")


def _head_count(asked: int, available: int) -> int:
    if asked > available:
        raise TcrError(f"heads={asked} is more than the {available} that this model has.")
    return asked or max(1, math.floor(SHARE_OF_HEADS * available + 0.5))


def _training_texts(
    kind: str, prompted: PromptedModel, settings: BaselineSettings
) -> list[TrainingText]:
    if settings.fitted and kind != "lofit":
        return settings.fitted.training_texts(settings.tasks, settings.problems, kind == "exp1")
    assert settings.problems, "LoFiT has a default."
    return solution_texts(prompted, settings.tasks, settings.problems, settings.seed)


def _digest(texts: list[TrainingText]) -> str:
    whole = hashlib.sha256()
    for text in texts:
        whole.update(repr((text.tokens.tolist(), list(text.positions), text.right)).encode())
    return whole.hexdigest()


def _plan(
    texts: list[TrainingText], batches: list[list[TrainingText]], stages: int
) -> BaselinePlan:
    counts = Counter(text.task for text in texts)
    sites = Counter(text.task for text in texts for _ in text.positions)
    tasks = {task: TaskData(texts=count, sites=sites[task]) for task, count in counts.items()}
    tokens = stages * sum(map(tokens_read, batches))
    return BaselinePlan(tasks=tasks, stages=stages, steps=len(batches), tokens=tokens)


def _plan_lines(kind: str, epochs: int, plan: BaselinePlan) -> list[str]:
    sites = "tokens" if kind == "lofit" else "errors"
    tasks = [
        f"- {task}: {data.texts:,} texts of the train split, with {data.sites:,} {sites}"
        for task, data in plan.tasks.items()
    ]
    twice = ", for the scales and again for the offsets" * (plan.stages == 2)
    return [
        *tasks,
        f"- epochs: {epochs}; steps: {plan.steps:,}{twice}",
        f"- {plan.tokens:,} tokens to read, forward and back",
    ]


def _card(title: str, plan_lines: list[str], report: BaselineFile) -> str:
    lines = list(plan_lines)
    for name, losses in report.losses.items():
        tenth = max(1, len(losses) // 10)
        lines.append(
            f"- training loss of the {name}: {mean(losses[:tenth]):.3g} at the start, and "
            f"{mean(losses[-tenth:]):.3g} at the end"
        )
    return cards.document([*cards.opening(title, "baseline", report), "\n".join(lines)])


def _model_args(model: Any, kind: str, folder: Path) -> dict[str, str]:
    place = str(folder.resolve())
    arguments = {"pretrained": model.name_or_path} if model.name_or_path else {}
    if kind == "exp1":
        return arguments | {"peft": place, "bundle": place, "mode": "tcr", "combine": "majority"}
    return arguments | {"peft": place, "mode": "base"}
