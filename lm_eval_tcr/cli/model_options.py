"""The options and the first steps that the commands with a model share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.options import Options
from lm_eval_tcr.storage.paths import check_writable
from lm_eval_tcr.storage.work_folders import WorkFolder

_ONLY_UNDER_LM_EVAL = {
    "trace",
    "journal",
    "max_length",
    "think_end_token",
    "chat_template_args",
    "mixed_precision_dtype",
}

# Lets `--tasks a b` stand for `--tasks a,b`.
EXTRA_TASKS = {"context_settings": {"allow_extra_args": True}}

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")]
Out = Annotated[Path, typer.Option(help="A new folder, or that of this command to resume.")]
ModelArgs = Annotated[
    str,
    typer.Option(
        "--model-args", "--model_args", help="As for tcr-hf: heads, tau, mode, dtype, peft, ..."
    ),
]
GenKwargs = Annotated[
    str, typer.Option("--gen-kwargs", "--gen_kwargs", help="As in lm_eval: temperature=0.7,...")
]
Chat = Annotated[
    bool | None, typer.Option("--chat/--plain", help="Whether to apply the chat template.")
]
Multiturn = Annotated[
    bool | None,
    typer.Option(
        "--multiturn/--no-multiturn",
        help="In a chat, whether each demonstration is a separate turn.",
        show_default=False,
    ),
]
System = Annotated[str, typer.Option(help="A system prompt.")]
Demonstrations = Annotated[int, typer.Option(min=0, help="Worked examples before a problem.")]


def given_options(context: typer.Context, declared: type[Options]) -> dict[str, Any]:
    """The command's parameters that have a value and are fields of `declared`."""
    values = {name: context.params.get(name) for name in declared.names()}
    given = {name: value for name, value in values.items() if value is not None}
    if context.args:
        if not given.get("tasks"):
            raise TcrError(f"{context.args[0]!r} follows no option. Put tasks after --tasks.")
        given["tasks"] = [*given["tasks"], *context.args]
    return given


def load_for_pipeline(
    command: str, out: Path, model: str, model_args: str
) -> tuple[Any, Any, dict[str, Any]]:
    """Checks `--out`. Returns the model, its tokenizer, and the options that `model_args` holds."""
    work = WorkFolder(out, command)
    work.check_out()
    check_writable(work.out, "--out", folder=True)
    loaded, template_args = load_plain_model(model, model_args)
    return loaded.model, loaded.tokenizer, {"chat_template_args": template_args or None}


def parse_arguments(option: str, text: str) -> dict[str, Any]:
    from lm_eval_tcr.harness.command import as_dict

    if stray := [item for item in text.split(",") if item.strip() and "=" not in item]:
        raise TcrError(f"{option} takes name=value pairs joined by commas, not {stray[0]!r}.")
    return {name.strip(): value for name, value in as_dict(text).items()}


def checked_generation(text: str) -> dict[str, Any]:
    from lm_eval_tcr.decoding.sampling import check_generation

    given = parse_arguments("--gen-kwargs", text)
    check_generation(given)
    if "max_length" in given:
        raise TcrError("max_length works only under lm_eval. Give max_new_tokens in its place.")
    return given


def generation_settings(text: str) -> dict[str, Any]:
    """lm-eval's names, as `CorrectedModel.generate` takes them."""
    from lm_eval_tcr.harness.task_settings import read_generation

    given = checked_generation(text)
    names = {"until": "stop", "max_gen_toks": "max_new_tokens"}
    return {names.get(name, name): value for name, value in read_generation(given).items()}


def load_model(model: str | None, model_args: str) -> tuple[Any, dict[str, Any]]:
    """The `CorrectedModel` that `tcr-hf` would use, and the arguments of its chat template."""
    from lm_eval_tcr.decoding.randomness import LM_EVAL_SEED

    arguments, template = _loading_arguments(model, model_args)

    from lm_eval_tcr.harness.model import TcrLM

    arguments = {"seed": LM_EVAL_SEED, **arguments}
    return TcrLM(**arguments, journal=False).corrected, template


def load_plain_model(model: str, model_args: str) -> tuple[Any, dict[str, Any]]:
    """For commands that study the model as it is, and so follow no rule."""
    from lm_eval_tcr.correction.settings import Settings

    arguments, template = _loading_arguments(model, model_args)
    if unused := set(Settings.names()) & set(arguments):
        raise TcrError(f"{min(unused)} is a setting of decoding. Leave it out of --model-args.")

    from lm_eval_tcr.harness.loading import CheckedHFLM

    return CheckedHFLM(arguments.pop("pretrained"), Settings(mode="base"), **arguments), template


def _loading_arguments(model: str | None, model_args: str) -> tuple[dict[str, Any], dict[str, Any]]:
    arguments = parse_arguments("--model-args", model_args)
    if model is not None and arguments.setdefault("pretrained", model) != model:
        raise TcrError("The model is named twice. Leave pretrained out of --model-args.")
    if unused := _ONLY_UNDER_LM_EVAL & set(arguments):
        raise TcrError(f"{min(unused)} works only under lm_eval. Leave it out of --model-args.")
    template = {name: arguments.pop(name) for name in ["enable_thinking"] if name in arguments}
    return arguments, template
