"""The figures of `tcr reproduce`."""

from collections import defaultdict

from matplotlib.figure import Figure

from lm_eval_tcr.reporting.figures import style
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.reproductions import MeansByMethod


def sweep(tasks: list[str], shares: MeansByMethod) -> Figure:
    """The paper's Figure 8: each method's share against hops, in a panel for each family."""
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for task in tasks:
        family, _, count = task.rpartition("_")
        families[family][int(count)] = task
    figure, panels = style.panels(len(families), columns=2)
    for axes, (family, by_hops) in zip(panels, families.items(), strict=True):
        lines = {
            method: {
                hops: Estimate(by_task[task].value, by_task[task].ci)
                for hops, task in by_hops.items()
                if task in by_task
            }
            for method, by_task in shares.items()
        }
        style.shares_against_hops(axes, family, sorted(by_hops), lines)
    style.legend(figure)
    return figure
