"""Markdown for the README.md that a pipeline leaves in its folder."""

import json
from collections.abc import Iterable, Sequence

from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.storage.baselines import BaselineFile
from lm_eval_tcr.storage.fits import FitFile


def opening(title: str, command: str, report: FitFile | BaselineFile) -> list[str]:
    """The first paragraphs, which say what was trained for which model."""
    about = {name: getattr(report, name) for name in ("model", "fingerprint", "heads", "settings")}
    # As a code block, so that a name or a system prompt is never read as markup.
    lines = [
        f"    {name}: {printable(json.dumps(value))}" for name, value in about.items() if value
    ]
    origin = f"Written by `tcr {command}`. `{report.NAME}` has every figure."
    return [f"# {title}", origin, "\n".join(lines)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def document(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(paragraphs) + "\n"
