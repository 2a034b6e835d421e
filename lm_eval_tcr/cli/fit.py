"""`tcr fit`: from a model to a bundle."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.distributed import process_rank

SETTINGS = options.EXTRA_TASKS


def command(
    context: typer.Context,
    model: options.Model,
    out: options.Out,
    tasks: Annotated[
        list[str] | None, typer.Option(help="Families or tasks; all families if left out.")
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Minutes to size the work to; 60.")] = None,
    problems: Annotated[
        int | None, typer.Option(help="For each family, in place of a budget.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="paper: its tasks, sizes and selector.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="Of errors: gold, sampled or both.")] = None,
    run: Annotated[Path | None, typer.Option(help="Responses to take errors from.")] = None,
    scan: Annotated[str | None, typer.Option(help="screened or exact.")] = None,
    heads: Annotated[int, typer.Option(help="Candidate heads to aim for.")] = 8,
    selector: Annotated[str | None, typer.Option(help="probe, lora, or both with +.")] = None,
    backbone: Annotated[str | None, typer.Option(help="The LoRA selector's model.")] = None,
    loss: Annotated[str, typer.Option(help="softmax, bce, bpr or zlpr.")] = "softmax",
    scales: Annotated[
        int | None, typer.Option(help="Problems a family that train the heads' scales; 0 for none.")
    ] = None,
    scale_tasks: Annotated[
        list[str] | None, typer.Option(help="With commas; the fit's own tasks if left out.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For problems, sampling and training.")] = 0,
    stage: Annotated[str, typer.Option(help="Stop after this stage, and print it.")] = "calibrate",
    model_args: options.ModelArgs = "",
    gen_kwargs: options.GenKwargs = "",
    chat: options.Chat = False,
    system: options.System = "",
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = True,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="For a sampled response; the task's budget if left out.")
    ] = None,
) -> None:
    """Find a model's erroneous heads, train a selector, and write a bundle for tcr-hf."""
    from lm_eval_tcr.pipelines.fit.settings import DEFAULT_BACKBONE, STAGES, FitOptions, FitSettings

    if stage not in STAGES:
        raise TcrError(f"--stage {stage} is unknown. Choose from: {', '.join(STAGES)}.")
    given = options.given_options(context, FitOptions)
    if context.args and scale_tasks:
        raise TcrError(
            f"{context.args[0]!r} may be meant for --tasks or --scale-tasks. Join each list with "
            "commas."
        )
    given["backbone"] = backbone or DEFAULT_BACKBONE
    given["gen_kwargs"] = options.generation_settings(gen_kwargs) if gen_kwargs else {}
    FitSettings.of(given)  # A mistake is named before the model loads.
    loaded, tokenizer, more = options.load_for_pipeline("fit", out, model, model_args)

    from lm_eval_tcr.pipelines.fit.pipeline import Fit, NothingToFitError

    out, leads = out.expanduser(), process_rank() == 0
    try:
        result = getattr(Fit(loaded, tokenizer, out, **given | more), stage)()
    except NothingToFitError as finding:
        if leads:
            print(f"No bundle was written. {finding}")
        raise typer.Exit(1 if leads else 0) from None
    if leads and stage != STAGES[-1]:
        print(json.dumps(result))
    elif leads:
        print((out / "README.md").read_text(encoding="utf-8"))
        print(f"To use it, add bundle={out} to the --model_args of tcr-hf.", file=sys.stderr)
