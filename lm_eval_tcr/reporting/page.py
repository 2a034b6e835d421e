"""Sections and transcripts as one HTML file, which loads nothing from elsewhere."""

import base64
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from lm_eval_tcr.reporting.comparison_view import TWO_COUNTS
from lm_eval_tcr.reporting.figures.style import NARROW, WIDE, rendered
from lm_eval_tcr.reporting.sections import Chart, Section, cell_text
from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.reporting.transcripts import Transcripts
from lm_eval_tcr.storage.text_files import write_whole

_PARTS = Path(__file__).with_name("page_parts")
# A longer table starts folded, which also spares the browser from laying it out.
_OPEN_ROWS = 16
_SCRIPTS = ("panes.js", "cards.js", "browser.js")


def write_page(
    path: Path, sections: Sequence[Section], transcripts: Transcripts | None = None
) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"cell": cell_text, "printable": printable, "drawing": _drawing}
    environment.filters["anchor"] = lambda title: re.sub(r"[\W_]+", "-", title.lower())
    environment.filters["kind"] = lambda block: type(block).__name__
    layout, style, *scripts = (
        (_PARTS / name).read_text(encoding="utf-8")
        for name in ("layout.html", "style.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    page = environment.from_string(layout).render(
        sections=[section for section in sections if section.blocks],
        transcripts=transcripts,
        two_counts=TWO_COUNTS,
        open_rows=_OPEN_ROWS,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_whole(path, page.encode())


class _Drawing(NamedTuple):
    address: str
    width: int  # in pixels
    height: int
    is_map: bool  # Its colours are values, so dark mode must leave them alone.


def _drawing(chart: Chart, is_narrow: bool) -> _Drawing:
    """A page has both, since a wide figure would shrink its text on a narrow screen."""
    svg = rendered(chart, "svg", room=NARROW if is_narrow else WIDE)["svg"]
    size = re.search(rb'width="([\d.]+)pt" height="([\d.]+)pt"', svg)
    width, height = (round(float(points) * 4 / 3) for points in (size.groups() if size else (0, 0)))
    address = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return _Drawing(address, width, height, b"<image" in svg)
