"""`tcr ask`: any prompt, decoded plainly and corrected."""

from typing import Annotated

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    prompt: Annotated[str, typer.Argument(help="Any text. A task's question is also checked.")],
    model_args: options.ModelArgs = "",
    gen_kwargs: options.GenKwargs = "",
    chat: options.Chat = None,
    system: options.System = "",
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = True,
) -> None:
    """Watch a model answer a prompt, plainly and then with correction.

    The chat template is applied if the model has one.
    """
    from lm_eval_tcr.problems import families

    if not prompt.strip():
        raise TcrError("The prompt is empty. Give the text to answer, in quotes.")
    readings = (family.read(prompt, exact=True) for family in families().values())
    problem = next(filter(None, readings), None)

    from lm_eval_tcr.cli.first_look import load_and_show

    style = {"system": system, "demonstrations": demonstrations, "multiturn": multiturn}
    load_and_show(model, problem or prompt, model_args, gen_kwargs, chat, **style)
