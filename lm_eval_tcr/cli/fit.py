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

_PROBLEMS = "Training problems a family, in place of a budget. Half as many validate, up to 1,000."
_HOLD_OUT = "Tasks that only test the selector, with commas, or none. The preset has objc and nums."
_RUN = (
    "Responses to train problems, in any form that tcr align reads. All are trained on, whatever "
    "the budget. They set the tasks, which --tasks narrows."
)
_SELECTOR = "probe (the default), lora, or both as probe+lora. The vote then defaults to the first."
_BACKBONE = "The LoRA selector's model, of a supported architecture. Decoding loads it by name."
_SCALES = (
    "Problems a family that train the heads' scales; 0 for none. By default as many as --problems, "
    "or as 35% of the budget that focus leaves allows, from 12 to 500."
)
_SCALE_TASKS = (
    "With commas. If left out, the fit's tasks, which the plan's estimate always assumes."
)
_FOCUS = (
    "Problems a task that train focus; 0 for none. By default as many as --problems, or as 35% of "
    "the budget allows, from 12 to 500."
)
_FOCUS_TASKS = (
    "With commas. Each hop count is the longest to train on. If left out, the fit's families, at "
    "up to 30 hops."
)
_ABSTAINING = "Problems a task that train the selector of combine=abstaining, outside the budget."
_BUNDLE = (
    "Only add focus or the abstaining selector to this bundle: a folder or a shipped name. "
    "Without --abstaining, --focus defaults to 60."
)


def command(
    context: typer.Context,
    model: options.Model,
    out: options.Out,
    tasks: Annotated[
        list[str] | None,
        typer.Option(help="Families or tasks; by default the paper's and those in TCR_TASK_PATH."),
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Minutes to size the work to; 60.")] = None,
    problems: Annotated[int | None, typer.Option(help=_PROBLEMS)] = None,
    preset: Annotated[
        str | None,
        typer.Option(help="paper: its tasks, sizes and selector. Other options beat it."),
    ] = None,
    hold_out: Annotated[list[str] | None, typer.Option(help=_HOLD_OUT)] = None,
    source: Annotated[
        str | None, typer.Option(help="Of errors: gold (the default), sampled or both.")
    ] = None,
    run: Annotated[Path | None, typer.Option(help=_RUN)] = None,
    scan: Annotated[str | None, typer.Option(help="screened (the default) or exact.")] = None,
    heads: Annotated[int, typer.Option(help="Candidate heads to aim for.")] = 8,
    selector: Annotated[str | None, typer.Option(help=_SELECTOR)] = None,
    backbone: Annotated[str | None, typer.Option(help=_BACKBONE)] = None,
    loss: Annotated[
        str, typer.Option(help="softmax (the paper's multi-label softmax), bce, bpr or zlpr.")
    ] = "softmax",
    scales: Annotated[int | None, typer.Option(help=_SCALES)] = None,
    scale_tasks: Annotated[list[str] | None, typer.Option(help=_SCALE_TASKS)] = None,
    focus: Annotated[int | None, typer.Option(help=_FOCUS)] = None,
    focus_tasks: Annotated[list[str] | None, typer.Option(help=_FOCUS_TASKS)] = None,
    abstaining: Annotated[int | None, typer.Option(help=_ABSTAINING)] = None,
    bundle: Annotated[str | None, typer.Option(help=_BUNDLE)] = None,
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
    """Find a model's erroneous heads, train what corrects them, and write a bundle for tcr-hf.

    The default --backbone is Qwen/Qwen2.5-0.5B-Instruct.

    The exit status is 1 if the model makes no error that a head repairs.
    """
    from lm_eval_tcr.pipelines.fit.settings import STAGES, FitSettings

    if stage not in STAGES:
        raise TcrError(f"--stage {stage} is unknown. Choose from: {', '.join(STAGES)}.")
    given = options.given_options(context, FitSettings)
    lists = {"--scale-tasks": scale_tasks, "--focus-tasks": focus_tasks, "--hold-out": hold_out}
    if context.args and (other := next(filter(lists.get, lists), None)):
        raise TcrError(
            f"{context.args[0]!r} may be meant for --tasks or {other}. Join each list with commas."
        )
    given["backbone"] = backbone or None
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
