"""`tcr eval`: the `lm_eval` command with everything registered."""

import typer

# Every argument, --help included, belongs to lm-eval.
SETTINGS = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}


def command(context: typer.Context) -> None:
    """Run lm_eval with tcr-hf and the tasks registered, for where start-up hooks are off."""
    from lm_eval_tcr.harness.registration import run_command

    run_command(context.args)
