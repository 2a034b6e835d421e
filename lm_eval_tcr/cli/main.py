"""Entry point of `tcr`."""

import importlib
import logging
import sys

import typer

from lm_eval_tcr.errors import TcrError

# Each names a module of this package that has a `command` function, and may have `SETTINGS`.
COMMANDS = (
    *("demo", "ask", "generate", "align", "compare", "report"),
    *("new-task", "check", "fit", "inspect", "baseline", "reproduce", "eval"),
)


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def tcr() -> None:
        """Measure, locate and correct a language model's errors on long chains of reasoning."""

    for name in names:
        module = importlib.import_module(f"lm_eval_tcr.cli.{name.replace('-', '_')}")
        app.command(name, **getattr(module, "SETTINGS", {}))(module.command)
    return app


def main() -> None:
    logging.basicConfig(format="%(message)s")
    # Loading only the command that was asked for keeps start-up short.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        build_app(asked or COMMANDS)(prog_name="tcr")
    except TcrError as error:
        print(f"tcr: {error}", file=sys.stderr)
        sys.exit(2)
