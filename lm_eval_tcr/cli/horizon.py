"""`tcr horizon`: how many hops a model can do."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.cli.align import FIELD, REQUESTS, TASK
from lm_eval_tcr.cli.compare import Filter, Reader
from lm_eval_tcr.errors import TcrError

_PATHS = "Runs of lm-eval, or files of rows as tcr align reads them. Each is one model or rule."
_METRIC = "exact_match goes by final answers. By default it goes by whole chains."


def command(
    paths: Annotated[list[Path], typer.Argument(help=_PATHS, readable=False)],
    out: Annotated[Path | None, typer.Option(help="A folder for figures and tables.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
    metric: Annotated[str | None, typer.Option(help=_METRIC)] = None,
    filter_name: Filter = None,
    task: Annotated[str | None, TASK] = None,
    field: Annotated[list[str] | None, FIELD] = None,
    requests: Annotated[Path | None, REQUESTS] = None,
    reader: Reader = None,
) -> None:
    """Give the hop counts at which 50% and 80% of a model's chains are right, and why it stops."""
    from lm_eval_tcr.reporting.horizon_view import horizon_section, write_horizons
    from lm_eval_tcr.reporting.terminal import printable
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runs.columns import Columns
    from lm_eval_tcr.runs.horizons import horizons_of, to_json
    from lm_eval_tcr.runs.reading import read_runs_or_rows
    from lm_eval_tcr.storage.paths import check_writable

    if out := out and out.expanduser():
        check_writable(out, "--out", folder=True)
    columns = Columns.from_options(task, field or ())
    runs = read_runs_or_rows(paths, filter_name, columns, requests, reader)
    bad_rows = [row for run in runs for row in run.skipped]
    for row in bad_rows:
        print(printable(row), file=sys.stderr)
    horizons = horizons_of(runs, metric)
    for notice in (notice for run in runs for notice in run.notices):
        print(printable(notice), file=sys.stderr)
    if as_json:
        print(json.dumps(to_json(horizons), indent=1))
    else:
        print_section(horizon_section(horizons))
    sys.stdout.flush()
    if out:
        write_horizons(horizons, out)
        print(printable(f"The figure is {out / 'horizons.pdf'}."), file=sys.stderr)
    if bad_rows:
        raise TcrError(f"{len(bad_rows)} rows are left out; each is named above")
