"""Entry point of `tcr`."""

import errno
import importlib
import logging
import sys

import typer

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.distributed import close_process_group_at_exit

# Each names a module of this package that has a `command` function, and may have `SETTINGS`.
COMMANDS = (
    *("demo", "ask", "generate", "align", "compare", "horizon", "report"),
    *("new-task", "check", "fit", "export", "inspect", "baseline", "reproduce", "eval"),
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
    close_process_group_at_exit()
    # Loading only the command that was asked for keeps start-up short.
    asked = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        build_app(asked or COMMANDS)(prog_name="tcr")
    except TcrError as error:
        print(f"tcr: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = f" at {error.filename}" if error.filename else ""
        print(f"tcr: The disk is full{place}. Make room, and run it again.", file=sys.stderr)
        sys.exit(2)
