"""A section in a terminal, without its charts."""

from rich import table

from lm_eval_tcr.reporting.sections import Notice, Section, Table, cell_text, unfolded
from lm_eval_tcr.reporting.terminal import console, printable

# A narrow terminal wraps a long line, where a narrowed table would cut its numbers.
_ROOM = 1000


def print_section(section: Section) -> None:
    out = console()
    out.width = _ROOM
    out.print(printable(section.title), style="bold")
    for block in unfolded(section.blocks):
        if isinstance(block, Table):
            drawn = table.Table(box=None, pad_edge=False)
            for heading, numeric in zip(block.header, block.numeric, strict=True):
                drawn.add_column(cell_text(heading), justify="right" if numeric else "left")
            for row in block.rows:
                drawn.add_row(*map(cell_text, row))
            out.print(f"\n{printable(block.caption)}", style="dim")
            out.print(drawn)
        elif isinstance(block, str):
            out.print(f"\n{printable(block)}", soft_wrap=True)
        elif isinstance(block, Notice):
            console(stderr=True).print(printable(block.text), soft_wrap=True, style="yellow")
