"""The methods that are compared, each as the arguments of `tcr-hf` that make it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lm_eval_tcr.correction.bundles import Bundle
from lm_eval_tcr.correction.resolve import resolve
from lm_eval_tcr.correction.rule import Rule
from lm_eval_tcr.correction.settings import PLAIN_MODES, Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.runs.cells import METHODS, Cell
from lm_eval_tcr.runtime.gates import heads_text
from lm_eval_tcr.storage.fits import FitFile
from lm_eval_tcr.storage.reproductions import HitRatesBySelector

# The baselines with an adapter to train. The last two train on the errors in a fit's work folder.
TRAINED, TRAINED_ON_A_FIT = ("lofit", "exp1", "exp3"), ("exp1", "exp3")
_BASELINES = (*TRAINED, "exp2")
_NEED_A_BUNDLE = ("ours", "focus", "random", "random-gold")
_PAPERS_RULE = "majority"
# The methods that trigger where the paper's rule does.
_PAPERS_RULE_AND_ABLATIONS = {
    "rr": {"mode": "rr"},
    "sham": {"mode": "sham"},
    "random": {"mode": "tcr", "selector": "random"},
    "tcr": {"mode": "tcr"},
    "random-gold": {"mode": "tcr-gold", "selector": "random"},
    "tcr-gold": {"mode": "tcr-gold"},
    "exp2": {"mode": "tcr", "selector": "probe"},
}


def needs_bundle(settings: ReproduceSettings) -> bool:
    if settings.task_heads:
        return False
    if settings.baselines or not settings.methods:
        return True
    # `rr` and `sham` take only their threshold from it.
    without = {*PLAIN_MODES, "lofit", *(() if settings.tau is None else ("rr", "sham"))}
    return not without.issuperset(settings.methods)


@dataclass
class Methods:
    settings: ReproduceSettings
    # None where none is needed, and until it is fitted.
    bundle: Bundle | None
    # For each baseline that has been trained, the arguments that load it.
    adapters: dict[str, dict[str, Any]]

    @property
    def names(self) -> list[str]:
        """Refuses a method that was asked for by name and can't be run."""
        for method in self.settings.methods:
            if reason := self._why_impossible(method):
                raise TcrError(f"The method {method} {reason}. Leave it out of --methods.")
        return [method for method in self._wanted() if method not in self.left_out]

    @property
    def left_out(self) -> dict[str, str]:
        """The usual methods that are not run, each with the reason."""
        return {
            method: reason
            for method in self._wanted()
            if method not in self.settings.methods
            and (reason := self._why_impossible(method) or self._why_redundant(method))
        }

    def is_ready(self, method: str) -> bool:
        """Whether all that it needs has been fitted or trained."""
        if method in TRAINED:
            return method in self.adapters
        return method in PLAIN_MODES or bool(self.bundle) or not needs_bundle(self.settings)

    def model_args(self, cell: Cell) -> dict[str, Any]:
        method, settings = cell.method, self.settings
        if method in PLAIN_MODES:
            return {"mode": method}
        if method == "exp1" and settings.tau is not None:
            return self.adapters[method] | {"tau": settings.tau}
        if method in TRAINED:
            return self.adapters[method]
        heads = {"bundle": self.bundle.name} if self.bundle else {}
        if method in ("ours", "focus"):
            # A setting of the vote would bring the paper's rule back.
            unset = dict.fromkeys({"votes", "scope"} & set(settings.model_args))
            if method == "focus":  # It has no trigger.
                unset |= {"entropy": "raw", "scales_tau": None}
            combine = self.bundle and self.bundle.rule_with_trigger if method == "ours" else method
            return {"mode": "tcr", "combine": combine} | heads | unset
        if head := settings.task_heads.get(cell.family):
            heads = {"heads": head, "selector": "ranked"}
        arguments = _PAPERS_RULE_AND_ABLATIONS[method]
        # Spelled out, since an ablation's selector could take another threshold from the bundle.
        tau = self._papers_rule(arguments["selector"] if method == "exp2" else None).tau
        return heads | arguments | {"combine": _PAPERS_RULE, "tau": tau}

    def seeds(self, method: str) -> list[int]:
        """A method that draws no random number is run once."""
        draws_heads = method in ("random", "random-gold")
        if self.bundle and method in ("tcr", "tcr-gold"):
            draws_heads = self._papers_rule().selector == "random"
        return self.settings.seeds if self.settings.sampled or draws_heads else [0]

    def hit_rates(self) -> HitRatesBySelector | None:
        """Table 1, as the bundle's fit measured it. A bundle need not have a fit's report."""
        bundle = self.bundle
        if bundle and bundle.trained:
            with suppress(TcrError, KeyError):
                fit = FitFile.read(bundle.folder / FitFile.NAME)
                if fit.heads == heads_text(bundle.heads):
                    return {name: fit.selectors[name].hit_at_1 for name in bundle.trained}
        return None

    def _papers_rule(self, selector: str | None = None) -> Rule:
        given = Settings(combine=_PAPERS_RULE, selector=selector, tau=self.settings.tau)
        return resolve(given, self.bundle)

    def _wanted(self) -> list[str]:
        settings = self.settings
        usual = ["base", "tcr"] if settings.task_heads else set(METHODS) - set(_BASELINES)
        wanted = {*(settings.methods or usual), *(_BASELINES if settings.baselines else ())}
        return [method for method in METHODS if method in wanted]

    def _why_impossible(self, method: str) -> str | None:
        bundle, settings = self.bundle, self.settings
        if settings.task_heads and method in (*_NEED_A_BUNDLE, *_BASELINES):
            return "needs a bundle, and this protocol has one head for each task"
        if bundle is None:
            weights = {"ours": "scales", "focus": "focus"}.get(method)
            if weights and getattr(FitSettings.of(settings.fit_options([])), weights) == 0:
                return f"needs {weights}, which --fit-args {weights}=100 would train"
            return None
        if method == "focus" and not bundle.focus:
            return "needs a bundle with focus"
        if method == "ours" and bundle.rule_with_trigger in (None, _PAPERS_RULE):
            return "needs a bundle that prefers another rule to the paper's"
        if method == "exp2" and "probe" not in bundle.trained:
            return "needs a bundle with a probe"
        if method in TRAINED_ON_A_FIT and not (bundle.folder / "work" / "label.json").is_file():
            return "needs a bundle that still has its fit's work folder"
        return None

    def _why_redundant(self, method: str) -> str | None:
        if method == "sham" and not self.settings.sampled:
            return "equals base unless it samples"
        selector = _PAPERS_RULE_AND_ABLATIONS.get(method, {}).get("selector")
        if self.bundle and selector == self._papers_rule().selector:
            return "has the bundle's own selector, so tcr or tcr-gold is the same"
        return None
