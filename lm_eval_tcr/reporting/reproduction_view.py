"""A reproduction's figures as sections, with the paper's values on rows of their own."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.reporting import exports
from lm_eval_tcr.reporting.figures import style as figures
from lm_eval_tcr.reporting.page import write_page
from lm_eval_tcr.reporting.sections import (
    METRIC_TITLES,
    Block,
    Cell,
    Chart,
    Notice,
    Section,
    Table,
    type_title,
)
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT
from lm_eval_tcr.runs.reproduction import AVERAGE, VALID, Figures, figures_of
from lm_eval_tcr.runs.run import ANSWER, CHAIN
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.text_files import write_whole

HERE, PAPER = "measured here", "THE PAPER"
_TITLES = METRIC_TITLES | {
    VALID: "final answer right, of the responses with steps (the paper's measure)"
}
_SETTINGS: tuple[str, ...] = (
    "selector",
    "combine",
    "tau",
    "votes",
    "scope",
    "heads",
    "trained_on",
    "seeds",
)
_SETTINGS += ("scaled_families", "scales_tau")
_PARTS = {"in_distribution": "i.d.", "out_of_distribution": "o.o.d."}
_HITS = {"sampled": "sampled", "argmax": "argmax", "random": "random", "best_fixed": "best head"}
_EXPORTED = ("methods", "lengths", "cost", "table-[14]", "table-2-*", "figure-8-*", "big-gsm*")


def write_report(out: Path) -> list[Section]:
    found = figures_of(out)
    parts = (_overview, _table_1, _table_2, _table_4, _figure_8, _big_gsm, _cost)
    sections = [section for section in (part(found) for part in parts) if section.blocks]
    write_whole(out / "report.json", (json.dumps(found, indent=1) + "\n").encode())
    write_page(out / "report.html", sections)
    exports.export(sections, out / "tables", unlisted=_EXPORTED)
    return sections


def _estimate(found: dict[str, Any] | None, **style: Any) -> Estimate | None:
    return Estimate(found["value"], found["ci"], **style) if found else None


def _printed(value: float | None) -> Estimate | None:
    return None if value is None else Estimate(value, scale=1)


def _paper(found: Figures, part: str) -> dict[str, Any]:
    return (found["paper"] or {}).get(part, {})


def _conditions(found: Figures) -> list[str]:
    """For a table that is exported, and so stands alone."""
    notes, methods = [_asked(found)], found["methods"]
    used = (
        f"{name}: {own['selector']}"
        for name, own in methods.items()
        if "selector" in own and name != "ours"
    )
    if selectors := "; ".join(used):
        notes.append(f"The selector of {selectors}.")
    if found["departures"]:
        notes.append(f"Not as in the paper: {', '.join(found['departures'])}.")
    return notes + found["caveats"]


def _asked(found: Figures) -> str:
    decoding = "sampled" if found["generation"]["do_sample"] else "greedy"
    decoding += ", guided (not the paper's protocol)" * found["guided"]
    data = f"{found['split']} split, data seed {found['data_seed']}"
    return f"{found['model']}; {data}; {decoding}; prompts: {found['prompt']}."


def _overview(found: Figures) -> Section:
    blocks: list[Block] = [_asked(found)]
    if found["paper"]:
        changed = ", ".join(found["departures"])
        blocks.append(
            f"The protocol is the paper's for {found['protocol']}"
            + f", EXCEPT FOR {changed}" * bool(changed)
            + f". Rows marked {PAPER} are copied from it, and were not measured here. "
            + found["paper"].get("note", "")
        )
    used = [key for key in _SETTINGS if any(key in own for own in found["methods"].values())]
    rows: list[list[Cell]] = [
        [name, *(_listed(own.get(key)) for key in used)] for name, own in found["methods"].items()
    ]
    blocks.append(Table("methods", "The methods' settings.", ["method", *used], rows))
    left_out = {k: why for k, why in found["left_out"].items() if k not in found["methods"]}
    blocks += [f"{name} was not run: it {why}." for name, why in left_out.items()]
    for family, search in found["searches"].items():
        tried = [f"{t} {own['right']} of {own['problems']}" for t, own in search["trials"].items()]
        fate = f"{search['hops']} hops" if search["hops"] else "no hop count in range, so left out"
        blocks.append(f"{family}: {fate}. Validation chains right: {', '.join(tried) or '-'}.")
    return Section("Reproduction", [*blocks, *map(Notice, found["notices"])])


def _listed(value: Any) -> str | None:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return None if value is None else str(value)


def _table_1(found: Figures) -> Section:
    rows: list[list[Cell]] = []
    for part, title in _PARTS.items():
        for selector, parts in (found["table_1"] or {}).items():
            if hits := parts[part]:
                shares = [_estimate(hits[key]) for key in _HITS]
                rows.append([title, HERE, selector, *shares, hits["sites"], hits["problems"]])
        if printed := _paper(found, "hit_at_1").get(part):
            shares = [_printed(printed.get(key)) for key in _HITS]
            rows.append([title, PAPER, "lora", *shares, None, None])
    header = ["errors", "source", "selector", *_HITS.values(), "sites", "problems"]
    caption = "Hit@1 in % on the fit's unseen errors, with 95% intervals. The paper's is sampled."
    blocks: list[Block] = [Table("table-1", caption, header, rows)] if rows else []
    if not any(row[1] == HERE for row in rows):
        blocks.append("Not measured: it takes tcr or tcr-gold with a fitted selector's fit.json.")
    elif not any(row[:2] == ["o.o.d.", HERE] for row in rows):
        blocks.append("Out of distribution is not measured: the fit has no held-out errors.")
    return Section("Table 1: choosing the head", blocks)


def _by_method(
    found: Figures,
    measured: dict[str, Any],
    printed: dict[str, Any],
    columns: list[str],
    **style: Any,
) -> tuple[list[str], list[list[Cell]]]:
    """The paper's average is shown only where it is over the same tasks."""
    rows: list[list[Cell]] = []
    for name, own in measured.items():
        rows.append([name, HERE, *(_estimate(own.get(task), **style) for task in columns)])
        theirs = printed.get(name, {})
        if set(theirs) - {AVERAGE, "big_gsm"} != set(found["tasks"]):
            theirs = {task: value for task, value in theirs.items() if task != AVERAGE}
        if theirs.keys() & set(columns):
            rows.append([name, PAPER, *(_printed(theirs.get(task)) for task in columns)])
    if any(row[1] == PAPER for row in rows):
        return ["method", "source", *columns], rows
    return ["method", *columns], [[row[0], *row[2:]] for row in rows]


