"""The line in which a run says which rule it follows, whose it is, and why."""

from lm_eval_tcr.correction.controls import CONTROLS
from lm_eval_tcr.correction.plugins import part_name
from lm_eval_tcr.correction.rule import PAPERS_RULE, Rule

_PLAIN = {"base": "none (plain decoding)", "dola": "DoLa (Chuang et al., 2024)"}


def announcement(rule: Rule) -> str:
    guided = " Decoding is guided, which is not the paper's protocol." * rule.guided
    if rule.mode in _PLAIN:
        return f"Rule: {_PLAIN[rule.mode]}, because the mode is {rule.mode}.{guided}"
    choice = f"{rule.combine} ({_author(rule)}), because {rule.reason}"
    if not rule.triggers:
        line = f"{choice}. It has no trigger: {rule.summary()}"
    elif rule.corrects:
        line = f"{choice}. It triggers {_trigger(rule)}. At a trigger, {rule.summary()}"
    else:
        if rule.corrector is not None:
            line = f"{part_name(rule.corrector)} (yours), because you gave it as `corrector`"
        else:
            control = CONTROLS[rule.mode]
            line = f"{rule.mode} ({control.author}), because you gave mode={rule.mode}"
            line += f". At a trigger, {control.summary}"
        line += f". It triggers {_trigger(rule)}"
        line += f", as does {choice}" * (rule.detector == "entropy")
    return f"Rule: {line}.{guided}"


def _author(rule: Rule) -> str:
    if rule.combine != PAPERS_RULE:
        return "ours, not the paper's"
    ours = {"scope": ("response", "token"), "selector": ("ranked",), "entropy": ("processed",)}
    given = [f"{name}={value}" for name in ours if (value := getattr(rule, name)) in ours[name]]
    return "the paper's" + f", but with our {' and '.join(given)}" * bool(given)


def _trigger(rule: Rule) -> str:
    if rule.detector == "entropy":
        return rule.trigger_summary()
    if rule.detector == "gold":
        return "where the solver sees a first error"
    return f"where your {part_name(rule.detector)} fires"
