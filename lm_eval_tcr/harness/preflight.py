"""Checks a run's tasks first, because lm-eval builds them only after it has loaded the model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.backends import class_names
from lm_eval_tcr.harness.command import OUR_MODELS, as_dict
from lm_eval_tcr.harness.task_settings import (
    BIG_GSM_FILE,
    SETTING_NAMES,
    DataSettings,
    at_difficulty,
    check_difficulty_settings,
    read_generation,
    reader_of,
    warn_of_unread_settings,
    whole_number,
)
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.loading import BIG_GSM


class RunArguments(NamedTuple):
    """Those of `simple_evaluate` that we read, as its caller gave them."""

    model: Any
    model_args: Any
    tasks: Any
    task_manager: Any
    metadata: Any
    num_fewshot: Any
    gen_kwargs: Any
    use_cache: Any
    evaluation_tracker: Any
    samples: Any

    @property
    def has_our_model(self) -> bool:
        is_named = isinstance(self.model, str) and self.model in OUR_MODELS
        return is_named or "TcrLM" in class_names(self.model)


class _Use(NamedTuple):
    """One of our tasks, with the settings that a config or a group gives it."""

    name: str
    settings: dict[str, Any]


def check_run(run: RunArguments) -> bool:
    """False if none of it is ours to check."""
    if run.has_our_model and run.gen_kwargs:
        from lm_eval_tcr.decoding.sampling import check_generation

        given = as_dict(run.gen_kwargs)
        if "stop" in given:
            raise TcrError("The generation setting `stop` is unknown. Write `until`.")
        check_generation(given)
    try:
        from lm_eval_tcr.harness import catalogue

        manager = run.task_manager
        index = catalogue.listed_entries() if manager is None else manager.task_index
        uses = list(_our_tasks(run.tasks, index, {}, within=()))
        named = [name for name in run.tasks or () if isinstance(name, str)]
    except TcrError:
        raise
    except Exception:
        # A malformed list is lm-eval's to report, and a misfit has had its warning.
        return run.has_our_model
    _refuse_misspelt_tasks(named, manager)
    if uses:
        _check_uses(run, uses)
    return run.has_our_model or bool(uses)


def _refuse_misspelt_tasks(names: list[str], manager: Any) -> None:
    from lm_eval.tasks import TaskManager

    from lm_eval_tcr.harness.catalogue import likely_meant, refuse_misspelt

    # Indexing lm-eval's own tasks takes seconds, so it is left for a name that is in doubt.
    if doubtful := [name for name in names if likely_meant(name) not in (None, name)]:
        index = (manager or TaskManager()).task_index
        refuse_misspelt(name for name in doubtful if name not in index and not Path(name).exists())


def _check_uses(run: RunArguments, uses: list[_Use]) -> None:
    _refuse_rival_settings(uses)
    metadata = run.metadata or {}
    if run.task_manager is not None:
        metadata = run.task_manager.metadata or {}
        for name in SETTING_NAMES:
            if name in (run.metadata or {}) and run.metadata[name] != metadata.get(name):
                raise TcrError(
                    f"simple_evaluate ignores its metadata ({name}) when it is given a "
                    "task_manager.\nPass the metadata to TaskManager instead."
                )
    DataSettings.from_metadata(metadata)
    reader_of(metadata)
    shots = None if run.num_fewshot is None else whole_number("num_fewshot", run.num_fewshot, 0)
    chosen = []
    for name in sorted({use.name for use in uses}):
        if name == BIG_GSM:
            from lm_eval_tcr.harness import big_gsm

            big_gsm.refuse_demonstrations(shots or 0)
            if BIG_GSM_FILE in metadata:
                big_gsm.load_rows(metadata)
        else:
            family, hops = parse_task(name)
            family.demonstrations(shots or 0)
            chosen.append(at_difficulty(family, metadata))
            _refuse_samples_of_a_renamed_task(run, name, f"{chosen[-1].name}_{hops}")
    if chosen:
        check_difficulty_settings(chosen, metadata, as_dict(run.model_args))
    warn_of_unread_settings(metadata, as_dict(run.model_args))
    read_generation(as_dict(run.gen_kwargs))


def _refuse_samples_of_a_renamed_task(run: RunArguments, name: str, renamed: str) -> None:
    """lm-eval would pass over the entry, and run every problem."""
    if name != renamed and name in (run.samples or ()):
        raise TcrError(f"At this difficulty {name} is called {renamed}. Write that in --samples.")


def _our_tasks(
    spec: Any, index: Mapping[str, Any], settings: dict[str, Any], within: tuple[str, ...]
) -> Iterator[_Use]:
    """Our tasks in a name, a config or a list of those."""
    from lm_eval_tcr.harness.catalogue import is_ours, names_a_dataset

    if isinstance(spec, list):
        for member in spec:
            yield from _our_tasks(member, index, settings, within)
    elif isinstance(spec, dict) and not names_a_dataset(spec):
        given = {key: value for key, value in spec.items() if key not in ("task", "group")}
        yield from _our_tasks(spec.get("task", spec.get("group")), index, settings | given, within)
    elif isinstance(spec, str) and spec not in within:
        entry = index.get(spec)
        if entry and entry.kind.name == "TAG":
            yield from _our_tasks(list(entry.tags), index, settings, (*within, spec))
        elif entry and entry.kind.name == "GROUP":
            yield from _our_tasks(entry.cfg, index, settings, (*within, spec))
        elif is_ours(spec) and not (entry and names_a_dataset(entry.cfg)):
            yield _Use(spec, settings)


def _refuse_rival_settings(uses: list[_Use]) -> None:
    first: dict[str, _Use] = {}
    for use in uses:
        if first.setdefault(use.name, use) != use:
            raise TcrError(
                f"{use.name} is selected twice, in different groups or with different settings, "
                "but lm-eval runs a name once.\nKeep one, and give the other a run of its own."
            )
