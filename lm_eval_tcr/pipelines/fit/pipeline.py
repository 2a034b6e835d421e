"""From a model to a bundle, in stages. Each one first runs what it lacks of those before it."""

import hashlib
import json
import logging
import os
import sys
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.analysis.cover import cover
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.correction.bundles import files_of
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines import hop_search
from lm_eval_tcr.pipelines.fit import budget
from lm_eval_tcr.pipelines.fit.card import card, out_of_tokens_notice
from lm_eval_tcr.pipelines.fit.scale_stage import ScaleStage
from lm_eval_tcr.pipelines.fit.selector_stages import SelectorStages
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.site_stages import SiteStages
from lm_eval_tcr.pipelines.work_folder import WorkFolder, check_out
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runtime.fingerprint import sample_weights
from lm_eval_tcr.storage.bundles import FINGERPRINT, SCALES, BundleFile
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.training import measures
from lm_eval_tcr.training.optimising import Learner
from lm_eval_tcr.training.probe import TrainableProbe

logger = logging.getLogger(__name__)


class NothingToFitError(Exception):
    """A finding, not a fault: the model makes no errors, or none that a head repairs."""


class Fit:
    """Takes the options of `tcr fit`. The model must not change while this object is in use."""

    def __init__(
        self, model: Any, tokenizer: Any, out: str | os.PathLike[str], **settings: Any
    ) -> None:
        self._settings = own = FitSettings.of(settings)
        self._out = Path(out).expanduser()
        check_out(self._out, "fit")
        self._style = PromptStyle.of(own)
        self._prompted = PromptedModel(
            model, tokenizer, self._style, own.gen_kwargs, own.seed, own.max_new_tokens
        )
        for name, hops in (*own.hops.items(), *own.scale_hops.items()):
            self._prompted.request(get_family(name).draw(max(hops, default=1), 0))
        # The backbone is fetched now, so that nothing later needs a network.
        self._lora_cost = (
            _size(self._learner("lora", 1).module) / _size(model) if "lora" in own.selectors else 0
        )
        run = hashlib.sha256()
        for problem, text in own.run_responses():
            run.update(digest(problem.question, text).encode())
        self._identity = own.of_the_data() | self._prompted.identity()
        self._identity["run"] = None if own.run is None else run.hexdigest()
        self._warned = False
        self._work = WorkFolder(self._out / "work")
        self._work.claim("fit", self._identity, model)
        self._work.warn_of_older_errors("fit", self._prompted.vocabulary)

    def collect(self) -> dict[str, Any]:
        """For each family: its sites by type, and its key types."""
        units = self._units
        sites = self._work.once("collect", lambda: self._sites.count(units))
        notice = out_of_tokens_notice(sites)
        if notice and self._work.leads and not self._warned:
            logger.warning(notice)
        self._warned = True
        fitted = [own for name, own in sites.items() if name not in self._settings.held_out]
        if not any(kind["error_sites"] for own in fitted for kind in own["types"].values()):
            texts = sum(sum(own["texts"].values()) for own in fitted)
            raise NothingToFitError(
                f"In {texts} training texts the model's likeliest token was never an error, so "
                "there is nothing to correct. Try more hops or other tasks."
                if texts
                else "No training response kept to the template, so none has a first error. "
                f"{notice or 'Try --source gold.'}"
            )
        return sites

    def locate(self) -> dict[str, Any]:
        """For each key type, as `family/number`: the heads' roles and effects."""
        roles: dict[str, Any] = {}
        self._work.once("model", lambda: {"model": self._model})
        for name, own in self.collect().items():
            if name not in self._settings.held_out:
                roles |= self._sites.locate(name, own["key_types"], self._units)
        return self._work.once("locate", lambda: roles)

    def cover(self) -> list[str]:
        """The candidate heads."""
        roles = self._work.read("locate") if self._work.has("locate") else self.locate()
        heads = self._work.once("cover", lambda: cover(roles, self._settings.heads))
        if not heads:
            sites = sum(role["error_sites"] for role in roles.values())
            raise NothingToFitError(
                f"Knocking out one head repaired none of the {sites} errors that were scanned, so "
                "TCR has nothing to offer here. A larger --budget or --scan exact may find a head."
            )
        return heads

    def label(self) -> dict[str, Any]:
        """For each part of the data: its errors, those dropped, and each head's repairs."""
        self._sites.label(self._units, self.cover(), self._selectors.key_types)
        labels = self._work.once("label", self._selectors.count)
        if labels["train"]["errors"] == labels["train"]["dropped"]:
            raise NothingToFitError("No candidate head repairs a training error.")
        return labels

    def train(self) -> dict[str, Any]:
        """For each selector: Hit@1 and the training curves."""
        counts = self.label()["train"]

        def train(kind: str) -> dict[str, Any]:
            learner = self._learner(kind, len(self.cover()))
            sites = counts["errors"] - counts["dropped"]
            return self._selectors.train(self._name(kind), learner, sites)

        kinds = self._settings.selectors
        return {kind: self._work.once(self._name(kind), partial(train, kind)) for kind in kinds}

    def scale(self) -> dict[str, Any] | None:
        """What the heads' scales were trained on, and their curve; None if there are none."""
        self.collect()
        return self._work.once(self._scales.name, self._scales.train) if self._scales else None

    def calibrate(self) -> dict[str, Any]:
        """Chooses `tau` and `combine`, writes the bundle, and returns what its card reports."""
        calibrate = lambda kind: self._selectors.calibrate(self._name(kind))  # noqa: E731
        selectors = {
            kind: own | self._work.once(f"{self._name(kind)}-tau", partial(calibrate, kind))
            for kind, own in self.train().items()
        }
        report = {
            "format": BundleFile.VERSION,
            "model": self._prompted.backbone.model.name_or_path,
            "fingerprint": self._identity["weights"],
            "heads": "+".join(self.cover()),
            "settings": {key: value for key, value in self._identity.items() if key != "weights"}
            | {"loss": self._settings.loss, "held_out": self._settings.held_out}
            | ({"backbone": self._settings.backbone} if "lora" in selectors else {}),
            "plan": asdict(self._plan),
            "sites": self.collect(),
            "labels": self.label(),
            "selectors": selectors,
        }
        trained = list(map(self._name, selectors))
        if self._scales:
            scales = (self.scale() or {}) | self._scales.calibrate(self._selectors)
            vote = self._selectors.calibrate(trained[0], self._scales.hops)
            wins = _best_net(scales) > _best_net(vote)
            report |= {"scales": scales, "combine": "by-family" if wins else "majority"}
            trained.append(self._scales.name)
        if self._work.leads:
            self._write_bundle(report)
        self._work.once(f"bundles/{digest(*trained)}", dict)
        return report

    @property
    def _model(self) -> dict[str, Any]:
        backbone = self._prompted.backbone
        shape = {"layers": backbone.layer_count, "heads": backbone.head_count}
        return {"name": backbone.model.name_or_path} | shape

    @cached_property
    def _plan(self) -> budget.Plan:
        plan = budget.Plan(**self._work.once("plan", lambda: asdict(self._make_plan())))
        if self._work.leads:
            print(budget.describe(plan, self._settings), file=sys.stderr)
        return plan

    def _make_plan(self) -> budget.Plan:
        passes, tried, chosen = Passes(self._prompted), [], {}
        with self._work.progress("Trying hop counts", len(self._settings.hops), 0) as bar:
            for name, given in self._settings.hops.items():

                def run_trial(hops: int, name: str = name) -> hop_search.Trial:
                    trial = partial(
                        hop_search.trial, passes, get_family(name), hops, self._settings.seed
                    )
                    tried.append(self._work.once(f"trials/{name}_{hops}", trial))
                    return tried[-1]

                chosen[name] = list(map(run_trial, given)) or hop_search.search(
                    self._prompted, get_family(name), run_trial
                )
                bar.update()
        shape = self._prompted.backbone.layer_count, self._prompted.backbone.head_count
        return budget.make_plan(
            self._settings, chosen, tried, shape, self._lora_cost, self._work.processes
        )

    @cached_property
    def _sites(self) -> SiteStages:
        return SiteStages(self._prompted, self._settings, self._plan, self._work)

    @cached_property
    def _units(self) -> list[str]:
        return self._sites.collect()

    @cached_property
    def _selectors(self) -> SelectorStages:
        key_types = {name: own["key_types"] for name, own in self.collect().items()}
        return SelectorStages(self._settings, self._work, self._units, self.cover(), key_types)

    @cached_property
    def _scales(self) -> ScaleStage | None:
        own, plan = self._settings, self._plan
        problems = budget.scale_problems(plan, own)
        if own.scale_hops and not problems:
            raise TcrError("This fit was planned without scales. Give their size with --scales.")
        hops = own.scale_hops or {
            name: [trial["hops"] for trial in trials]
            for name, trials in plan.trials.items()
            if name not in own.held_out
        }
        return (
            ScaleStage(self._prompted, self._work, hops, problems, own.seed) if problems else None
        )

    def _name(self, kind: str) -> str:
        backbone = f"-{digest(self._settings.backbone)[:8]}" if kind == "lora" else ""
        return f"selectors/{kind}-{self._settings.loss}{backbone}"

    def _learner(self, kind: str, heads: int) -> Learner:
        backbone = self._prompted.backbone
        if kind == "probe":
            return TrainableProbe(backbone.config.hidden_size, heads)
        from lm_eval_tcr.training.lora import TrainableLoraSelector

        return TrainableLoraSelector(
            self._settings.backbone, heads, backbone.device, self._settings.seed
        )

    def _write_bundle(self, report: dict[str, Any]) -> None:
        backbone, first = self._prompted.backbone, self._settings.selectors[0]
        tensors = {kind: self._work.read_tensors(self._name(kind)) for kind in report["selectors"]}
        tensors[FINGERPRINT] = sample_weights(backbone.model)
        rule = {}
        if self._scales:
            tensors[SCALES] = self._work.read_tensors(self._scales.name)
            scales = {"tau": report["scales"]["tau"], "families": list(self._scales.hops)}
            rule = {"combine": report["combine"], SCALES: scales}
        trained = {kind: {"tau": own["tau"]} for kind, own in report["selectors"].items()}
        if "lora" in trained:
            name = self._settings.backbone
            trained["lora"]["backbone"] = str(Path(name).resolve()) if Path(name).exists() else name
        bundle = {
            "model": self._model,
            "heads": report["heads"],
            "selector": first,
            "tau": trained[first]["tau"],
            **rule,
            "source": "Fitted by tcr fit.",
            "prompt": self._style.to_json(),
            "trained": trained,
        }
        write_whole(self._out / "README.md", card(report).encode())
        write_whole(self._out / "fit.json", (json.dumps(report, indent=1) + "\n").encode())
        for name, data in files_of(BundleFile.model_validate(bundle), tensors).items():
            write_whole(self._out / name, data)


def _best_net(calibrated: dict[str, Any]) -> int:
    """On the half of the validation problems that chooses."""
    return max(map(measures.net, calibrated["by_tau"]["validation"]), default=0)


def _size(model: Any) -> int:
    return sum(weight.numel() for weight in model.parameters())