def _accuracy_tables(
    found: Figures, name: str, title: str, own: dict[str, Any], tasks: list[str], as_paper: bool
) -> list[Block]:
    if not own["shares"]:
        return []
    columns, notes = tasks + [AVERAGE] * (len(tasks) > 1), _conditions(found)
    printed = _paper(found, "accuracy") if as_paper else {}
    caption = f"{title.capitalize()}, in %, with 95% intervals."
    tables = [Table(name, caption, *_by_method(found, own["shares"], printed, columns), notes)]
    if own["changes"]:
        header, rows = _by_method(found, own["changes"], {}, columns, signed=True)
        for row, change in zip(rows, own["changes"].values(), strict=True):
            row.append("+".join(str(change[task]["n"]) for task in tasks if task in change))
        caption = "Its change in points, paired by problem, with uncorrected 95% intervals."
        header = ["change", *header[1:], "problems"]
        tables.append(Table(f"{name}-changes", caption, header, rows, [title, *notes]))
    return [*tables]


def _counts(
    name: str, shares: dict[str, Any], tasks: list[str], what: str = "Problems"
) -> list[Block]:
    def count(own: dict[str, int]) -> str:
        return f"{own['n']}" + f" ({own['responses']})" * (own["responses"] > own["n"])

    rows: list[list[Cell]] = [
        [method, *(count(own[task]) if task in own else None for task in tasks)]
        for method, own in shares.items()
    ]
    caption = f"{what}, and responses where there are more. A problem counts once."
    return [Table(f"{name}-problems", caption, ["method", *tasks], rows)] if rows else []


