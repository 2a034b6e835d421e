"""A baseline's plan in words, and its card in Markdown."""

from statistics import mean

from lm_eval_tcr.pipelines import cards
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.storage.baselines import BaselineFile, BaselinePlan

TITLES = {
    "lofit": "LoFiT: offsets on a few attention heads",
    "exp1": "Exp1: the model, trained together with a head classifier",
    "exp3": "Exp3: the model, trained on the right tokens at its errors",
}


def plan_lines(settings: BaselineSettings, plan: BaselinePlan) -> list[str]:
    sites = "tokens" if settings.kind == "lofit" else "errors"
    tasks = [
        f"- {task}: {data.texts:,} texts of the train split, with {data.sites:,} {sites}"
        for task, data in plan.tasks.items()
    ]
    twice = ", for the scales and again for the offsets" * (plan.stages == 2)
    return [
        *tasks,
        f"- epochs: {settings.epochs}; steps: {plan.steps:,}{twice}",
        f"- {plan.tokens:,} tokens to read, forward and back",
    ]


def card(settings: BaselineSettings, report: BaselineFile) -> str:
    lines = plan_lines(settings, report.plan)
    for name, losses in report.losses.items():
        tenth = max(1, len(losses) // 10)
        lines.append(
            f"- training loss of the {name}: {mean(losses[:tenth]):.3g} at the start, and "
            f"{mean(losses[-tenth:]):.3g} at the end"
        )
    opening = cards.opening(TITLES[settings.kind], "baseline", report)
    return cards.document([*opening, "\n".join(lines)])
