"""A reproduction's figures as sections, with the paper's values on separate rows.

Those stand under `exact_match_valid`, which is its measure. They leave out its ablations and
Figure 8.
"""

from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.reporting import exports
from lm_eval_tcr.reporting.figures import of_reproductions as figures
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.sections import (
    METRIC_TITLES,
    Block,
    Chart,
    Notice,
    Rows,
    Section,
    Table,
    estimate_of,
    type_title,
)
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runs.reproduction import AVERAGE, VALID
from lm_eval_tcr.runs.run import ANSWER, CHAIN
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.reproductions import REPORT_FILE, Accuracy, Mean, MeansByMethod, Report

HERE, PAPER = "measured here", "THE PAPER"
_TITLES = METRIC_TITLES | {
    VALID: "final answer right, of the responses with steps (the paper's measure)"
}
_SHOWN_SETTINGS = (
    *("selector", "combine", "tau", "votes", "scope", "heads", "trained_on", "seeds"),
    *("scaled_families", "scales_tau", "skipped_heads"),
)
_DISTRIBUTIONS = {"in_distribution": "i.d.", "out_of_distribution": "o.o.d."}
_HITS = {"sampled": "sampled", "argmax": "argmax", "random": "random", "best_fixed": "best head"}
_EXPORTED = ("methods", "lengths", "cost", "table-[14]", "table-2-*", "figure-8-*", "big-gsm*")


def write_report(report: Report, out: Path) -> list[Section]:
    """Writes the JSON, the page and the exported tables, and returns the page's sections."""
    views = (_overview, _table_1, _table_2, _table_4, _figure_8, _big_gsm, _cost)
    sections = [section for view in views if (section := view(report)).blocks]
    report.write(out / REPORT_FILE)
    write_page(out / "report.html", sections)
    exports.export(sections, out / "tables", unlisted=_EXPORTED)
    return sections


def _overview(report: Report) -> Section:
    blocks: list[Block] = [_how_it_was_run(report)]
    if report.paper:
        exceptions = f", EXCEPT FOR {_listed(report.departures)}" if report.departures else ""
        blocks.append(
            f"The protocol is the paper's for {report.protocol}{exceptions}. Rows marked {PAPER} "
            f"are copied from it, and were not measured here. {report.paper.note}"
        )
    used = {name for settings in report.methods.values() for name in settings}
    columns = [name for name in _SHOWN_SETTINGS if name in used]
    rows: Rows = [
        [method, *(_listed(settings.get(name)) for name in columns)]
        for method, settings in report.methods.items()
    ]
    blocks.append(Table("methods", "The methods' settings.", ["method", *columns], rows))
    for method, reason in report.left_out.items():
        if method not in report.methods:
            blocks.append(f"{method} was not run: it {reason}.")
    for family, search in report.searches.items():
        outcome = f"{search.hops} hops" if search.hops else "no hop count in range, so left out"
        scores = _listed(search.scores()) or "-"
        blocks.append(f"{family}: {outcome}. Validation chains right: {scores}.")
    return Section("Reproduction", [*blocks, *map(Notice, report.notices)])


def _table_1(report: Report) -> Section:
    rows: Rows = []
    for distribution, title in _DISTRIBUTIONS.items():
        for selector, by_distribution in (report.table_1 or {}).items():
            if hits := by_distribution[distribution]:
                shares = [estimate_of(getattr(hits, name)) for name in _HITS]
                rows.append([title, HERE, selector, *shares, hits.sites, hits.problems])
        if report.paper and (printed := report.paper.hit_at_1.get(distribution)):
            shares = [_printed(printed.get(name)) for name in _HITS]
            rows.append([title, PAPER, "lora", *shares, None, None])
    header = ["errors", "source", "selector", *_HITS.values(), "sites", "problems"]
    caption = "Hit@1 in % on the fit's unseen errors, with 95% intervals. The paper's is sampled."
    blocks: list[Block] = [Table("table-1", caption, header, rows)] if rows else []
    if not any(row[1] == HERE for row in rows):
        blocks.append("Not measured: it takes tcr or tcr-gold with a fitted selector's fit.json.")
    elif not any(row[:2] == ["o.o.d.", HERE] for row in rows):
        blocks.append("Out of distribution is not measured: the fit has no held-out errors.")
    return Section("Table 1: choosing the head", blocks)


