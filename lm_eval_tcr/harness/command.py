"""What changes in the `lm_eval` command: short errors, a quick start, and `tcr-hf`'s batch size."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from lm_eval_tcr.errors import TcrError

MODEL_NAME = "tcr-hf"
OUR_MODELS = {
    MODEL_NAME: "lm_eval_tcr.harness.model:TcrLM",
    "tcr-server": "lm_eval_tcr.harness.server_model:ServerLM",
}
_NOT_FOUND = "Tasks not found: "
# Whether the `TaskManager` that is being made needs none of lm-eval's own tasks.
only_our_tasks = ContextVar("only_our_tasks", default=False)


def execute(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _execute(original, *args, **kwargs)
    except BaseException as error:
        if journal := sys.modules.get("lm_eval_tcr.harness.journal"):
            journal.retain()
        if not isinstance(error, TcrError):
            raise
        print(f"tcr: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _execute(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = original(*args, **kwargs)
    except ValueError as error:
        if str(error).startswith(_NOT_FOUND):
            from lm_eval_tcr.harness.catalogue import refuse_misspelt

            refuse_misspelt(str(error).removeprefix(_NOT_FOUND).split(", "))
        raise
    sys.stdout.flush()  # With no --output_path, the printed table is the only result.
    return result


def from_cli(original: Callable[..., Any], namespace: Any) -> Any:
    """Leaves an unset batch size unset for `tcr-hf`, which can't tell lm-eval's 1 from a user's."""
    config = original(namespace)
    if config.model == MODEL_NAME and not getattr(namespace, "batch_size", None):
        file = getattr(namespace, "config", None)
        if not (file and "batch_size" in config.load_yaml_config(file)):
            config.batch_size = None
    if config.model in OUR_MODELS and "version" in config.model_args:
        config.metadata = without_version(config.metadata)
    return config


def process_tasks(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Indexing lm-eval's thousands of task files takes longer than all else at the start."""
    from lm_eval_tcr.harness.catalogue import is_shipped

    listed = [config.tasks] if isinstance(config.tasks, str) else config.tasks
    are_ours = all(isinstance(t, str) and all(map(is_shipped, t.split(","))) for t in listed)
    before = only_our_tasks.set(are_ours and not config.include_path)
    try:
        return original(config, *args, **kwargs)
    finally:
        only_our_tasks.reset(before)


def as_dict(arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Reads `name=value,name=value` as lm-eval does."""
    from lm_eval.utils import simple_parse_args_string

    return simple_parse_args_string(arguments) if isinstance(arguments, str) else arguments or {}


def without_version(arguments: dict[str, Any]) -> dict[str, Any]:
    """A `config.tcr` has ours, which lm-eval would copy into each task's metadata as the task's."""
    return {name: value for name, value in arguments.items() if name != "version"}
