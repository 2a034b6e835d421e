"""The report's sections on accuracy, error types and the error rate at each hop."""

from collections import defaultdict
from functools import partial
from typing import Any

from lm_eval_tcr.reporting import figures
from lm_eval_tcr.reporting.sections import Block, Cell, Chart, Section, Table
from lm_eval_tcr.runs import summaries
from lm_eval_tcr.runs.pooling import Run, task_order
from lm_eval_tcr.runs.samples import ANSWER, CHAIN, ERROR_PREFIX, OUT_OF_TOKENS, hop_task
from lm_eval_tcr.runs.verdicts import KEY_TYPE_PERCENT
from lm_eval_tcr.stats import Estimate

TITLES = {ANSWER: "final answer right", CHAIN: "whole chain right"}
_UNJUDGED = {"off_template": "////", "incomplete": "...."}
_BESIDE = (CHAIN, *_UNJUDGED, OUT_OF_TOKENS)
Tasks = dict[int, str]  # of one family, by hops


def all_tasks(runs: list[Run]) -> list[str]:
    return sorted({task for run in runs for task in run.tasks}, key=task_order)


def _families(runs: list[Run]) -> dict[str, Tasks]:
    families: dict[str, Tasks] = defaultdict(dict)
    for task in all_tasks(runs):
        if ours := hop_task(task):
            families[ours[0].name][ours[1]] = task
    return families


def type_title(metric: str) -> str:
    return metric.removeprefix(ERROR_PREFIX).replace("_", " ")


def accuracy_section(runs: list[Run], metric: str | None) -> Section:
    blocks: list[Block] = [
        Chart(
            f"accuracy-{family}",
            f"{family}: accuracy against hops, with 95% intervals.",
            partial(_accuracy, runs, family, tasks),
        )
        for family, tasks in _families(runs).items()
    ]
    rows: list[list[Cell]] = []
    for task in all_tasks(runs):
        for run in (run for run in runs if task in run.tasks):
            log = run.tasks[task]
            own = metric if metric and metric in log.metrics else log.usual_metric
            title = own + f" ({log.filter})" * (log.filter != "none")
            shares = [summaries.estimate(log, name) for name in (own, *_BESIDE)]
            rows.append([task, run.name, len(log.by_problem()), len(log.samples), title, *shares])
    header = ["task", "run", "problems", "responses", "metric", "value", *_BESIDE]
    caption = "Shares in %, with Wilson's 95% intervals over problems."
    return Section("Accuracy", [*blocks, Table("accuracy", caption, header, rows)])


def error_section(runs: list[Run]) -> Section:
    blocks: list[Block] = []
    for family, tasks in _families(runs).items():
        caption = (
            f"{family}: how the chains fail. A key type has {KEY_TYPE_PERCENT}% or more of the "
            "first errors, in some run at some hop count."
        )
        blocks.append(Chart(f"error-types-{family}", caption, partial(_types, runs, tasks)))
    rows: list[list[Cell]] = []
    for task in all_tasks(runs):
        for run in (run for run in runs if task in run.tasks):
            shares = summaries.error_shares(run.tasks[task])
            key, total = summaries.key_types(shares), sum(own.value for own in shares.values())
            for name, own in shares.items():
                of_errors, mark = Estimate(own.value / total), "key" * (name in key)
                rows.append([task, run.name, type_title(name), own, of_errors, mark])
    header = ["task", "run", "type", "of responses", "of errors", "key"]
    table = Table("error-types", "First errors in %, with 95% intervals.", header, rows)
    return Section("Error types", [*blocks, table] if rows else blocks)


