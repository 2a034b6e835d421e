"""From what the user gave and what the bundle holds to the one `Rule` that a run follows."""

from dataclasses import fields
from typing import Any

from lm_eval_tcr.correction.bundles import Bundle
from lm_eval_tcr.correction.plugins import BUILT_IN_DETECTORS, load_part
from lm_eval_tcr.correction.rule import CORRECTING_MODES, PAPERS_RULE, Rule
from lm_eval_tcr.correction.rules import rules
from lm_eval_tcr.correction.settings import PLAIN_MODES, Settings
from lm_eval_tcr.decoding.dola import candidate_layers
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.bundles import ABSTAINING

# These say how knockouts vote, so to give one is to ask for the vote.
_VOTE_SETTINGS = ("heads", "selector", "votes", "scope", "corrector")
_NOUNS = {ABSTAINING: "an abstaining selector"}


def resolve(settings: Settings, bundle: Bundle | None, config: Any = None) -> Rule:
    """A setting beats the bundle, and the bundle beats the default. DoLa needs the `config`."""
    names = {field.name for field in fields(Rule)}
    given = {name: value for name, value in settings if name in names and value is not None}
    combine, reason = _choose_rule(settings, bundle)
    kind = rules()[combine]
    offered = kind.defaults_from(bundle, given) if bundle else {}
    may_skip = settings.skip_basic and settings.heads is None
    if bundle and may_skip and settings.mode in CORRECTING_MODES:
        offered["skipped_heads"] = bundle.basic
    values: dict[str, Any] = {name: value for name, value in offered.items() if value is not None}
    values |= given | {"combine": combine, "reason": reason, "bundle": bundle}
    values["dola_layers"] = candidate_layers(settings.mode, settings.dola_layers, config)
    if settings.mode in PLAIN_MODES:
        values["detector"] = None
        return Rule(**values)
    if kind.weights and not (bundle and bundle.has(kind.weights)):
        raise TcrError(
            f"combine={combine} needs a bundle with {_NOUNS.get(kind.weights, kind.weights)}, and "
            "this model has none. "
            f"Train one with `tcr fit MODEL --out DIR --{kind.weights} 100`, or use "
            "combine=majority."
        )
    if settings.scales_tau is not None and "scales_tau" not in offered:
        raise TcrError(f"combine={combine} takes no `scales_tau`. Its threshold is `tau`.")
    return kind(
        **values | dict(kind.fixed) | (_parts(settings) if kind.triggers else {"detector": None})
    )


def _choose_rule(settings: Settings, bundle: Bundle | None) -> tuple[str, str]:
    if settings.combine is not None:
        return settings.combine, f"you gave combine={settings.combine}"
    if bundle is None and settings.heads is not None:
        return PAPERS_RULE, "you gave `heads`, which sets any shipped bundle and its rule aside"
    if bundle is None or bundle.combine in (None, PAPERS_RULE):
        return PAPERS_RULE, "it is the default"
    preferred = str(bundle.combine)
    asking = [name for name in _VOTE_SETTINGS if getattr(settings, name) is not None]
    if settings.detector not in (None, *BUILT_IN_DETECTORS):
        asking.append("detector")  # It may ask for the selector's heads.
    if asking:
        return PAPERS_RULE, (
            f"you gave `{asking[0]}`, which changed the rule: without it, the bundle "
            f"{bundle.name} would use {preferred}"
        )
    if not rules()[preferred].triggers and settings.trigger_setting:
        return bundle.rule_with_trigger or PAPERS_RULE, (
            f"you gave {settings.trigger_setting}, which needs a trigger: without it, the bundle "
            f"{bundle.name} would use {preferred}"
        )
    return preferred, f"the bundle {bundle.name} prefers it (combine=majority is the paper's)"


def _parts(settings: Settings) -> dict[str, Any]:
    detector, corrector = settings.detector, settings.corrector
    if detector is None:
        detector = "gold" if settings.mode == "tcr-gold" else "entropy"
    return {
        "detector": detector if detector in BUILT_IN_DETECTORS else load_part("detector", detector),
        "corrector": None if corrector is None else load_part("corrector", corrector),
    }