def _table_2(found: Figures) -> Section:
    tasks, tables = found["tasks"], found["table_2"]
    blocks = _counts("table-2", tables[ANSWER]["shares"], tasks)
    if found["paper"]:
        blocks += _counts("table-2-valid", tables[VALID]["shares"], tasks, "Problems with steps")
    # Steps that were taken while thinking are not in the scored text, so none would be valid.
    papers = ANSWER if found.get("thinks") else VALID
    for metric in (VALID, ANSWER, CHAIN) if found["paper"] else (CHAIN, ANSWER):
        name, title = f"table-2-{metric}", f"{_TITLES[metric]}: {metric}"
        blocks += _accuracy_tables(found, name, title, tables[metric], tasks, metric == papers)
    if printed := _paper(found, "tokens"):
        table = _by_method(found, found["tokens"], printed, tasks, scale=1)
        blocks.append(Table("lengths", "Tokens of a response, with 95% intervals.", *table))
    return Section("Table 2: accuracy, with the ablations", blocks)


def _table_4(found: Figures) -> Section:
    rows: list[list[Cell]] = []
    for task, own in found["table_4"].items():
        key, types = own["key_share"], ", ".join(map(type_title, own["key_types"])) or "none"
        shares = [_estimate(own[metric]) for metric in (VALID, CHAIN, "off_template", "incomplete")]
        erring = key["n"] if key else 0
        rows.append([task, HERE, own[CHAIN]["n"], *shares, erring, _estimate(key), types])
        if printed := _paper(found, "errors").get(task):
            shares = [_printed(printed["accuracy"]), None, None, None]
            key_types = _printed(printed["key_share"]), _listed(printed["key_types"])
            rows.append([task, PAPER, None, *shares, None, *key_types])
    header = ["task", "source", "problems", VALID, CHAIN, "off_template", "incomplete"]
    header += ["problems with an error", "key types' share", "key types"]
    caption = (
        f"The plain model, in %, with 95% intervals. A key type has {KEY_TYPE_PERCENT}% or more of "
        "these first errors, and the other types have the rest."
    )
    table = Table("table-4", caption, header, rows, _conditions(found))
    return Section("Table 4: key error types", [table] if rows else [])


def _figure_8(found: Figures) -> Section:
    blocks: list[Block] = []
    tasks = found["sweep_tasks"]
    for metric, shares in found["figure_8"].items():
        if swept := {name: own for name, own in shares.items() if own.keys() - set(found["tasks"])}:
            name, caption = f"figure-8-{metric}", f"{_TITLES[metric].capitalize()} against hops"
            caption += ", in %, with 95% intervals."
            rows: list[list[Cell]] = [
                [task, method, own[task]["n"], _estimate(own[task])]
                for task in tasks
                for method, own in swept.items()
                if task in own
            ]
            header = ["task", "method", "problems", metric]
            blocks.append(Chart(name, caption, partial(_sweep, tasks, swept)))
            blocks.append(Table(name, caption, header, rows, _conditions(found)))
    return Section("Figure 8: accuracy against hops", blocks)


def _sweep(tasks: list[str], shares: dict[str, Any]) -> Any:
    families: dict[str, dict[int, str]] = {}
    for task in tasks:
        family, _, hops = task.rpartition("_")
        families.setdefault(family, {})[int(hops)] = task
    figure, panels = figures.panels(len(families), columns=2)
    for axes, (family, by_hops) in zip(panels, families.items(), strict=True):
        lines = {
            name: {
                n: Estimate(own[t]["value"], own[t]["ci"]) for n, t in by_hops.items() if t in own
            }
            for name, own in shares.items()
        }
        figures.shares_against_hops(axes, family, sorted(by_hops), lines)
    figures.legend(figure)
    return figure


def _big_gsm(found: Figures) -> Section:
    own, tasks = found["big_gsm"], found["other_tasks"]
    tables = _accuracy_tables(found, "big-gsm", _TITLES[ANSWER], own, tasks, as_paper=True)
    return Section("Table 11: Big-GSM", _counts("big-gsm", own["shares"], tasks) + tables)


def _cost(found: Figures) -> Section:
    keys = ("responses", "wall", "wall_over_base", "processor", "processor_over_base")
    rows: list[list[Cell]] = [[name, *map(own.get, keys)] for name, own in found["cost"].items()]
    header = ["method", "responses timed", "wall", "over base", "processor", "over base"]
    caption = "Seconds of decoding for a response in one process. One timing, so no interval."
    unlike = ", ".join(found["unlike_batches"])
    notes = [f"Timed in other batch sizes than base, or on another device: {unlike}."] * bool(
        unlike
    )
    return Section("Cost", [Table("cost", caption, header, rows, notes)] if rows else [])
