"""Every change that this package makes to a running lm-eval, which has no plug-in mechanism.

Each wraps one of lm-eval's functions in memory, and leaves other people's tasks and models as
they were. Nothing heavy is imported here: the start-up hook loads this module for every use of
lm-eval.
"""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import command
from lm_eval_tcr.harness.command import OUR_MODELS

logger = logging.getLogger(__name__)

_warned = False


def register() -> None:
    """Add our models and the tasks to lm-eval, for when the start-up hook is off.

    Call it before making a `TaskManager` or importing `simple_evaluate`. Calling it again, or
    with the hook on, changes nothing.
    """
    for name, extend in EXTENSIONS.items():
        try:
            importlib.import_module(name)
            extend()
        except (ImportError, AttributeError, TypeError) as error:
            raise TcrError(_misfit(error)) from error


def run_command(arguments: list[str]) -> None:
    """The `lm_eval` command, whether or not the start-up hook is on."""
    from lm_eval.__main__ import cli_evaluate

    register()
    sys.argv = ["lm_eval", *arguments]
    cli_evaluate()


def extend_or_warn(module_name: str) -> None:
    """The hook's way in, once lm-eval's module has loaded. It never raises."""
    try:
        EXTENSIONS[module_name]()
    except Exception as error:
        _warn_once(error)


def _misfit(error: Exception) -> str:
    try:
        installed = f"lm-eval {version('lm_eval')}"
    except ImportError:
        installed = "this lm-eval"
    return (
        f"lm_eval_tcr does not fit {installed} ({type(error).__name__}: {error}).\n"
        "Install lm_eval==0.4.13 to use it, or set TCR_NO_HOOK=1 to run lm-eval without it."
    )


def _warn_once(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        logger.warning(_misfit(error))


def _wrap(owner: Any, name: str, around: Callable[..., Any], needs: tuple[str, ...] = ()) -> None:
    """Replace `owner.name` by `around(original, ...)`, once, if it has the parameters needed."""
    original = getattr(owner, name)
    if getattr(original, "_wrapped_by_tcr", False):
        return
    if missing := set(needs) - set(inspect.signature(original).parameters):
        raise TypeError(f"{name} takes no {', '.join(sorted(missing))}")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper._wrapped_by_tcr = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def _by_name(around: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `around` the call itself, which takes changes, and the call's arguments by name."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs
        return around(functools.partial(original, **named), **named)

    return wrapper


def _add_model() -> None:
    from lm_eval.api.registry import model_registry

    for name, target in OUR_MODELS.items():
        if name not in model_registry:  # A later lm-eval finds it by the entry point.
            model_registry.register(name, target=target)


def _add_tasks() -> None:
    from lm_eval.tasks.manager import TaskManager

    def initialise(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        if command.only_our_tasks.get():
            kwargs["include_defaults"] = False
        original(manager, *args, **kwargs)
        try:
            from lm_eval_tcr.harness.catalogue import attach

            attach(manager)
        except Exception as error:
            _warn_once(error)

    _wrap(TaskManager, "__init__", initialise)


def _add_checks() -> None:
    from lm_eval import evaluator_utils

    from lm_eval_tcr.harness import evaluation, metrics

    # The module is still being imported, so it is not yet an attribute of its package.
    evaluator = sys.modules["lm_eval.evaluator"]
    simple = _by_name(evaluation.simple_evaluate)
    _wrap(evaluator, "simple_evaluate", simple, needs=("tasks", "task_manager"))
    _wrap(evaluator, "evaluate", _by_name(evaluation.evaluate), needs=("lm", "task_dict"))
    _wrap(evaluator_utils, "stderr_for_metric", metrics.stderr_for_metric, needs=("metric",))


def _extend_command() -> None:
    from lm_eval._cli.harness import HarnessCLI

    def execute(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from lm_eval.config.evaluate_config import EvaluatorConfig

        _wrap(EvaluatorConfig, "from_cli", command.from_cli, needs=("namespace",))
        _wrap(EvaluatorConfig, "process_tasks", command.process_tasks)
        return command.execute(original, *args, **kwargs)

    _wrap(HarnessCLI, "execute", execute)


# What to do after each of lm-eval's modules loads. The hook watches the same names.
EXTENSIONS: dict[str, Callable[[], None]] = {
    "lm_eval.models": _add_model,
    "lm_eval.tasks": _add_tasks,
    "lm_eval.evaluator": _add_checks,
    "lm_eval._cli": _extend_command,
}
