"""`tcr report`: runs and head maps on one page."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.cli.compare import AnyPrompt, Filter, Reader
from lm_eval_tcr.errors import TcrError

_RUNS = (
    "--output_path folders written with --log_samples; the others are compared with the first. "
    "A folder of tcr inspect or tcr fit adds its head maps."
)


def command(
    runs: Annotated[list[Path], typer.Argument(help=_RUNS, readable=False)],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    export: Annotated[
        Path | None, typer.Option(help="A folder for figures (PNG, PDF) and tables (md, csv, tex).")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="To compare by; the answer and the chain if left out.")
    ] = None,
    filter_name: Filter = None,
    any_prompt: AnyPrompt = False,
    reader: Reader = None,
) -> None:
    """Write one page: the findings, then figures, comparisons, head maps and every transcript."""
    from lm_eval_tcr.reporting import exports
    from lm_eval_tcr.reporting.inspection_view import head_section
    from lm_eval_tcr.reporting.page import write_page
    from lm_eval_tcr.reporting.run_view import run_sections
    from lm_eval_tcr.reporting.sections import Notice, unfolded
    from lm_eval_tcr.reporting.terminal import printable
    from lm_eval_tcr.reporting.transcripts import transcripts_of
    from lm_eval_tcr.runs.head_maps import read_runs_and_head_maps
    from lm_eval_tcr.storage.paths import check_writable

    out = out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise TcrError(f"--out {out} must name an HTML file, as in --out report.html.")
    check_writable(out, "--out", folder=False)
    if export := export and export.expanduser():
        check_writable(export, "--export", folder=True)
    loaded, head_maps = read_runs_and_head_maps(runs, filter_name, reader)
    sections = run_sections(loaded, metric, any_prompt) if loaded else []
    sections += map(head_section, head_maps)
    for block in (block for section in sections for block in unfolded(section.blocks)):
        if isinstance(block, Notice):
            print(printable(block.text), file=sys.stderr)
    write_page(out, sections, transcripts_of(loaded, metric) if loaded else None)
    if export:
        written = exports.export(sections, export)
        # Such as those of a release that kept no list of its files.
        kept = [path.name for suffix in exports.SUFFIXES for path in export.glob(f"*.{suffix}")]
        if others := sorted(set(kept) - set(written)):
            note = f"{export} also has files that are not this report's, such as {others[0]}."
            print(printable(note), file=sys.stderr)
    print(f"Open {out.resolve().as_uri()}")
