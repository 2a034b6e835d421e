"""The methods that are compared, each as the arguments of `tcr-hf` that make it."""

import json
from dataclasses import dataclass, field
from typing import Any

from lm_eval_tcr.correction.bundles import Bundle
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.runs.cells import METHODS

TRAINED = ("lofit", "exp1", "exp3")
_FROM_A_FIT = ("exp1", "exp3")
_BASELINES = (*TRAINED, "exp2")
_OF_THE_PAPER = {
    "rr": {"mode": "rr"},
    "sham": {"mode": "sham"},
    "random": {"mode": "tcr", "selector": "random"},
    "tcr": {"mode": "tcr"},
    "random-gold": {"mode": "tcr-gold", "selector": "random"},
    "tcr-gold": {"mode": "tcr-gold"},
    "exp2": {"mode": "tcr", "selector": "probe"},
}


def needs_bundle(settings: ReproduceSettings) -> bool:
    """`rr` and `sham` take only their threshold from it."""
    without = {"base", "dola", "lofit", *(() if settings.tau is None else ("rr", "sham"))}
    listed = settings.methods and not settings.baselines
    return not settings.task_heads and not (listed and set(settings.methods) <= without)


def needs_labels(settings: ReproduceSettings) -> bool:
    """Whether a baseline trains on a fit's work folder, which no shipped bundle has."""
    return settings.baselines or not set(_FROM_A_FIT).isdisjoint(settings.methods)


@dataclass
class Methods:
    """`bundle` is None where none is needed, and until it is fitted."""

    settings: ReproduceSettings
    bundle: Bundle | None
    # For each baseline that has been trained, the arguments that load it.
    trained: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        for name in self.settings.methods:
            if lack := self._lack(name):
                raise TcrError(f"The method {name} {lack}. Leave it out of --methods.")
        return [name for name in self._asked if name not in self.left_out]

    @property
    def left_out(self) -> dict[str, str]:
        """Why, for each one that is usual but was not asked for by name."""
        unnamed = (name for name in self._asked if name not in self.settings.methods)
        return {name: why for name in unnamed if (why := self._lack(name) or self._copy(name))}

    def is_ready(self, method: str) -> bool:
        """Whether all that it needs has been fitted or trained."""
        if method in TRAINED:
            return method in self.trained
        return method in ("base", "dola") or bool(self.bundle) or not needs_bundle(self.settings)

    def arguments(self, method: str, task: str) -> dict[str, Any]:
        if method in ("base", "dola"):
            return {"mode": method}
        if method in TRAINED:
            own_tau = method != "exp1" or self.settings.tau is None
            return self.trained[method] | ({} if own_tau else {"tau": self.settings.tau})
        source: dict[str, Any] = {"bundle": self.bundle.name} if self.bundle else {}
        if method == "ours":
            # A setting of the vote would bring the paper's rule back.
            unset = dict.fromkeys({"votes", "scope"} & set(self.settings.model_args))
            return {"mode": "tcr", "combine": self.bundle and self.bundle.combine} | source | unset
        if head := self.settings.task_heads.get(task.rpartition("_")[0]):
            source = {"heads": head, "selector": "ranked"}
        own = _OF_THE_PAPER[method]
        # The ablations must trigger where the paper's TCR does, whatever else the bundle holds.
        tau = self._vote(own["selector"] if method == "exp2" else None).tau
        return source | own | {"combine": "majority", "tau": tau}

    def seeds(self, method: str) -> list[int]:
        """A method that draws no random number is run once."""
        unselected = self.bundle is not None and self._vote().selector == "random"
        draws = method.startswith("random") or (unselected and method in ("tcr", "tcr-gold"))
        return self.settings.seeds if self.settings.sampled or draws else [0]

    def hit_rates(self) -> dict[str, Any] | None:
        """Table 1, by selector, as the bundle's fit measured it."""
        if self.bundle is None or not self.bundle.trained:
            return None
        try:
            report = json.loads((self.bundle.folder / "fit.json").read_bytes())
            hits = {kind: report["selectors"][kind]["hit_at_1"] for kind in self.bundle.trained}
            return hits if report["heads"] == "+".join(map(str, self.bundle.heads)) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _vote(self, selector: str | None = None) -> Rule:
        given = Settings(combine="majority", selector=selector, tau=self.settings.tau)
        return resolve(given, self.bundle)

    @property
    def _asked(self) -> list[str]:
        settings = self.settings
        usual = ["base", "tcr"] if settings.task_heads else set(METHODS) - set(_BASELINES)
        asked = {*(settings.methods or usual), *(_BASELINES if settings.baselines else ())}
        return [name for name in METHODS if name in asked]

    def _lack(self, method: str) -> str | None:
        bundle, settings = self.bundle, self.settings
        if settings.task_heads and method in ("ours", "random", "random-gold", *_BASELINES):
            return "needs a bundle, and this protocol has one head for each task"
        if bundle is None:
            unscaled = method == "ours" and FitSettings.of(settings.of_the_fit([])).scales == 0
            return "needs scales, which --fit-args scales=100 would train" if unscaled else None
        if method == "ours" and bundle.combine in (None, "majority"):
            return "needs a bundle that prefers another rule to the paper's"
        if method == "exp2" and "probe" not in bundle.trained:
            return "needs a bundle with a probe"
        if method in _FROM_A_FIT and not (bundle.folder / "work" / "label.json").is_file():
            return "needs a bundle that still has its fit's work folder"
        return None

    def _copy(self, method: str) -> str | None:
        if method == "sham" and not self.settings.sampled:
            return "equals base unless it samples"
        selector = _OF_THE_PAPER.get(method, {}).get("selector")
        if self.bundle and selector == self._vote().selector:
            return "has the bundle's own selector, so tcr or tcr-gold is the same"
        return None
