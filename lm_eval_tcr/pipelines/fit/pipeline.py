"""From a model to a bundle, in stages. Each one first runs what it lacks of those before it.

The order of training follows the stored units, whose size follows the machine's speed. So two fits
with the same `problems` can still differ in their selectors.
"""

import hashlib
import logging
import os
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.analysis.cover import cover
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.bundles import BundleContents
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.abstaining_stage import AbstainingStage
from lm_eval_tcr.pipelines.fit.card import card, out_of_tokens_notice, with_abstaining, with_focus
from lm_eval_tcr.pipelines.fit.focus_stage import FocusStage, focus_tasks
from lm_eval_tcr.pipelines.fit.plan import describe, focus_problems, make_plan, scale_problems
from lm_eval_tcr.pipelines.fit.scale_stage import ScaleStage
from lm_eval_tcr.pipelines.fit.selector_stages import SelectorStages
from lm_eval_tcr.pipelines.fit.settings import ONLY_ADDS, FitSettings
from lm_eval_tcr.pipelines.fit.site_stages import SiteStages
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.fingerprint import sample_weights
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.storage import fits
from lm_eval_tcr.storage.bundles import FINGERPRINT, SCALES, BundleFile, ModelShape, TrainedSelector
from lm_eval_tcr.storage.formats import Stored
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.training.measures import merit
from lm_eval_tcr.training.selectors import TrainableLoraSelector, TrainableProbe, TrainableSelector

logger = logging.getLogger(__name__)

_CARD = "README.md"
_ADDED_FILES = (fits.FocusFile.NAME, fits.AbstainingFile.NAME)


class NothingToFitError(Exception):
    """A finding, not a fault: the model makes no errors, or none that a head repairs."""


