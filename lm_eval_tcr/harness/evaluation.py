"""What happens around lm-eval's `simple_evaluate` and `evaluate`, for our tasks or our model."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from lm_eval_tcr.harness import backends, journal, preflight, repeating, saving
from lm_eval_tcr.harness.command import as_dict
from lm_eval_tcr.harness.metrics import OUT_OF_TOKENS

logger = logging.getLogger(__name__)

WEIGHTS = "weights_sha256"


def simple_evaluate(run: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    """`run` holds the call's arguments, and `proceed` makes the call."""
    changes = repeating.unpacked(run) if preflight.is_our_model(run.get("model")) else {}
    run = run | changes
    if not preflight.check_run(run):
        return proceed()
    saving.check_places(run)
    try:
        results = proceed(**changes)
    except BaseException:
        journal.retain()
        raise
    if results and WEIGHTS in results:
        results["config"][WEIGHTS] = results.pop(WEIGHTS)
    if results and "tcr" in results["config"]:
        results["config"]["tcr"]["gen_kwargs"] = dict(as_dict(run.get("gen_kwargs") or {}))
    if results and (tracker := run.get("evaluation_tracker")):
        saving.name_folder(tracker, run, results)
        if tracker.output_path:
            saving.watch(tracker, results)
    return results


def evaluate(run: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    tasks = {task.task_name for task in _our_tasks(run.get("task_dict"))}
    if not tasks:
        return proceed()
    from lm_eval_tcr.harness.backend_hooks import returning_completions

    lm = run["lm"].lm if type(run["lm"]).__name__ == "CachingLM" else run["lm"]
    about = {}
    with ExitStack() as stack:
        stack.enter_context(backends.answering(lm))
        if "TcrLM" not in backends.class_names(lm):
            stack.enter_context(returning_completions(lm, tasks))
            about = _weights(lm)
        results = proceed()
    if results:
        results.update(about)
        for task in sorted(tasks):
            _warn_of_cut_responses(task, results)
    return results


def _our_tasks(tree: Any) -> Iterator[Any]:
    base = sys.modules.get("lm_eval_tcr.harness.base_task")
    if isinstance(tree, dict):
        for member in tree.values():
            yield from _our_tasks(member)
    elif base and isinstance(tree, base.ReasoningTask):
        yield tree


def _weights(lm: Any) -> dict[str, str]:
    """A path doesn't say whether the model there was trained again."""
    if "HFLM" in backends.class_names(lm):
        from lm_eval_tcr.runtime.fingerprint import weights_digest

        # Some quantised or compiled models don't show their weights, and must run all the same.
        with suppress(AttributeError, RuntimeError, TypeError):
            return {WEIGHTS: weights_digest(lm.model)}
    return {}


def _warn_of_cut_responses(task: str, results: dict[str, Any]) -> None:
    scores = results["results"].get(task, {})
    share = scores.get(f"{OUT_OF_TOKENS.name},none", 0)
    budget = results["configs"][task]["generation_kwargs"]["max_gen_toks"]
    fix = (
        f"If they were not going in circles, raise the limit of {budget} with --gen_kwargs "
        "max_gen_toks=N. A model that thinks first needs several times as many tokens, unless "
        "enable_thinking=false in --model_args turns that off."
    )
    if share > 0:
        logger.warning(
            "%s: %.3g%% of the responses ran out of tokens before their answer, and count as "
            "wrong. %s",
            *(task, 100 * share, fix),
        )
    elif math.isnan(share) and (share := scores.get("incomplete,none", 0)):
        logger.warning(
            "%s: %.3g%% of the responses stop early, and this back end doesn't tell whether they "
            "ran out of tokens. %s",
            *(task, 100 * share, fix),
        )
