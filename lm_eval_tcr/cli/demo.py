"""`tcr demo`: one problem, decoded plainly and corrected."""

from typing import Annotated

import typer

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError


def command(
    task: Annotated[str, typer.Option(help="A family and a hop count.")] = "objc_6",
    seed: Annotated[int, typer.Option(help="Another seed gives another problem.")] = 0,
    model_args: options.ModelArgs = "",
    gen_kwargs: options.GenKwargs = "",
    chat: options.Chat = False,
    system: options.System = "",
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = True,
) -> None:
    """Watch a model solve one problem, plainly and then with correction."""
    from lm_eval_tcr.problems import parse_task

    family, hops = parse_task(task)
    problems = family.problems(hops, 1, "validation", seed)
    if not problems:
        raise TcrError(f"{task} has no validation problem. Use more hops.")

    from lm_eval_tcr.cli.first_look import load_and_show

    style = {"system": system, "demonstrations": demonstrations, "multiturn": multiturn}
    load_and_show(None, problems[0], model_args, gen_kwargs, chat, **style)
    print("One problem is an illustration, not a measurement. --seed N shows another.")
