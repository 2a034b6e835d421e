"""What happens around lm-eval's `simple_evaluate` and `evaluate`, for our tasks or our model."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from lm_eval_tcr.harness import backends, journal, preflight, saving
from lm_eval_tcr.harness.command import as_dict, without_version
from lm_eval_tcr.harness.metrics import OUT_OF_TOKENS
from lm_eval_tcr.harness.preflight import RunArguments
from lm_eval_tcr.harness.task_settings import overridden, read_generation

if TYPE_CHECKING:
    from lm_eval.result_schema import EvalResults

logger = logging.getLogger(__name__)

WEIGHTS = "weights_sha256"


def simple_evaluate(proceed: Callable[..., Any], /, **arguments: Any) -> Any:
    """`proceed` makes lm-eval's call, with any arguments changed that it is given."""
    run = RunArguments._make(map(arguments.get, RunArguments._fields))
    changes = _unpacked_record(run) if run.has_our_model else {}
    run = run._replace(**changes)
    if not preflight.check_run(run):
        return proceed()
    saving.check_places(run.evaluation_tracker, run.use_cache)
    try:
        results = proceed(**changes)
    except BaseException:
        journal.retain()
        raise
    if not results:  # Only the first process gets them.
        return results
    if WEIGHTS in results:
        results["config"][WEIGHTS] = results.pop(WEIGHTS)
    if "tcr" in results["config"]:
        results["config"]["tcr"]["gen_kwargs"] = dict(as_dict(run.gen_kwargs))
    if tracker := run.evaluation_tracker:
        saving.name_folder(tracker, run.model_args, results)
        if tracker.output_path:
            saving.watch(tracker, results)
    return results


def _unpacked_record(run: RunArguments) -> dict[str, Any]:
    """The arguments that change where a `config.tcr` is passed back as the model's.

    Its generation settings become lm-eval's `gen_kwargs`, so that lm-eval's records of the new run
    are right too. Those that the user gives win.
    """
    from lm_eval_tcr.correction.record import EarlierRun

    changes = {}
    if isinstance(run.model, str):
        earlier, _ = EarlierRun.split(as_dict(run.model_args))
        if isinstance(run.model_args, dict):
            changes["model_args"] = without_version(run.model_args)
    else:
        earlier = run.model.earlier
    if earlier.gen_kwargs:
        given = read_generation(as_dict(run.gen_kwargs))
        recorded = read_generation(earlier.gen_kwargs) if given else earlier.gen_kwargs
        changes["gen_kwargs"] = overridden(recorded, given)
    return changes


def evaluate(proceed: Callable[[], Any], /, lm: Any = None, task_dict: Any = None, **_: Any) -> Any:
    tasks = {task.task_name for task in _our_tasks(task_dict)}
    if not tasks:
        return proceed()
    from lm_eval_tcr.harness.backend_hooks import returning_completions

    lm = lm.lm if type(lm).__name__ == "CachingLM" else lm
    about = {}
    with ExitStack() as stack:
        stack.enter_context(backends.answering(lm))
        if "TcrLM" not in backends.class_names(lm):
            stack.enter_context(returning_completions(lm, tasks))
            about = weights_of(lm)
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


def weights_of(lm: Any) -> dict[str, str]:
    """A path doesn't say whether the model there was trained again."""
    if "HFLM" in backends.class_names(lm):
        from lm_eval_tcr.runtime.fingerprint import weights_digest

        # Some quantised or compiled models don't show their weights, and must run all the same.
        with suppress(AttributeError, RuntimeError, TypeError):
            return {WEIGHTS: weights_digest(lm.model)}
    return {}


def _warn_of_cut_responses(task: str, results: "EvalResults") -> None:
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