class Fit:
    """Takes the options of `tcr fit`. The model must not change while this object is in use."""

    def __init__(
        self, model: Any, tokenizer: Any, out: str | os.PathLike[str], **settings: Any
    ) -> None:
        self._settings = asked = FitSettings.of(settings)
        self._work = StageRunner(out, "fit")
        self._work.check_out()
        style, limit = asked.prompt_style(), asked.max_new_tokens
        prompted = PromptedModel(model, tokenizer, style, asked.gen_kwargs, asked.seed, limit)
        self._prompted = prompted
        for name, hops in (*asked.hops.items(), *asked.scale_hops.items()):
            # A task that doesn't fit the context is refused now, and not after hours of work.
            prompted.request(get_family(name).draw(max(hops, default=1), 0))
        self._focus_tasks = focus_tasks(prompted, asked) if asked.focus != 0 else []
        if asked.focus and not self._focus_tasks:
            raise TcrError("Focus can act in none of these tasks. Name others in focus_tasks.")
        self._given_bundle = choose_bundle(
            Settings(mode="base", bundle=asked.bundle), prompted.backbone
        )
        fitted_style = self._given_bundle and self._given_bundle.prompt
        if asked.abstaining and fitted_style and fitted_style != style:
            raise TcrError(
                f"The bundle was fitted on another prompt format ({fitted_style}) than this one "
                f"({style}). Its selectors share one format, so give the bundle's."
            )
        self._lora_size = 0.0
        if "lora" in asked.selectors:
            # This fetches the backbone, so that nothing later needs a network.
            self._lora_size = _size(self._new_selector("lora", 1).module) / _size(model)
        self._identity = asked.identity() | prompted.identity() | {"run": _run_digest(asked)}
        self._work.start_or_resume(self._identity, model)
        self._work.warn_of_older_errors(prompted.vocabulary)

    def collect(self) -> dict[str, Any]:
        """For each family: its sites by type, and its key types."""
        return _as_json(self._sites)

    def locate(self) -> dict[str, Any]:
        """For each key type, as `family/number`: the heads' roles and effects."""
        self._work.write_once("model", lambda: fits.ScannedModel(model=self._model_shape))
        roles: dict[str, HeadRoles] = {}
        for name, sites in self._sites.items():
            if name not in self._settings.held_out:
                roles |= self._site_stages.locate(name, sites.key_types, self._units)
        return _as_json(self._work.compute_once("locate", lambda: roles, dict[str, HeadRoles]))

    def cover(self) -> list[str]:
        """The candidate heads."""
        if not self._work.has("locate"):
            self.locate()
        roles = self._work.read("locate", dict[str, HeadRoles])
        choose = partial(cover, roles, self._settings.heads)
        if heads := self._work.compute_once("cover", choose, list[str]):
            return heads
        sites = sum(role.error_sites for role in roles.values())
        raise NothingToFitError(
            f"Knocking out one head repaired none of the {sites} errors that were scanned, so "
            "TCR has nothing to offer here. A larger --budget or --scan exact may find a head."
        )

    def label(self) -> dict[str, Any]:
        """For each part of the data: its errors, those dropped, and each head's repairs."""
        return _as_json(self._labels)

    def train(self) -> dict[str, Any]:
        """For each selector: Hit@1 and the training curves."""
        return _as_json({kind: self._train_selector(kind) for kind in self._settings.selectors})

    def scale(self) -> dict[str, Any] | None:
        """What the heads' scales were trained on, and their curve; None if there are none."""
        self.collect()
        return self._train_scales(self._scales).to_json() if self._scales else None

    def focus(self) -> dict[str, Any] | None:
        """What focus was trained on, and its curve; None if there is none."""
        return self._focus.train().to_json() if self._focus else None

    def abstain(self) -> dict[str, Any] | None:
        """What the abstaining selector was trained on, and its `tau`; None if there is none."""
        return self._abstaining.train().to_json() if self._abstaining else None

    def calibrate(self) -> dict[str, Any]:
        """Chooses `tau` and `combine`, writes the bundle, and returns what its card reports."""
        if given := self._given_bundle:
            paths = (given.folder / name for name in (_CARD, fits.FitFile.NAME, *_ADDED_FILES))
            files = {path.name: path.read_bytes() for path in paths if path.is_file()}
            contents = BundleContents.of(given)
            # The paper's bundles go by the model's name, but focus suits only these weights.
            contents.tensors.setdefault(FINGERPRINT, sample_weights(self._prompted.backbone.model))
            return self._write_bundle(contents, files, [])
        asked, kinds = self._settings, self._settings.selectors
        settings = {name: value for name, value in self._identity.items() if name != "weights"}
        settings |= {"loss": asked.loss, "held_out": asked.held_out}
        settings |= {"backbone": asked.backbone} if "lora" in kinds else {}
        selectors = {kind: self._calibrated_selector(kind) for kind in kinds}
        report = fits.FitFile(
            model=self._model_shape.name,
            fingerprint=self._identity["weights"],
            heads="+".join(self.cover()),
            settings=settings,
            plan=self._plan,
            sites=self._sites,
            labels=self._labels,
            selectors=selectors,
        )
        trained = list(map(self._unit_of, kinds))
        if self._scales:
            report = self._with_scales(report, self._scales)
            trained.append(self._scales.name)
        files = {_CARD: card(report).encode(), report.NAME: report.to_bytes(indent=1)}
        return report.to_json() | self._write_bundle(self._contents(report), files, trained)

    @property
    def _model_shape(self) -> ModelShape:
        backbone = self._prompted.backbone
        name = backbone.model.name_or_path
        return ModelShape(name=name, layers=backbone.layer_count, heads=backbone.head_count)

    @cached_property
    def _plan(self) -> fits.FitPlan:
        if self._given_bundle:
            raise TcrError(f"{ONLY_ADDS}, and has no other stage.")
        given = self._prompted, self._settings, self._work, self._lora_size, self._focus_tasks
        planning = partial(make_plan, *given)
        plan = self._work.compute_once("plan", planning, fits.FitPlan)
        self._work.announce(describe(plan, self._settings))
        return plan

    @property
    def _fitted_hops(self) -> dict[str, list[int]]:
        return {
            name: [trial.hops for trial in trials]
            for name, trials in self._plan.trials.items()
            if name not in self._settings.held_out
        }

    @cached_property
    def _site_stages(self) -> SiteStages:
        return SiteStages(self._prompted, self._settings, self._plan, self._work)

    @cached_property
    def _units(self) -> list[str]:
        return self._site_stages.collect()

    @cached_property
    def _sites(self) -> dict[str, fits.FamilySites]:
        count = partial(self._site_stages.count, self._units)
        sites = self._work.compute_once("collect", count, dict[str, fits.FamilySites])
        if (notice := out_of_tokens_notice(sites)) and self._work.leads:
            logger.warning(notice)
        fitted = [sites[name] for name in sites if name not in self._settings.held_out]
        if any(family.error_sites for family in fitted):
            return sites
        if texts := sum(sum(family.texts.values()) for family in fitted):
            raise NothingToFitError(
                f"In {texts} training texts the model's likeliest token was never an error, so "
                "there is nothing to correct. Try more hops or other tasks."
            )
        raise NothingToFitError(
            "No training response kept to the template, so none has a first error. "
            f"{notice or 'Try --source gold.'}"
        )

    @cached_property
    def _selectors(self) -> SelectorStages:
        key_types = {name: sites.key_types for name, sites in self._sites.items()}
        return SelectorStages(self._settings, self._work, self._units, self.cover(), key_types)

    @cached_property
    def _labels(self) -> dict[str, fits.LabelCounts]:
        stages = self._selectors
        self._site_stages.label(self._units, stages.heads, stages.key_types)
        labels = self._work.compute_once("label", stages.count, dict[str, fits.LabelCounts])
        if not labels["train"].repairable:
            raise NothingToFitError("No candidate head repairs a training error.")
        return labels

    def _unit_of(self, kind: str) -> str:
        """The name that a selector is stored under."""
        backbone = f"-{digest(self._settings.backbone)[:8]}" if kind == "lora" else ""
        return f"selectors/{kind}-{self._settings.loss}{backbone}"

    def _new_selector(self, kind: str, heads: int) -> TrainableSelector:
        backbone, settings = self._prompted.backbone, self._settings
        if kind == "probe":
            return TrainableProbe(backbone.state_size, heads)
        return TrainableLoraSelector(settings.backbone, heads, backbone.device, settings.seed)

    def _train_selector(self, kind: str) -> fits.SelectorTraining:
        unit, sites = self._unit_of(kind), self._labels["train"].repairable

        def train() -> fits.SelectorTraining:
            return self._selectors.train(unit, self._new_selector(kind, len(self.cover())), sites)

        return self._work.compute_once(unit, train, fits.SelectorTraining)

    def _calibrated_selector(self, kind: str) -> fits.SelectorResult:
        unit, training = self._unit_of(kind), self._train_selector(kind)
        calibrate = partial(self._selectors.calibrate, unit)
        calibration = self._work.compute_once(f"{unit}-tau", calibrate, fits.Calibration)
        return fits.SelectorResult(**dict(training), **dict(calibration))

    @cached_property
    def _scales(self) -> ScaleStage | None:
        settings = self._settings
        problems = scale_problems(self._plan, settings)
        if settings.scale_hops and not problems:
            raise TcrError("This fit was planned without scales. Give their size with --scales.")
        if not problems:
            return None
        hops = settings.scale_hops or self._fitted_hops
        return ScaleStage(self._prompted, self._work, hops, problems, self._settings.seed)

    def _train_scales(self, stage: ScaleStage) -> fits.SolutionTraining:
        return self._work.compute_once(stage.name, stage.train, fits.SolutionTraining)

    def _with_scales(self, report: fits.FitFile, stage: ScaleStage) -> fits.FitFile:
        """The scales are the default if they beat the first selector's vote in their families."""
        scales = stage.calibrate(self._train_scales(stage), self._selectors)
        vote = self._selectors.calibrate(self._unit_of(self._settings.selectors[0]), stage.hops)
        wins = merit(scales) > merit(vote)
        combine = "by-family" if wins else "majority"
        return report.model_copy(update={"scales": scales, "combine": combine})

    @cached_property
    def _focus(self) -> FocusStage | None:
        settings = self._settings
        problems = settings.focus
        if problems is None:
            problems = focus_problems(self._plan, settings)
        if settings.focus_tasks and not problems:
            raise TcrError("This fit was planned without focus. Give its size with --focus.")
        if not problems:
            return None
        return FocusStage(self._prompted, self._work, self._focus_tasks, problems, settings.seed)

    @cached_property
    def _abstaining(self) -> AbstainingStage | None:
        settings, given = self._settings, self._given_bundle
        if not settings.abstaining:
            return None
        hops = settings.hops if given else self._fitted_hops
        tasks = [f"{name}_{count}" for name, counts in hops.items() for count in counts]
        heads = given.heads if given else parse_heads(self.cover())
        return AbstainingStage(
            self._prompted, self._work, tasks, settings.abstaining, heads, settings.seed
        )

    def _write_bundle(
        self, bundle: BundleContents, files: dict[str, bytes], trained: list[str]
    ) -> dict[str, Any]:
        """Adds focus and the abstaining selector, if they are wanted. Returns their figures."""
        figures = {}
        if self._focus:
            bundle, report = self._focus.add_to(bundle)
            files[_CARD] = with_focus(files.get(_CARD, b"").decode(), report).encode()
            files[report.NAME], figures["focus"] = report.to_bytes(indent=1), report.to_json()
            trained = [*trained, self._focus.name]
        if self._abstaining:
            bundle, added = self._abstaining.add_to(bundle)
            files[_CARD] = with_abstaining(files.get(_CARD, b"").decode(), added).encode()
            files[added.NAME], figures["abstaining"] = added.to_bytes(indent=1), added.to_json()
            trained = [*trained, self._abstaining.name]
        if self._work.leads:
            for name in _ADDED_FILES:
                (self._work.out / name).unlink(missing_ok=True)
            self._work.write_results(files | bundle.files())
        # An empty unit, at which the other processes wait until this bundle is written.
        self._work.write_once(f"bundles/{digest(*trained)}", dict)
        return figures

    def _contents(self, report: fits.FitFile) -> BundleContents:
        kinds = self._settings.selectors
        tensors = {kind: self._work.read_tensors(self._unit_of(kind)) for kind in kinds}
        tensors[FINGERPRINT] = sample_weights(self._prompted.backbone.model)
        trained = {kind: TrainedSelector(tau=report.selectors[kind].tau) for kind in kinds}
        if "lora" in trained:
            name = self._settings.backbone
            backbone = str(Path(name).resolve()) if Path(name).exists() else name
            trained["lora"] = TrainedSelector(tau=trained["lora"].tau, backbone=backbone)
        bundle = {
            "model": self._model_shape,
            "heads": report.heads,
            "selector": kinds[0],
            "tau": trained[kinds[0]].tau,
            "source": "Fitted by tcr fit.",
            "prompt": self._prompted.style.to_json(),
            "trained": trained,
        }
        if self._scales and report.scales:
            tensors[SCALES] = self._work.read_tensors(self._scales.name)
            bundle[SCALES] = {"tau": report.scales.tau, "families": list(self._scales.hops)}
            bundle["combine"] = report.combine
        return BundleContents(BundleFile.model_validate(bundle), tensors)


def _run_digest(settings: FitSettings) -> str | None:
    """Of the responses that the fit takes from `--run`, wherever that file now is."""
    if settings.run is None:
        return None
    run = hashlib.sha256()
    for problem, text in settings.run_responses():
        run.update(digest(problem.question, text).encode())
    return run.hexdigest()


def _as_json(results: Mapping[str, Stored]) -> dict[str, Any]:
    return {name: result.to_json() for name, result in results.items()}


def _size(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters())
