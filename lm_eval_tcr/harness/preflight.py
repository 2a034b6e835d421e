"""Checks a run's tasks first, because lm-eval builds them only after it has loaded the model."""

from collections.abc import Iterator, Mapping
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.task_settings import (
    BIG_GSM,
    BIG_GSM_FILE,
    SETTING_NAMES,
    DataSettings,
    read_generation,
    whole_number,
)
from lm_eval_tcr.problems import parse_task


def check_run(run: dict[str, Any]) -> None:
    """`run` holds the arguments of `simple_evaluate`. One without our tasks is left alone."""
    from lm_eval.utils import simple_parse_args_string

    try:
        from lm_eval_tcr.harness import catalogue

        manager = run.get("task_manager")
        index = catalogue.listed_entries() if manager is None else manager.task_index
        names = sorted(set(_our_tasks(run.get("tasks"), index, seen=set())))
    except Exception:
        # A malformed list is lm-eval's to report, and a misfit has had its warning.
        return
    if not names:
        return

    metadata = run.get("metadata") or {}
    if manager is not None:
        _refuse_ignored_metadata(metadata, manager.metadata or {})
        metadata = manager.metadata or {}
    _check_tasks(names, metadata)
    if generation := run.get("gen_kwargs"):
        is_text = isinstance(generation, str)
        read_generation(simple_parse_args_string(generation) if is_text else generation)
    if run.get("num_fewshot") is not None:
        _check_demonstrations(names, whole_number("num_fewshot", run["num_fewshot"], 0))


def _our_tasks(spec: Any, index: Mapping[str, Any], seen: set[str]) -> Iterator[str]:
    """The names of our tasks in a name, a config, or a list of those, through groups and tags."""
    from lm_eval_tcr.harness.catalogue import brings_own_data, is_ours

    if isinstance(spec, list):
        for member in spec:
            yield from _our_tasks(member, index, seen)
    elif isinstance(spec, dict) and not brings_own_data(spec):
        yield from _our_tasks(spec.get("task", spec.get("group")), index, seen)
    elif isinstance(spec, str) and spec not in seen:
        seen.add(spec)
        entry = index.get(spec)
        if entry and entry.kind.name == "TAG":
            yield from _our_tasks(list(entry.tags), index, seen)
        elif entry and entry.kind.name == "GROUP":
            yield from _our_tasks(entry.cfg, index, seen)
        elif is_ours(spec) and not (entry and brings_own_data(entry.cfg)):
            yield spec


def _refuse_ignored_metadata(given: dict[str, Any], used: dict[str, Any]) -> None:
    for name in SETTING_NAMES:
        if name in given and given[name] != used.get(name):
            raise TcrError(
                f"simple_evaluate ignores its metadata ({name}) when it is given a task_manager.\n"
                "Pass the metadata to TaskManager instead."
            )


def _check_tasks(names: list[str], metadata: dict[str, Any]) -> None:
    DataSettings.from_metadata(metadata)
    for name in names:
        if name != BIG_GSM:
            parse_task(name)
        elif BIG_GSM_FILE in metadata:
            from lm_eval_tcr.harness.big_gsm import load_rows

            load_rows(metadata)


def _check_demonstrations(names: list[str], count: int) -> None:
    for name in names:
        if name != BIG_GSM:
            parse_task(name)[0].demonstrations(count)
        else:
            from lm_eval_tcr.harness.big_gsm import refuse_demonstrations

            refuse_demonstrations(count)
