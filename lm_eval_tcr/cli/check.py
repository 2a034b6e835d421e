"""`tcr check`: the contract's properties, run on a family or on a classifier."""

import os
import pkgutil
import sys
import textwrap
from collections.abc import Callable
from string import digits
from typing import TYPE_CHECKING, Annotated

import typer

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.reporting.terminal import printable

if TYPE_CHECKING:
    from lm_eval_tcr.problems import Family

MAX_EXAMPLES = 10_000


def _show(text: str) -> None:
    print(printable(text), flush=True)


def _check_family(family: "Family", examples: int, is_alone: bool) -> bool:
    from lm_eval_tcr.testing import check_family, contract, oracles, overview

    failures = check_family(family, examples)
    if not failures:
        _show(f"{family.name}: ok, {len(family.error_types)} error types")
    shown, verdict = set(), "FAILED" if failures else "WARNING"
    for failure in failures or contract.doubts(family, examples):
        waiver = ""
        if failure.property in oracles.WAIVABLE:
            waiver = (
                f'\nIf that is as you mean it, set WAIVED_CHECKS = ["{failure.property}"] in '
                f"tasks/oracles/{family.files.code.name}."
            )
        _show(f"{family.name}: {verdict} {failure.property}: {failure.message}{waiver}")
        if (problem := failure.problem) and problem.id not in shown:
            shown.add(problem.id)
            _show(f"\nThe smallest failing problem, of {problem.task}:\n\n{problem.question}")
            _show(f"\n{problem.solution}\n")
    # Among several families, a failure would be lost in the examples.
    if is_alone and all(failure.property == "types_fit_their_slots" for failure in failures):
        sample = family.demonstrations(1)[0]
        _show(textwrap.indent(f"\n{sample.question}\n\n{sample.solution}\n", "  | "))
        for kind, case in overview.type_examples(family):
            _show(f"  {kind.number} {kind.name}: {kind.description}\n      {overview.marked(case)}")
    for note in () if failures else overview.notes(family):
        _show(f"  {note}")
    return not failures


def _imported(name: str) -> Callable[..., object]:
    sys.path.append(os.getcwd())  # A console script, unlike `python -m`, doesn't look there.
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise TcrError(
            f"--classifier {name!r:.80} can't be imported ({type(error).__name__}: {error}). Give "
            "it as module:function, with its file in the working directory or on PYTHONPATH"
        ) from None
    if not callable(found):
        raise TcrError(f"--classifier {name!r:.80} is no function; give it as module:function")
    return found


def _check_classifier(classify: Callable[..., object], family: "Family", examples: int) -> bool:
    from lm_eval_tcr.testing import check_classifier

    report = check_classifier(classify, family, examples)
    right = sum(trial.passed for trial in report.trials)
    outcome = "FAILED" if report.misses else "ok"
    _show(f"{family.name}: {outcome}, {right} of {len(report.trials)} verdicts right\n\n{report}\n")
    return not report.misses


def command(
    family: Annotated[
        str | None,
        typer.Argument(help="Default: those in TCR_TASK_PATH, or else the built-in families."),
    ] = None,
    examples: Annotated[
        int, typer.Option(help="Problems to try for each property or error type.")
    ] = 20,
    classifier: Annotated[
        str | None,
        typer.Option(help="Test this error classifier, as module:function, and not the family."),
    ] = None,
) -> None:
    """Check that a family's solver, template and error types agree, and can be read back."""
    from lm_eval_tcr.problems import discovery

    if not 5 <= examples <= MAX_EXAMPLES:
        raise TcrError(f"--examples must be from 5 to {MAX_EXAMPLES:,}, not {examples}")
    packs, broken = discovery.locations()
    if family is not None:
        close = discovery.suggest_task(family.rstrip(digits))  # It takes no hop count.
        if not discovery.is_family(family) and close in packs:
            raise TcrError(f"there is no task family {family!r:.80}. Did you mean {close}?")
        names, broken = [family], []
    elif discovery.user_packs():
        names = [name for name, pack in packs.items() if pack in discovery.user_packs()]
    else:
        names = list(packs)

    classify = None if classifier is None else _imported(classifier)
    failed = False
    for name in names:
        try:
            loaded = discovery.get_family(name)
        except TcrError as error:
            broken.append(str(error))
            continue
        if classify:
            failed |= not _check_classifier(classify, loaded, examples)
        else:
            failed |= not _check_family(loaded, examples, len(names) == 1)
    if broken:
        raise TcrError("\n".join(broken))
    if failed:
        raise typer.Exit(1)
