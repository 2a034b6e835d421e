"""`tcr horizon`: how many hops a model can do."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_tcr.cli.align import FIELD, REQUESTS, TASK
from lm_eval_tcr.cli.compare import Filter, Reader
from lm_eval_tcr.cli.model_options import parse_arguments
from lm_eval_tcr.errors import TcrError

_PATHS = "Runs of lm-eval, files of rows as tcr align reads them, or folders of this command."
_METRIC = "exact_match goes by final answers. By default it goes by whole chains."
_OUT = "A folder for figures and tables. With --model, it also keeps the responses."
_OF_PATHS = ("paths", "filter_name", "task", "field", "requests")
_OF_SEARCHES = (
    *("tasks", "model_args", "gen_kwargs", "precision", "budget"),
    *("chat", "system", "demonstrations", "split", "data_seed"),
)


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="To measure a model")


def command(
    context: typer.Context,
    paths: Annotated[list[Path] | None, typer.Argument(help=_PATHS, readable=False)] = None,
    out: Annotated[Path | None, typer.Option(help=_OUT)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
    metric: Annotated[str | None, typer.Option(help=_METRIC)] = None,
    reader: Reader = None,
    filter_name: Filter = None,
    task: Annotated[str | None, TASK] = None,
    field: Annotated[list[str] | None, FIELD] = None,
    requests: Annotated[Path | None, REQUESTS] = None,
    model: Annotated[str | None, _option("A back end of lm-eval, such as tcr-hf or vllm.")] = None,
    model_args: Annotated[
        str | None, _option("As in lm_eval.", "--model-args", "--model_args")
    ] = None,
    gen_kwargs: Annotated[
        str | None, _option("As in lm_eval.", "--gen-kwargs", "--gen_kwargs")
    ] = None,
    tasks: Annotated[str | None, _option("Families, or ranges, as in clf,moas_2..200.")] = None,
    precision: Annotated[float | None, _option("Of H50. The default, 0.2, is within 20%.")] = None,
    budget: Annotated[int | None, _option("Tokens for each family; 1000000 by default.")] = None,
    chat: Annotated[bool | None, _option("Apply the chat template.", "--chat/--plain")] = None,
    system: Annotated[str | None, _option("A system prompt.")] = None,
    demonstrations: Annotated[int | None, _option("Worked examples; 2 by default.")] = None,
    split: Annotated[str | None, _option("test by default, or validation or train.")] = None,
    data_seed: Annotated[int | None, _option("Which problems are drawn; 0 by default.")] = None,
) -> None:
    """Give the hop counts at which 50% and 80% of a model's chains are right, and why it stops."""
    from lm_eval_tcr.reporting.horizon_view import horizon_section, write_horizons
    from lm_eval_tcr.reporting.terminal import printable
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runs.columns import Columns
    from lm_eval_tcr.runs.horizons import horizons_of, to_json
    from lm_eval_tcr.runs.reading import read_runs_or_rows
    from lm_eval_tcr.storage.paths import check_writable

    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    _check_options(given)
    out, bad_rows = out and out.expanduser(), []
    if model:
        horizons = _measure(given)
    else:
        if out:
            check_writable(out, "--out", folder=True)
        columns = Columns.from_options(task, field or ())
        runs = read_runs_or_rows(paths or (), filter_name, columns, requests, reader)
        bad_rows = [row for run in runs for row in run.skipped]
        for row in bad_rows:
            print(printable(row), file=sys.stderr)
        horizons = horizons_of(runs, metric)
        for notice in (notice for run in runs for notice in run.notices):
            print(printable(notice), file=sys.stderr)
        if out:
            write_horizons(horizons, out)
    if as_json:
        print(json.dumps(to_json(horizons), indent=1))
    else:
        print_section(horizon_section(horizons))
    sys.stdout.flush()
    if out:
        print(printable(f"The figure is {out / 'horizons.pdf'}."), file=sys.stderr)
    if bad_rows:
        raise TcrError(f"{len(bad_rows)} left out; each row is named above")


def _check_options(given: dict[str, Any]) -> None:
    if "model" not in given:
        if stray := [name for name in _OF_SEARCHES if name in given]:
            raise TcrError(f"--{stray[0].replace('_', '-')} goes with --model, such as tcr-hf.")
        if "paths" not in given:
            raise TcrError("Name runs or files of rows, or give --model, --tasks and --out.")
    elif not given.keys().isdisjoint(_OF_PATHS):
        raise TcrError(
            "--model takes no paths, --task, --field, --filter or --requests. Join families with "
            "commas, as in --tasks moas,clf."
        )
    elif not {"tasks", "out"} <= given.keys():
        raise TcrError("--model needs --tasks, such as moas, and --out, a folder for its work.")


def _measure(given: dict[str, Any]) -> Any:
    from lm_eval_tcr.pipelines.horizon.pipeline import measure_horizons

    options = {name: value for name, value in given.items() if name != "as_json"}
    for name in {"model_args", "gen_kwargs"} & options.keys():
        options[name] = parse_arguments(f"--{name.replace('_', '-')}", options[name])
    with redirect_stdout(sys.stderr):  # Some back ends print their progress.
        return measure_horizons(**options)
