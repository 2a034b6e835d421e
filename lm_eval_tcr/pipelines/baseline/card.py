"""A baseline's plan, and its card in Markdown."""

import json
from statistics import mean
from typing import Any

from lm_eval_tcr.reporting.terminal import printable

_TITLES = {
    "lofit": "LoFiT: offsets on a few attention heads",
    "exp1": "Exp1: the model, trained together with a head classifier",
    "exp3": "Exp3: the model, trained on the right tokens at its errors",
}


def describe_plan(settings: dict[str, Any], plan: dict[str, Any]) -> str:
    unit = "tokens" if settings["kind"] == "lofit" else "errors"
    tasks = [
        f"- {task}: {own['texts']:,} texts of the train split, with {own['sites']:,} {unit}"
        for task, own in plan["tasks"].items()
    ]
    twice = ", for the scales and again for the offsets" * (plan["stages"] == 2)
    return "\n".join(
        [
            _TITLES[settings["kind"]],
            *tasks,
            f"- epochs: {settings['epochs']}; steps: {plan['steps']:,}{twice}",
            f"- {plan['tokens']:,} tokens to read, forward and back",
        ]
    )


def card(report: dict[str, Any]) -> str:
    title, *plan = describe_plan(report["settings"], report["plan"]).splitlines()
    lines = [f"# {title}", "", "Written by `tcr baseline`. `baseline.json` has every figure.", ""]
    for key in ("model", "fingerprint", "heads", "settings"):
        if report[key]:
            # As a code block, so that a name or a system prompt is never read as markup.
            lines.append(f"    {key}: {printable(json.dumps(report[key]))}")
    lines += ["", *plan]
    for name, losses in report["losses"].items():
        some = max(1, len(losses) // 10)
        lines.append(
            f"- training loss of the {name}: {mean(losses[:some]):.3g} at the start, and "
            f"{mean(losses[-some:]):.3g} at the end"
        )
    return "\n".join(lines) + "\n"
