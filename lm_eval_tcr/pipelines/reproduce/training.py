"""Finds the bundle and the baselines that a reproduction needs, and trains what is missing."""

from dataclasses import dataclass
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
from lm_eval_tcr.pipelines.reproduce.methods import TRAINED, needs_bundle, needs_labels
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runs import cells

_OF_EVERY_BASELINE = ("problems", "epochs", "batch_size", "seed")
# Written beside a finished fit or baseline: the options that it was asked with.
_RECORD = "reproduce.json"


def check_baselines(settings: ReproduceSettings) -> None:
    """Now, since they are trained only after the fit."""
    if settings.baselines or set(TRAINED) & set(settings.methods):
        if {"peft", "delta"} & set(settings.model_args):
            raise TcrError(ONE_ADAPTER)
        BaselineSettings.of("lofit", {"tasks": settings.tasks} | settings.baseline_args)
    elif settings.baseline_args:
        raise TcrError("--baseline-args is given, but no baseline is asked for. Add --baselines.")


@dataclass(frozen=True)
class Training:
    settings: ReproduceSettings
    prompted: PromptedModel
    model: Any
    out: Path

    @property
    def fit_folder(self) -> Path:
        return self.out.resolve() / "fit"

    def bundle(self) -> Bundle | None:
        """None if none is needed, or if it is still to be fitted."""
        settings, named = self.settings, self.settings.bundle
        if not needs_bundle(settings):
            return None
        if named is None and (self.fit_folder / "bundle.json").is_file():
            named = str(self.fit_folder)
            _refuse_other_options(self.fit_folder, self._fit_options)
        own_fit = settings.budget or settings.fit_args or needs_labels(settings)
        if named is None and (own_fit or self.fit_folder.exists()):
            return self._none_yet()
        # This mode can do without heads, so a model that has no shipped bundle is not refused.
        asked = Settings(
            mode="sham", bundle=named, transfer=settings.model_args.get("transfer", False)
        )
        found = choose_bundle(asked, self.prompted.backbone)
        return found if named or (found and found.trained) else self._none_yet()

    def fit(self, tasks: list[str]) -> Bundle:
        options = self.settings.of_the_fit(tasks) | vars(self.prompted.style)
        work = StageRunner(self.fit_folder, "fit")
        if work.has("fit") and "max_new_tokens" not in self.settings.fit_args:
            # A fit that was begun with the tasks' own budgets goes on with them.
            options["max_new_tokens"] = work.record().settings.get("max_new_tokens")
        Fit(self.model, self.prompted.vocabulary.tokenizer, self.fit_folder, **options).calibrate()
        cells.write_stored(self.fit_folder / _RECORD, {"options": self._fit_options})
        return load_bundle(self.fit_folder)

    def baselines(self) -> dict[str, dict[str, Any]]:
        """For each one that is trained, the arguments that load it from where it now is."""
        found = {}
        for kind in TRAINED:
            if (path := self._folder(kind) / _RECORD).exists():
                _refuse_other_options(path.parent, self._baseline_options(kind))
                stored = cells.read_stored(path)["model_args"]
                places = dict.fromkeys({"peft", "bundle"} & set(stored), str(path.parent))
                found[kind] = {k: v for k, v in stored.items() if k != "pretrained"} | places
        return found

    def train_baseline(self, kind: str, tasks: list[str], bundle: Bundle | None) -> None:
        given = self._baseline_options(kind)
        options: dict[str, Any] = {"fit": bundle and bundle.folder}
        if kind == "lofit":
            options = {"tasks": self.settings.of_the_fit(tasks)["tasks"]} | vars(
                self.prompted.style
            )
        tokenizer, folder = self.prompted.vocabulary.tokenizer, self._folder(kind)
        result = train_baseline(self.model, tokenizer, kind, folder, **options | given)
        cells.write_stored(folder / _RECORD, {"options": given, "model_args": result["model_args"]})

    @property
    def _fit_options(self) -> dict[str, Any]:
        budget = self.settings.budget
        return ({"budget": budget} if budget else {}) | self.settings.fit_args

    def _baseline_options(self, kind: str) -> dict[str, Any]:
        given = self.settings.baseline_args.items()
        return {name: own for name, own in given if kind == "lofit" or name in _OF_EVERY_BASELINE}

    def _folder(self, kind: str) -> Path:
        return self.out.resolve() / "baselines" / kind

    def _none_yet(self) -> Any:
        """A fit takes long, and its cells could not join those of another bundle."""
        for cell, record in cells.finished_cells(self.out).items():
            if {"heads", "scales"} & set(record["settings"]):
                raise TcrError(
                    f"{cell.folder(self.out)} was run with a bundle, and this command would fit a "
                    "new one.\nGive the same --bundle as before, or another --out."
                )
        return None


def _refuse_other_options(folder: Path, given: dict[str, Any]) -> None:
    """What is trained is used as it is, so other options would be ignored in silence."""
    if given and (folder / _RECORD).exists():
        stored = cells.read_stored(folder / _RECORD)["options"]
        if given != stored:
            raise TcrError(
                f"{folder} was trained with {stored or 'the defaults'}, not {given}. "
                "Leave those options out, or give another --out."
            )
