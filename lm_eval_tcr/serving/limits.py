"""The rules and settings that adapters can't carry. Each is refused, and none is replaced."""

from lm_eval_tcr.correction.plugins import BUILT_IN_DETECTORS
from lm_eval_tcr.correction.rule import PAPERS_RULE, Rule
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.bundles import TRAINED_SELECTORS

_SCALES = "has scales that act from the prompt's last token on, and an adapter acts on every token"
_RULES = {
    "focus": "is a bias on attention, which no adapter can hold",
    "rescale": _SCALES,
    "by-family": _SCALES,
    "abstaining": "reads hidden states, which a server doesn't give",
}
_SELECTORS = {
    "probe": "reads hidden states, which a server doesn't give",
    "lora": "runs a second model beside the decoder",
}


def why_not_the_rule(combine: str) -> str:
    return f"combine={combine} {_RULES.get(combine, 'is not the vote of knockouts')}"


def why_not_the_selector(selector: str) -> str:
    return f"selector={selector} {_SELECTORS[selector]}"


def check_settings(settings: Settings) -> None:
    """Of what the user gave, so that no model or bundle need be read first."""
    faults = {
        "mode=dola contrasts layers, which a server doesn't show": settings.mode == "dola",
        "guided=true masks tokens at each step, so a server can't write ahead": settings.guided,
        "entropy=processed needs all of the logits": settings.entropy != "raw",
        f"scope={settings.scope} spares the prompt, and an adapter acts on every token": (
            settings.scope not in (None, "context")
        ),
        "Your own detector or corrector may read logits and hidden states": (
            settings.corrector is not None or settings.detector not in (None, *BUILT_IN_DETECTORS)
        ),
    }
    if settings.combine not in (None, PAPERS_RULE):
        faults[why_not_the_rule(str(settings.combine))] = True
    if settings.selector in TRAINED_SELECTORS:
        faults[why_not_the_selector(str(settings.selector))] = True
    for fault, applies in faults.items():
        if applies:
            raise TcrError(f"{fault}. Leave it out, or use --model tcr-hf.")


def check_rule(rule: Rule) -> None:
    """Of what the bundle filled in. A control uses its rule's trigger, so it is held to it too."""
    if rule.mode == "base":
        return
    faults = {}
    if rule.combine != PAPERS_RULE:
        faults[f"combine={PAPERS_RULE}"] = why_not_the_rule(rule.combine)
    # Other rules have no selector, but the vote would take the bundle's.
    selector = rule.selector or (rule.bundle and rule.bundle.selector)
    if rule.corrects and selector in TRAINED_SELECTORS:
        faults["selector=ranked"] = why_not_the_selector(str(selector))
    if faults:
        raise TcrError(
            f"A server can't follow the bundle {rule.bundle and rule.bundle.name}: its "
            f"{', and its '.join(faults.values())}.\nFor the paper's vote, add {','.join(faults)}, "
            "or give the folder of `tcr export` as the bundle. For the bundle's own rule, use "
            "--model tcr-hf."
        )
