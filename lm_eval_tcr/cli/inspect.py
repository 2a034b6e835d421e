"""`tcr inspect`: the paper's analysis of one model on one task."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.pipelines.inspect.settings import DEFAULT_BUDGET, InspectSettings
from lm_eval_tcr.runtime.distributed import process_rank


def command(
    context: typer.Context,
    model: options.Model,
    task: Annotated[str, typer.Option(help="A task, or a family to find a hop count in.")],
    out: options.Out,
    type: Annotated[int | None, typer.Option(help="The commonest first error if left out.")] = None,
    budget: Annotated[float, typer.Option(help="Minutes to size the work to.")] = DEFAULT_BUDGET,
    scan: Annotated[str, typer.Option(help="screened or exact.")] = "screened",
    fit: Annotated[Path | None, typer.Option(help="A fit whose sites and scans to use.")] = None,
    knock_out: Annotated[
        str | None, typer.Option(help="The head to repair with, as 0:7; the best if left out.")
    ] = None,
    decode: Annotated[
        str | None,
        typer.Option(
            help="The head whose top tokens to show. If left out, the best answer-writing head "
            "above the knocked-out one."
        ),
    ] = None,
    attend: Annotated[
        str | None,
        typer.Option(
            help="The head whose attention to draw; the one focus moves most if left out."
        ),
    ] = None,
    bundle: Annotated[
        str | None, typer.Option(help="Whose focus to show; the shipped bundle's if left out.")
    ] = None,
    final_norm: Annotated[bool, typer.Option(help="Whether the lens applies it.")] = True,
    seed: Annotated[int, typer.Option(help="For problems and random tokens.")] = 0,
    model_args: options.ModelArgs = "",
    chat: options.Chat = False,
    system: options.System = "",
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = True,
) -> None:
    """Find the heads behind one type of error, and draw the paper's figures for them."""
    given = options.given_options(context, InspectSettings)
    InspectSettings.of(given)  # A mistake is named before the model loads.

    from lm_eval_tcr.pipelines.inspect.pipeline import inspect_model
    from lm_eval_tcr.reporting.inspection_view import inspection_section
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runtime.gates import parse_heads
    from lm_eval_tcr.storage.inspections import InspectionFile

    for heads in filter(None, (knock_out, decode, attend)):
        parse_heads(heads)
    loaded, tokenizer, more = options.load_for_pipeline("inspect", out, model, model_args)
    result = inspect_model(loaded, tokenizer, out=out, **given | more)
    if process_rank() == 0:
        print_section(inspection_section(InspectionFile.from_json(result)))
        print(f"The figures and tables are in {out}. Open its report.html.", file=sys.stderr)