def hop_section(runs: list[Run]) -> Section:
    blocks: list[Block] = []
    rows: list[list[Cell]] = []
    for family, tasks in _families(runs).items():
        rates = {
            hops: [summaries.error_rates(r.tasks[task]) if task in r.tasks else {} for r in runs]
            for hops, task in tasks.items()
        }
        caption = (
            f'{family}: first errors among the chains that reached each hop, with 95% bands. "end" '
            "is all that follows the last hop."
        )
        if any(map(any, rates.values())):
            draw = partial(_hop_rates, runs, tasks, rates)
            blocks.append(Chart(f"hop-errors-{family}", caption, draw))
        rows += [
            [tasks[hops], run.name, "end" if hop > hops else str(hop), problems, rate]
            for hops, own in rates.items()
            for run, by_hop in zip(runs, own, strict=True)
            for hop, (rate, problems) in by_hop.items()
        ]
    header = ["task", "run", "hop", "problems that reach it", "error rate"]
    table = Table(
        "hop-errors", "The error rate at each hop in %, with 95% intervals.", header, rows
    )
    return Section("Error rate by hop", [*blocks, table] if rows else [])


def _accuracy(runs: list[Run], family: str, tasks: Tasks) -> Any:
    figure, both = figures.panels(2, size=(4.2, 2.9))
    for axes, (metric, title) in zip(both, TITLES.items(), strict=True):
        lines = {
            run.name: {
                hops: own
                for hops, task in tasks.items()
                if task in run.tasks and (own := summaries.estimate(run.tasks[task], metric))
            }
            for run in runs
        }
        figures.shares_against_hops(axes, f"{family}: {title}", list(tasks), lines)
    figures.legend(figure)
    return figure


def _types(runs: list[Run], tasks: Tasks) -> Any:
    logs = [
        (run, {hops: run.tasks[task] for hops, task in tasks.items() if task in run.tasks})
        for run in runs
    ]
    logs = [(run, own) for run, own in logs if own]
    shares = [{hops: summaries.error_shares(log) for hops, log in own.items()} for _, own in logs]
    key = sorted({k for own in shares for s in own.values() for k in summaries.key_types(s)})
    figure, panels = figures.panels(len(logs), size=(4.2, 3.1))
    for axes, (run, own), errors in zip(panels, logs, shares, strict=True):

        def heights(*names: str, own: Any = own) -> list[float]:
            columns = ([summaries.estimate(log, name) for name in names] for log in own.values())
            return [100 * sum(share.value for share in column if share) for column in columns]

        others = {name for found in errors.values() for name in found} - set(key)
        layers: list[tuple[str, list[float], dict[str, Any]]] = [
            (type_title(name), heights(name), {"color": figures.series(n)["color"]})
            for n, name in enumerate(key)
        ]
        layers.append(("other types", heights(*others), {"color": figures.LIGHT_GREY}))
        for name, hatch in _UNJUDGED.items():
            blank = {"color": "white", "hatch": hatch, "edgecolor": figures.GREY, "linewidth": 0}
            layers.append((name.replace("_", " "), heights(name), blank))
        places, bottom = [list(tasks).index(hops) for hops in own], [0.0] * len(own)
        for title, values, style in layers:
            axes.bar(places, values, 0.6, bottom, label=figures.label(title), **style)
            bottom = [below + value for below, value in zip(bottom, values, strict=True)]
        axes.set(title=figures.label(run.name), xlabel="hops", ylabel="% of responses")
        axes.set(ylim=(0, 100), xlim=(-0.7, len(tasks) - 0.3))
        axes.set_xticks(range(len(tasks)), map(str, tasks))
    figures.legend(figure)
    return figure


def _hop_rates(runs: list[Run], tasks: Tasks, rates: dict[int, list[dict[int, Any]]]) -> Any:
    figure, panels = figures.panels(len(tasks))
    for axes, (hops, task) in zip(panels, tasks.items(), strict=True):
        for index, (run, own) in enumerate(zip(runs, rates[hops], strict=True)):
            if own:
                values, low, high = zip(*(rate.numbers for rate, _ in own.values()), strict=True)
                style = figures.series(index)
                axes.plot(list(own), values, markersize=3, label=figures.label(run.name), **style)
                axes.fill_between(list(own), low, high, color=style["color"], alpha=0.13, lw=0)
        step = max(1, round(hops / 6))
        ticks = [hop for hop in range(step, hops + 1, step) if hops + 1 - hop > step / 2]
        axes.set_xticks([*ticks, hops + 1], [*map(str, ticks), "end"])
        axes.set(title=task, xlabel="hop", ylabel="first errors, %", ylim=(0, None))
    figures.legend(figure)
    return figure
