"""`tcr baseline`: trains LoFiT, Exp1 or Exp3."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.distributed import process_rank

SETTINGS = options.EXTRA_TASKS


def command(
    context: typer.Context,
    kind: Annotated[str, typer.Argument(help="lofit, exp1 or exp3.")],
    model: options.Model,
    out: options.Out,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            help="To train on, such as objc_10; else the fit's. A family stands for the fit's hop "
            "counts, or for lofit, failing that, for the paper's."
        ),
    ] = None,
    fit: Annotated[
        Path | None, typer.Option(help="A tcr fit folder: its errors, tasks and prompt format.")
    ] = None,
    problems: Annotated[
        int | None, typer.Option(help="Texts for each task; 300 for lofit, else all the fit's.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="5 for each stage of lofit, else 3.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="8 texts for lofit, else 16 errors.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="0.01 for lofit's offsets, 0.0001 for an adapter.")
    ] = None,
    heads: Annotated[int | None, typer.Option(help="How many lofit keeps; 3% of all.")] = None,
    scale_rate: Annotated[float | None, typer.Option(help="For lofit's scales; 0.005.")] = None,
    l1: Annotated[float | None, typer.Option(help="The penalty on those scales; 0.001.")] = None,
    seed: Annotated[int, typer.Option(help="For lofit's problems, and for training.")] = 0,
    model_args: options.ModelArgs = "",
    chat: options.Chat = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    demonstrations: Annotated[
        int | None, typer.Option(help="Worked examples before a problem; the fit's, else 2.")
    ] = None,
    multiturn: options.Multiturn = None,
) -> None:
    """Train one of the paper's baselines, and print the lm_eval command that loads it."""
    out = out.expanduser()
    if "," in str(out.resolve()):
        raise TcrError("lm_eval can't load a path with a comma in it. Give another --out.")

    from lm_eval_tcr.pipelines.baseline.pipeline import train_baseline
    from lm_eval_tcr.pipelines.baseline.settings import ONE_ADAPTER, BaselineSettings

    given = options.given_options(context, BaselineSettings)
    BaselineSettings.of(kind, given)  # A mistake is named before the model loads.
    loading = options.parse_arguments("--model-args", model_args)
    if loading.get("peft") or loading.get("delta"):
        raise TcrError(ONE_ADAPTER)
    loaded, tokenizer, more = options.load_for_pipeline("baseline", out, model, model_args)
    result = train_baseline(loaded, tokenizer, kind, out, **given | more)
    if process_rank() == 0:
        print((out / "README.md").read_text(encoding="utf-8"))
        print(_evaluation_command(result, model_args))


def _evaluation_command(result: dict[str, Any], model_args: str) -> str:
    """With the prompt format of the training, and the user's arguments as they were typed."""
    settings = result["settings"]
    pairs = (item.partition("=") for item in model_args.split(",") if item.strip())
    typed = {name.strip(): value for name, _, value in pairs}
    arguments = result["model_args"] | settings["chat_template_args"] | typed
    words = ["lm_eval", "--model", "tcr-hf", "--tasks", ",".join(settings["tasks"])]
    # lm_eval hands these two to the model itself, and fails if they come twice.
    words += ["--batch_size", arguments.pop("batch_size", "auto")]
    words += ["--device", arguments.pop("device")] if "device" in arguments else []
    words += ["--num_fewshot", str(settings["demonstrations"])]
    words += ["--apply_chat_template"] * settings["chat"]
    words += [] if settings.get("multiturn", True) else ["--fewshot_as_multiturn", "false"]
    words += ["--system_instruction", settings["system"]] if settings["system"] else []
    words += ["--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())]
    return shlex.join(words)