def _table_2(report: Report) -> Section:
    tasks, tables = report.tasks, report.table_2
    blocks = _problem_counts("table-2", tables[ANSWER], tasks)
    if report.paper:
        blocks += _problem_counts("table-2-valid", tables[VALID], tasks, "Problems with steps")
    # Steps that were taken while thinking are not in the scored text, so none would be valid.
    papers_metric = ANSWER if report.thinks else VALID
    for metric in (VALID, ANSWER, CHAIN) if report.paper else (CHAIN, ANSWER):
        name, title = f"table-2-{metric}", f"{_TITLES[metric]}: {metric}"
        with_paper = metric == papers_metric
        blocks += _accuracy_tables(report, name, title, tables[metric], tasks, with_paper)
    if report.paper and report.paper.tokens:
        header, rows = _beside_the_paper(report, report.tokens, report.paper.tokens, tasks, scale=1)
        blocks.append(Table("lengths", "Tokens of a response, with 95% intervals.", header, rows))
    return Section("Table 2: accuracy, with the ablations", blocks)


def _table_4(report: Report) -> Section:
    metrics = (VALID, CHAIN, "off_template", "incomplete")
    rows: Rows = []
    for task, errors in report.table_4.items():
        shares = [estimate_of(getattr(errors, metric)) for metric in metrics]
        with_error = errors.key_share.n if errors.key_share else 0
        key_types = ", ".join(map(type_title, errors.key_types)) or "none"
        key_columns = estimate_of(errors.key_share), key_types
        rows.append([task, HERE, errors.chain_correct.n, *shares, with_error, *key_columns])
        if report.paper and (printed := report.paper.errors.get(task)):
            shares = [_printed(printed.accuracy), None, None, None]
            printed_columns = _printed(printed.key_share), _listed(printed.key_types)
            rows.append([task, PAPER, None, *shares, None, *printed_columns])
    header = ["task", "source", "problems", *metrics]
    header += ["problems with an error", "key types' share", "key types"]
    caption = (
        f"The plain model, in %, with 95% intervals. A key type has {KEY_TYPE_PERCENT}% or more of "
        "these first errors, and the other types have the rest."
    )
    table = Table("table-4", caption, header, rows, _table_notes(report))
    return Section("Table 4: key error types", [table] if rows else [])


def _figure_8(report: Report) -> Section:
    blocks: list[Block] = []
    for metric, shares in report.figure_8.items():
        swept = {name: by_task for name, by_task in shares.items() if by_task.keys() - report.tasks}
        if not swept:
            continue
        name = f"figure-8-{metric}"
        caption = f"{_TITLES[metric].capitalize()} against hops, in %, with 95% intervals."
        rows: Rows = [
            [task, method, by_task[task].n, estimate_of(by_task[task])]
            for task in report.sweep_tasks
            for method, by_task in swept.items()
            if task in by_task
        ]
        header = ["task", "method", "problems", metric]
        blocks.append(Chart(name, caption, partial(figures.sweep, report.sweep_tasks, swept)))
        blocks.append(Table(name, caption, header, rows, _table_notes(report)))
    return Section("Figure 8: accuracy against hops", blocks)


def _big_gsm(report: Report) -> Section:
    accuracy, tasks = report.big_gsm, report.other_tasks
    tables = _accuracy_tables(report, "big-gsm", _TITLES[ANSWER], accuracy, tasks, with_paper=True)
    return Section("Table 11: Big-GSM", _problem_counts("big-gsm", accuracy, tasks) + tables)


def _cost(report: Report) -> Section:
    rows: Rows = [
        [method, cost.responses, cost.wall, cost.wall_over_base, cost.cpu, cost.cpu_over_base]
        for method, cost in report.cost.items()
    ]
    header = ["method", "responses timed", "wall", "over base", "CPU", "over base"]
    caption = "Seconds of decoding for a response in one process. One timing, so no interval."
    notes = []
    if methods := _listed(report.unlike_batches):
        notes.append(f"Timed in other batch sizes than base, or on another device: {methods}.")
    return Section("Cost", [Table("cost", caption, header, rows, notes)] if rows else [])


