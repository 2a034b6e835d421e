"""Sections and transcripts as one HTML file, which loads nothing from elsewhere."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from lm_eval_tcr.reporting.figures.style import rendered
from lm_eval_tcr.reporting.sections import Chart, Section, cell_text
from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.reporting.transcripts import Transcripts
from lm_eval_tcr.storage.text_files import write_whole

_PARTS = Path(__file__).with_name("page_parts")
# A longer table starts folded, which also spares the browser from laying it out.
_OPEN_ROWS = 16


def write_page(
    path: Path, sections: Sequence[Section], transcripts: Transcripts | None = None
) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"cell": cell_text, "printable": printable, "svg": _svg}
    environment.filters["kind"] = lambda block: type(block).__name__
    layout, style, script = (
        (_PARTS / name).read_text(encoding="utf-8")
        for name in ("layout.html", "style.css", "browser.js")
    )
    page = environment.from_string(layout).render(
        sections=[section for section in sections if section.blocks],
        transcripts=transcripts,
        open_rows=_OPEN_ROWS,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_whole(path, page.encode())


def _svg(chart: Chart) -> str:
    return base64.b64encode(rendered(chart, "svg")["svg"]).decode()
