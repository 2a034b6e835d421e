"""Finds the bundle and the baselines that a reproduction needs, and trains what is missing."""

from pathlib import Path
from typing import Any

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.bundles import Bundle, load_bundle
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.baseline.pipeline import train_baseline
from lm_eval_tcr.pipelines.baseline.settings import ONE_ADAPTER, BaselineSettings
from lm_eval_tcr.pipelines.fit.pipeline import Fit
from lm_eval_tcr.pipelines.reproduce.methods import TRAINED, TRAINED_ON_A_FIT, needs_bundle
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.runs.cells import finished_cells
from lm_eval_tcr.storage.reproductions import TRAINING_FILE, TrainingRecord
from lm_eval_tcr.storage.work_folders import WorkFolder

# The rest of --baseline-args is for LoFiT alone.
_OPTIONS_OF_EVERY_BASELINE = ("problems", "epochs", "batch_size", "seed")


def check_baselines(settings: ReproduceSettings) -> None:
    """Finds mistakes at the start, since baselines are trained only after the fit."""
    if settings.baselines or set(TRAINED) & set(settings.methods):
        if {"peft", "delta"} & set(settings.model_args):
            raise TcrError(ONE_ADAPTER)
        BaselineSettings.of("lofit", {"tasks": settings.tasks} | settings.baseline_args)
    elif settings.baseline_args:
        raise TcrError("--baseline-args is given, but no baseline is asked for. Add --baselines.")


class Training:
    def __init__(self, settings: ReproduceSettings, prompted: PromptedModel, out: Path) -> None:
        self._settings, self._prompted, self._out = settings, prompted, out
        self._model, self._tokenizer = prompted.backbone.model, prompted.vocabulary.tokenizer
        self._fit_folder = out.resolve() / "fit"
        budget = {"budget": settings.budget} if settings.budget else {}
        self._fit_options = budget | settings.fit_args

    def find_bundle(self) -> Bundle | None:
        """The one that was named, else this folder's fit, else a shipped one with a selector.

        None if no bundle is needed, or if it is still to be fitted.
        """
        settings = self._settings
        if not needs_bundle(settings):
            return None
        if settings.bundle is not None:
            return self._checked_bundle(settings.bundle)
        if (self._fit_folder / "bundle.json").is_file():
            _refuse_other_options(self._fit_folder, self._fit_options)
            return self._checked_bundle(str(self._fit_folder))
        # No shipped bundle has a fit's work folder.
        needs_errors = settings.baselines or set(TRAINED_ON_A_FIT) & set(settings.methods)
        if not (self._fit_options or needs_errors or self._fit_folder.exists()):
            shipped = self._checked_bundle(None)
            if shipped and shipped.trained:
                return shipped
        self._refuse_cells_of_another_bundle()
        return None

    def fit_bundle(self, tasks: list[str]) -> Bundle:
        options, work = self._settings.fit_options(tasks), WorkFolder(self._fit_folder, "fit")
        if work.is_started and "max_new_tokens" not in self._fit_options:
            # A fit that was begun with each task's token budget goes on with those.
            options["max_new_tokens"] = work.record().settings.get("max_new_tokens")
        options |= vars(self._prompted.style)
        Fit(self._model, self._tokenizer, self._fit_folder, **options).calibrate()
        TrainingRecord(options=self._fit_options).write(self._fit_folder / TRAINING_FILE)
        return load_bundle(self._fit_folder)

    def find_adapters(self) -> dict[str, dict[str, Any]]:
        """For each baseline that is trained, the arguments that load it from where it now is."""
        adapters = {}
        for kind in TRAINED:
            folder = self._baseline_folder(kind)
            if (folder / TRAINING_FILE).exists():
                _refuse_other_options(folder, self._baseline_options(kind))
                stored = TrainingRecord.read(folder / TRAINING_FILE).model_args
                paths = dict.fromkeys({"peft", "bundle"} & set(stored), str(folder))
                adapters[kind] = {k: v for k, v in stored.items() if k != "pretrained"} | paths
        return adapters

    def train_adapter(self, kind: str, tasks: list[str], bundle: Bundle | None) -> None:
        data: dict[str, Any] = {"fit": bundle and bundle.folder}
        if kind == "lofit":
            fitted = self._settings.fit_options(tasks)["tasks"]
            data = {"tasks": fitted} | vars(self._prompted.style)
        options, folder = self._baseline_options(kind), self._baseline_folder(kind)
        result = train_baseline(self._model, self._tokenizer, kind, folder, **data | options)
        record = TrainingRecord(options=options, model_args=result["model_args"])
        record.write(folder / TRAINING_FILE)

    def _checked_bundle(self, name: str | None) -> Bundle | None:
        """It must suit the model. With no name, the shipped bundle that does, if there is one."""
        transfer = self._settings.model_args.get("transfer", False)
        # This mode can do without heads, so a model that has no shipped bundle is not refused.
        given = Settings(mode="sham", bundle=name, transfer=transfer)
        return choose_bundle(given, self._prompted.backbone)

    def _refuse_cells_of_another_bundle(self) -> None:
        """A fit takes long, and its cells could not join those."""
        for cell, record in finished_cells(self._out).items():
            if {"heads", "scales"} & set(record.settings):
                raise TcrError(
                    f"{cell.folder(self._out)} was run with a bundle, and this command would fit a "
                    "new one.\nGive the same --bundle as before, or another --out."
                )

    def _baseline_options(self, kind: str) -> dict[str, Any]:
        given = self._settings.baseline_args.items()
        return {k: v for k, v in given if kind == "lofit" or k in _OPTIONS_OF_EVERY_BASELINE}

    def _baseline_folder(self, kind: str) -> Path:
        return self._out.resolve() / "baselines" / kind


def _refuse_other_options(folder: Path, given: dict[str, Any]) -> None:
    """What is trained is used as it is, so other options would be ignored in silence."""
    if given and (folder / TRAINING_FILE).exists():
        stored = TrainingRecord.read(folder / TRAINING_FILE).options
        if given != stored:
            raise TcrError(
                f"{folder} was trained with {stored or 'the defaults'}, not {given}. "
                "Leave those options out, or give another --out."
            )
