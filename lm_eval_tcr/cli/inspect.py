"""`tcr inspect`: the paper's analysis of one model on one task."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.pipelines.inspect.settings import DEFAULT_BUDGET, InspectSettings
from lm_eval_tcr.storage.paths import check_writable


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    task: Annotated[str, typer.Option(help="A task, or a family to find a hop count in.")],
    out: Annotated[Path, typer.Option(help="A new folder, or that of a run to resume.")],
    error_type: Annotated[
        int | None, typer.Option("--type", help="The commonest first error if left out.")
    ] = None,
    budget: Annotated[float, typer.Option(help="Minutes to size the work to.")] = DEFAULT_BUDGET,
    scan: Annotated[str, typer.Option(help="screened or exact.")] = "screened",
    fit: Annotated[Path | None, typer.Option(help="A fit whose sites and scans to use.")] = None,
    knock_out: Annotated[
        str | None, typer.Option(help="The head to repair with, as 0:7; the best if left out.")
    ] = None,
    decode: Annotated[str | None, typer.Option(help="The head whose top tokens to show.")] = None,
    final_norm: Annotated[bool, typer.Option(help="Whether the lens applies it.")] = True,
    seed: Annotated[int, typer.Option(help="For problems and random tokens.")] = 0,
    model_args: options.ModelArgs = "",
    chat: options.Chat = False,
    system: options.System = "",
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = True,
) -> None:
    """Find the heads behind one type of error, and draw the paper's figures for them."""
    settings: dict[str, Any] = {
        "task": task,
        "type": error_type,
        "budget": budget,
        "scan": scan,
        "fit": fit,
        "knock_out": knock_out,
        "decode": decode,
        "final_norm": final_norm,
        "seed": seed,
        "chat": bool(chat),
        "system": system,
        "demonstrations": demonstrations,
        "multiturn": bool(multiturn),
    }
    InspectSettings.of(settings)

    from lm_eval_tcr.pipelines.inspect.pipeline import inspect_model
    from lm_eval_tcr.pipelines.work_folder import check_out
    from lm_eval_tcr.reporting.inspection_view import section_of
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runtime.gates import parse_heads

    for heads in filter(None, (knock_out, decode)):
        parse_heads(heads)
    out = out.expanduser()
    check_out(out, "inspect")
    check_writable(out, "--out", folder=True)
    loaded, settings["chat_template_args"] = options.load_model(model, model_args, plain=True)
    result = inspect_model(loaded.model, loaded.tokenizer, out=out, **settings)
    if os.environ.get("RANK", "0") == "0":
        print_section(section_of(result))
        print(f"The figures and tables are in {out}. Open its report.html.", file=sys.stderr)