def _accuracy_tables(
    report: Report, name: str, title: str, accuracy: Accuracy, tasks: list[str], with_paper: bool
) -> list[Block]:
    """One of the methods' shares, and one of the changes between methods."""
    if not accuracy.shares:
        return []
    columns, notes = [*tasks, AVERAGE] if len(tasks) > 1 else tasks, _table_notes(report)
    printed = report.paper.accuracy if with_paper and report.paper else {}
    header, rows = _beside_the_paper(report, accuracy.shares, printed, columns)
    caption = f"{title.capitalize()}, in %, with 95% intervals."
    shares = Table(name, caption, header, rows, notes)
    rows = [
        [
            pair,
            *(estimate_of(by_task.get(task), signed=True) for task in columns),
            "+".join(str(by_task[task].n) for task in tasks if task in by_task),
        ]
        for pair, by_task in accuracy.changes.items()
    ]
    caption = "Its change in points, paired by problem, with uncorrected 95% intervals."
    header = ["change", *columns, "problems"]
    changes = Table(f"{name}-changes", caption, header, rows, [title, *notes])
    return [shares, changes] if rows else [shares]


def _beside_the_paper(
    report: Report,
    measured: MeansByMethod,
    printed: dict[str, dict[str, float]],
    columns: list[str],
    **style: Any,
) -> tuple[list[str], Rows]:
    """A header, and a row for each method. Under it is the paper's row, if there is one."""
    rows: Rows = []
    for method, by_task in measured.items():
        rows.append([method, HERE, *(estimate_of(by_task.get(task), **style) for task in columns)])
        paper_row = dict(printed.get(method, {}))
        if paper_row.keys() - {AVERAGE, "big_gsm"} != set(report.tasks):
            paper_row.pop(AVERAGE, None)  # It is over other tasks.
        if paper_row.keys() & set(columns):
            rows.append([method, PAPER, *(_printed(paper_row.get(task)) for task in columns)])
    if any(row[1] == PAPER for row in rows):
        return ["method", "source", *columns], rows
    return ["method", *columns], [[method, *values] for method, _, *values in rows]


def _problem_counts(
    name: str, accuracy: Accuracy, tasks: list[str], counted: str = "Problems"
) -> list[Block]:
    def count(share: Mean) -> str:
        return f"{share.n}" if share.responses == share.n else f"{share.n} ({share.responses})"

    rows: Rows = [
        [method, *(count(by_task[task]) if task in by_task else None for task in tasks)]
        for method, by_task in accuracy.shares.items()
    ]
    caption = f"{counted}, and responses where there are more. A problem counts once."
    return [Table(f"{name}-problems", caption, ["method", *tasks], rows)] if rows else []


def _table_notes(report: Report) -> list[str]:
    """For a table that is exported, and so stands alone."""
    notes = [_how_it_was_run(report)]
    selectors = [
        f"{method}: {settings['selector']}"
        for method, settings in report.methods.items()
        if "selector" in settings and method != "ours"
    ]
    if selectors:
        notes.append(f"The selector of {'; '.join(selectors)}.")
    if report.departures:
        notes.append(f"Not as in the paper: {_listed(report.departures)}.")
    return notes + report.caveats


def _how_it_was_run(report: Report) -> str:
    decoding = "sampled" if report.generation["do_sample"] else "greedy"
    if report.guided:
        decoding += ", guided (not the paper's protocol)"
    data = f"{report.split} split, data seed {report.data_seed}"
    return f"{report.model}; {data}; {decoding}; prompts: {report.prompt}."


def _printed(value: float | None) -> Estimate | None:
    """A value of the paper's, which is in % already and has no interval."""
    return None if value is None else Estimate(value, scale=1)


def _listed(value: Any) -> str | None:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return None if value is None else str(value)
