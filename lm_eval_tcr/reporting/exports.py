"""Tables as Markdown, CSV and LaTeX, and charts as PNG and PDF."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lm_eval_tcr.reporting.figures.style import rendered
from lm_eval_tcr.reporting.sections import Cell, Chart, Section, Table, cell_text, unfolded
from lm_eval_tcr.runs.run import hop_task
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.file_sets import replace_files

SUFFIXES = ("md", "csv", "tex", "png", "pdf")
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After \\, LaTeX would read these as that command's options.
    "[": "{[}",
    "*": "{*}",
}
# An underscore between two letters or digits is no markup.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def export(sections: Iterable[Section], folder: Path, unlisted: Iterable[str] = ()) -> list[str]:
    """Replaces the folder's earlier export, and returns the names of the files.

    `.tcr-export.json` lists them. One that the user edited stays, unless a new one has its name.
    `unlisted` are patterns for the stems of an earlier export that kept no list of its files.
    """
    used: Counter[str] = Counter()
    named: dict[str, bytes] = {}
    for block in (block for section in sections for block in unfolded(section.blocks)):
        if isinstance(block, Table):
            writers = {"md": as_markdown, "csv": as_csv, "tex": as_latex}
            files = {suffix: write(block).encode() for suffix, write in writers.items()}
        elif isinstance(block, Chart):
            files = rendered(block, "png", "pdf")
        else:
            continue
        stem = re.sub(r"[^a-z0-9_]+", "-", block.name.lower()).strip("-")[:100]
        used[stem + min(files)] += 1
        stem += f"-{count}" if (count := used[stem + min(files)]) > 1 else ""
        named |= {f"{stem}.{suffix}": data for suffix, data in files.items()}
    replace_files(folder, named, [f"{stem}.{suffix}" for stem in unlisted for suffix in SUFFIXES])
    return list(named)


def as_markdown(table: Table) -> str:
    def escaped(cell: Cell) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", cell_text(cell))

    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    rows = [map(escaped, table.header), rule, *(map(escaped, row) for row in table.rows)]
    above = "".join(f"{escaped(text)}\n\n" for text in (table.caption, *table.notes))
    return above + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def as_latex(table: Table) -> str:
    def escaped(cell: Cell) -> str:
        return "".join(_LATEX.get(char, char) for char in cell_text(cell))

    cells: list[list[Cell]] = [[*table.header], *table.rows]
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in cells)
    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    lines = [f"% {cell_text(text)}" for text in (table.caption, *table.notes)]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header]
    return "\n".join([*lines, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def as_csv(table: Table) -> str:
    """Numbers are not rounded, and an interval's ends get columns of their own."""
    table = _with_hops(table)
    widths = [
        3 if any(isinstance(cell, Estimate) and cell.interval for cell in column) else 1
        for column in zip(table.header, *table.rows, strict=True)
    ]
    header: list[Cell] = [
        name + end
        for name, width in zip(table.header, widths, strict=True)
        for end in ("", " low", " high")[:width]
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([value for name in header for value in _csv_values(name, 1)])
    for row in table.rows:
        cells = zip(row, widths, strict=True)
        writer.writerow([value for cell, width in cells for value in _csv_values(cell, width)])
    return text.getvalue()


def _with_hops(table: Table) -> Table:
    """The column comes last, so that every other keeps its place."""
    if "task" not in table.header or "hops" in table.header:
        return table
    column = table.header.index("task")
    tasks = {row[column] for row in table.rows}
    hops = {task: parsed[1] for task in tasks if (parsed := hop_task(str(task)))}
    rows = [[*row, hops.get(row[column])] for row in table.rows]
    return replace(table, header=[*table.header, "hops"], rows=rows)


def _csv_values(cell: Cell, width: int) -> list[object]:
    values: list[object] = [cell]
    if isinstance(cell, Estimate):
        values = [f"{number:.10g}" for number in cell.numbers]
    elif isinstance(cell, str):
        # A spreadsheet would run a cell that starts like a formula.
        values = [re.sub(r"^(?=[=+\-@])", "'", cell_text(cell))]
    return values + [None] * (width - len(values))
