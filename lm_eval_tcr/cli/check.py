"""`tcr check`: the contract's properties, run on a family."""

from string import digits
from typing import Annotated

import typer

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.terminal import printable

MAX_EXAMPLES = 10_000


def _show(text: str) -> None:
    print(printable(text), flush=True)


def command(
    family: Annotated[
        str | None,
        typer.Argument(help="Default: those in TCR_TASK_PATH, or else the built-in families."),
    ] = None,
    examples: Annotated[int, typer.Option(help="Problems to try for each property.")] = 20,
) -> None:
    """Check that a family's solver, template and error types agree, and can be read back."""
    from lm_eval_tcr.problems import discovery
    from lm_eval_tcr.testing import check_family

    if not 5 <= examples <= MAX_EXAMPLES:
        raise TcrError(f"--examples must be from 5 to {MAX_EXAMPLES:,}, not {examples}")
    packs, broken = discovery.locations()
    if family is not None:
        close = discovery.suggest_task(family.rstrip(digits))  # It takes no hop count.
        if family not in packs and close in packs:
            raise TcrError(f"there is no task family {family!r:.80}. Did you mean {close}?")
        names, broken = [family], []
    elif discovery.user_packs():
        names = [name for name, pack in packs.items() if pack != discovery.built_in_pack()]
    else:
        names = list(packs)

    failed = False
    for name in names:
        try:
            loaded = discovery.get_family(name)
        except TcrError as error:
            broken.append(str(error))
            continue
        failures = check_family(loaded, examples)
        failed = failed or bool(failures)
        if not failures:
            oracle = "" if loaded.oracle else "; no oracle() checks the solver's answers"
            _show(f"{name}: ok, {len(loaded.error_types)} error types{oracle}")
        shown = set()
        for failure in failures:
            _show(f"{name}: FAILED {failure.property}: {failure.message}")
            if (problem := failure.problem) and problem.id not in shown:
                shown.add(problem.id)
                _show(f"\nThe smallest failing problem, of {problem.task}:\n\n{problem.question}")
                _show(f"\n{problem.solution}\n")
    if broken:
        raise TcrError("\n".join(broken))
    if failed:
        raise typer.Exit(1)
