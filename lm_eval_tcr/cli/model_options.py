"""The options of every command that loads a model."""

from typing import Annotated, Any

import typer

from lm_eval_tcr.errors import TcrError

_ONLY_UNDER_LM_EVAL = {
    "trace",
    "journal",
    "max_length",
    "think_end_token",
    "chat_template_args",
    "mixed_precision_dtype",
}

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
        help="In a chat, whether each demonstration has turns of its own.",
        show_default=False,
    ),
]
System = Annotated[str, typer.Option(help="A system prompt.")]
Demonstrations = Annotated[int, typer.Option(min=0, help="Worked examples before a problem.")]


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


def load_model(
    model: str | None, model_args: str, plain: bool = False
) -> tuple[Any, dict[str, Any]]:
    """The `CorrectedModel` that `tcr-hf` would use, and the arguments of its chat template.

    `plain` is for commands that study the model as it is.
    """
    from lm_eval_tcr.correction.settings import Settings
    from lm_eval_tcr.decoding.randomness import LM_EVAL_SEED

    given = parse_arguments("--model-args", model_args)
    if plain and (unused := set(Settings.names()) & set(given)):
        raise TcrError(f"{min(unused)} is a setting of decoding. Leave it out of --model-args.")
    arguments: dict[str, Any] = {"seed": LM_EVAL_SEED}
    arguments |= ({"mode": "base"} if plain else {}) | given
    if model is not None and arguments.setdefault("pretrained", model) != model:
        raise TcrError("The model is named twice. Leave pretrained out of --model-args.")
    if unused := _ONLY_UNDER_LM_EVAL & set(arguments):
        raise TcrError(f"{min(unused)} works only under lm_eval. Leave it out of --model-args.")
    template = {name: arguments.pop(name) for name in ["enable_thinking"] if name in arguments}

    from lm_eval_tcr.harness.model import TcrLM

    return TcrLM(**arguments, journal=False).corrected, template
