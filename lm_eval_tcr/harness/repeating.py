"""Makes a `config.tcr` that is passed back the command that it came from.

Its generation settings become lm-eval's `gen_kwargs`, so that lm-eval's own records of the new
run are right too.
"""

from typing import Any

from lm_eval_tcr.harness.command import as_dict, without_version


def unpacked(run: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `simple_evaluate` that change. The user's own `gen_kwargs` win."""
    from lm_eval_tcr.correction.record import EarlierRun
    from lm_eval_tcr.harness.task_settings import overridden, read_generation

    model_args, changes = run.get("model_args"), {}
    if isinstance(run["model"], str):
        earlier, _ = EarlierRun.split(as_dict(model_args or {}))
        if isinstance(model_args, dict):
            changes["model_args"] = without_version(model_args)
    else:
        earlier = run["model"].earlier
    if earlier.gen_kwargs:
        given = read_generation(as_dict(run.get("gen_kwargs") or {}))
        recorded = read_generation(earlier.gen_kwargs) if given else earlier.gen_kwargs
        changes["gen_kwargs"] = overridden(recorded, given)
    return changes
