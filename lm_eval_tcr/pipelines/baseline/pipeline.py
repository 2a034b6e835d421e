"""Trains one of the paper's baselines (G.5, G.6) into a folder that lm-eval loads."""

import hashlib
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import torch

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.scans import only_gates_learn
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.baseline.card import card, describe_plan
from lm_eval_tcr.pipelines.baseline.data import solution_lessons
from lm_eval_tcr.pipelines.baseline.recipes import RECIPES
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.pipelines.baseline.steps import Steps
from lm_eval_tcr.pipelines.work_folder import WorkFolder, check_out
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.training.lofit import SHARE_OF_HEADS
from lm_eval_tcr.training.texts import TrainingText, schedule, tokens_read

FORMAT = 1
ONE_ADAPTER = (
    "A baseline is an adapter, and lm-eval loads only one adapter or delta. Merge this model's own "
    "into its weights, and train on the merged model."
)
_OUT_OF_MEMORY = "One text's gradients don't fit in memory. Use fewer hops, or parallelize=True."


def train_baseline(
    model: Any, tokenizer: Any, kind: str, out: str | os.PathLike[str], **options: Any
) -> dict[str, Any]:
    """Takes the options of `tcr baseline`, and leaves the model as it was.

    Returns what `baseline.json` holds, and as `model_args` the arguments of `tcr-hf` that load the
    result. Of several processes, the first trains and the others wait for it.
    """
    settings, folder = BaselineSettings.of(kind, options), Path(out).expanduser()
    check_out(folder, "baseline")
    _check_model(model)
    prompted = PromptedModel(model, tokenizer, settings.style)
    identity = prompted.identity()
    del identity["sampling"]
    if settings.fitted:
        settings.fitted.check_model(prompted, identity["tokenizer"])
    if kind == "lofit":
        settings.heads = _head_count(settings.heads, len(prompted.heads))
    lessons = _lessons(prompted, settings)
    recorded = settings.of_the_training()
    if kind == "exp1" and settings.fitted:
        recorded["loss"] = settings.fitted.loss
    work = WorkFolder(folder / "work")
    work.claim("baseline", recorded | identity | {"training data": _digest(lessons)}, model)
    if work.leads:
        batches = schedule(
            lessons, settings.epochs, settings.batch_size, kind != "lofit", settings.seed
        )
        plan = _plan(lessons, batches, stages=2 if kind == "lofit" else 1)
        print(describe_plan(recorded, plan), file=sys.stderr)
        with prompted.decoder.evaluating(), only_gates_learn(model, _OUT_OF_MEMORY):
            trained = RECIPES[kind](prompted, settings, Steps(work, batches, settings.seed))
        report = {"format": FORMAT, "model": model.name_or_path, "fingerprint": identity["weights"]}
        report |= {"settings": recorded, "plan": plan}
        report |= {"heads": trained.heads, "losses": trained.losses}
        files = trained.files | {"README.md": card(report).encode()}
        files["baseline.json"] = (json.dumps(report, indent=1) + "\n").encode()
        for name, data in files.items():
            write_whole(folder / name, data)
        work.write("report", report)
    return work.once("report", dict) | {"model_args": _model_args(model, kind, folder)}


def _check_model(model: Any) -> None:
    if getattr(model, "peft_config", None):
        raise TcrError(ONE_ADAPTER)
    if model.dtype == torch.float16:
        raise TcrError("Small gradients vanish in float16. Train with dtype=bfloat16 or float32.")


def _head_count(asked: int | None, available: int) -> int:
    if asked is not None and asked > available:
        raise TcrError(f"heads={asked} is more than the {available} that this model has.")
    return asked or max(1, math.floor(SHARE_OF_HEADS * available + 0.5))


def _lessons(prompted: PromptedModel, settings: BaselineSettings) -> list[TrainingText]:
    if settings.fitted and settings.kind != "lofit":
        return settings.fitted.lessons(settings.tasks, settings.problems, settings.kind == "exp1")
    return solution_lessons(prompted, settings.tasks, settings.problems, settings.seed)


def _digest(lessons: list[TrainingText]) -> str:
    whole = hashlib.sha256()
    for lesson in lessons:
        whole.update(repr((lesson.tokens.tolist(), list(lesson.positions), lesson.right)).encode())
    return whole.hexdigest()


def _plan(
    lessons: list[TrainingText], batches: list[list[TrainingText]], stages: int
) -> dict[str, Any]:
    tasks: dict[str, dict[str, int]] = {}
    for lesson in lessons:
        own = tasks.setdefault(lesson.task, {"texts": 0, "sites": 0})
        own["texts"] += 1
        own["sites"] += len(lesson.positions)
    tokens = stages * sum(map(tokens_read, batches))
    return {"tasks": tasks, "stages": stages, "steps": len(batches), "tokens": tokens}


def _model_args(model: Any, kind: str, folder: Path) -> dict[str, Any]:
    place = str(folder.resolve())
    arguments = {"pretrained": model.name_or_path} if model.name_or_path else {}
    if kind == "exp1":
        return arguments | {"peft": place, "bundle": place, "mode": "tcr", "combine": "majority"}
    return arguments | {"peft": place, "mode": "base"}
