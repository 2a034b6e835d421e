"""Checks a run's tasks first, because lm-eval builds them only after it has loaded the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.backends import class_names
from lm_eval_tcr.harness.command import MODEL_NAME, as_dict
from lm_eval_tcr.harness.task_settings import (
    BIG_GSM_FILE,
    SETTING_NAMES,
    DataSettings,
    read_generation,
    warn_of_unread_settings,
    whole_number,
)
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.loading import BIG_GSM


def is_our_model(model: Any) -> bool:
    return model == MODEL_NAME or "TcrLM" in class_names(model)


def check_run(run: dict[str, Any]) -> bool:
    """`run` holds the arguments of `simple_evaluate`. False if none of it is ours to check."""
    our_model = is_our_model(run.get("model"))
    if our_model and run.get("gen_kwargs"):
        from lm_eval_tcr.decoding.sampling import check_generation

        given = as_dict(run["gen_kwargs"])
        if "stop" in given:
            raise TcrError("The generation setting `stop` is unknown. Write `until`.")
        check_generation(given)
    try:
        from lm_eval_tcr.harness import catalogue

        manager = run.get("task_manager")
        index = catalogue.listed_entries() if manager is None else manager.task_index
        uses = list(_our_tasks(run.get("tasks"), index, {}, within=()))
        named = [name for name in run.get("tasks") or () if isinstance(name, str)]
    except Exception:
        # A malformed list is lm-eval's to report, and a misfit has had its warning.
        return our_model
    _refuse_misspelt_tasks(named, manager)
    if uses:
        _check_uses(run, uses, manager)
    return our_model or bool(uses)


def _refuse_misspelt_tasks(names: list[str], manager: Any) -> None:
    from lm_eval.tasks import TaskManager

    from lm_eval_tcr.harness.catalogue import likely_meant, refuse_misspelt

    # Indexing lm-eval's own tasks takes seconds, so it is left for a name that is in doubt.
    if doubtful := [name for name in names if likely_meant(name) not in (None, name)]:
        index = (manager or TaskManager()).task_index
        refuse_misspelt(name for name in doubtful if name not in index and not Path(name).exists())


def _check_uses(run: dict[str, Any], uses: list[tuple[str, dict[str, Any]]], manager: Any) -> None:
    _refuse_rival_settings(uses)
    names = sorted({name for name, _ in uses})

    metadata = run.get("metadata") or {}
    if manager is not None:
        _refuse_ignored_metadata(metadata, manager.metadata or {})
        metadata = manager.metadata or {}
    _check_tasks(names, metadata)
    warn_of_unread_settings(metadata, as_dict(run.get("model_args") or {}))
    read_generation(as_dict(run.get("gen_kwargs") or {}))
    if run.get("num_fewshot") is not None:
        _check_demonstrations(names, whole_number("num_fewshot", run["num_fewshot"], 0))


def _our_tasks(
    spec: Any, index: Mapping[str, Any], settings: dict[str, Any], within: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Our tasks in a name, a config or a list of those, each with the settings given to it."""
    from lm_eval_tcr.harness.catalogue import brings_own_data, is_ours

    if isinstance(spec, list):
        for member in spec:
            yield from _our_tasks(member, index, settings, within)
    elif isinstance(spec, dict) and not brings_own_data(spec):
        given = {key: value for key, value in spec.items() if key not in ("task", "group")}
        yield from _our_tasks(spec.get("task", spec.get("group")), index, settings | given, within)
    elif isinstance(spec, str) and spec not in within:
        entry = index.get(spec)
        if entry and entry.kind.name == "TAG":
            yield from _our_tasks(list(entry.tags), index, settings, (*within, spec))
        elif entry and entry.kind.name == "GROUP":
            yield from _our_tasks(entry.cfg, index, settings, (*within, spec))
        elif is_ours(spec) and not (entry and brings_own_data(entry.cfg)):
            yield spec, settings


def _refuse_rival_settings(uses: list[tuple[str, dict[str, Any]]]) -> None:
    first: dict[str, dict[str, Any]] = {}
    for name, settings in uses:
        if first.setdefault(name, settings) != settings:
            raise TcrError(
                f"{name} is selected twice, in different groups or with different settings, "
                "but lm-eval runs a name once.\nKeep one, and give the other a run of its own."
            )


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
