"""Our task names inside lm-eval's `TaskManager`: listed ones, and any other hop count."""

import logging
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from lm_eval.tasks._factory import GROUP_FIELD_NAMES, TaskFactory
from lm_eval.tasks._index import Entry, Kind

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import families, get_family, parse_task
from lm_eval_tcr.problems.discovery import (
    built_in_pack,
    extra_pack,
    is_family,
    locations,
    pack_of,
    paper_tasks,
    suggest_task,
    tasks_in_range,
)
from lm_eval_tcr.problems.loading import BIG_GSM, PAPER_TAG

logger = logging.getLogger(__name__)

# A config with one of these defines another task than ours, whatever it is called.
_DATASET_KEYS = frozenset({"class", "dataset_path", "custom_dataset"})


def is_ours(name: object) -> bool:
    """Whether this has the form of one of our tasks. Its hops or family may be at fault."""
    if not isinstance(name, str):
        return False
    parts = re.fullmatch(r"(.+)_-?[0-9]+", name)
    return name == BIG_GSM or (parts is not None and is_family(parts[1]))


def is_shipped(name: str) -> bool:
    """A task, range or tag of the built-in pack. A user's family may share a name with lm-eval."""
    family = re.sub(r"_[0-9]+(\.\.[0-9]+)?$", "", name)
    return name in (BIG_GSM, PAPER_TAG) or pack_of(family) in (built_in_pack(), extra_pack())


def _tasks_of(name: str) -> list[str]:
    """Those of a range, or of a family at some difficulty. Empty for any other name."""
    if not is_family(name) or name in locations()[0]:
        return tasks_in_range(name)
    family = get_family(name)
    return [f"{family.name}_{hops}" for hops in family.hop_counts]


def likely_meant(name: str) -> str | None:
    """The name of ours that this one is, or is nearly."""
    if is_ours(name) or _tasks_of(name):
        return name
    return suggest_task(name)


def refuse_misspelt(unknown: Iterable[str]) -> None:
    for name in unknown:
        if meant := likely_meant(name):
            raise TcrError(f"There is no task {name!r}. Did you mean {meant}?")


def names_a_dataset(config: dict[str, Any] | None) -> bool:
    return not _DATASET_KEYS.isdisjoint(config or ())


def listed_entries() -> dict[str, Entry]:
    """The paper's splits, and the tags that select several. Tags may overlap; groups may not."""
    tags = {PAPER_TAG: set(paper_tasks())}
    for name, family in families().items():
        tags[name] = {f"{name}_{hops}" for hops in family.hop_counts}
    entries = {name: _entry(name) for name in sorted({BIG_GSM}.union(*tags.values()))}
    return entries | {tag: Entry(tag, Kind.TAG, None, tags=names) for tag, names in tags.items()}


def _entry(name: str) -> Entry:
    return Entry(name, Kind.PY_TASK, yaml_path=None, cfg={"task": name})


class Index(dict[str, Entry]):
    """lm-eval's index of names, which also answers for unlisted hop counts, and for ranges."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or is_ours(name) or bool(_tasks_of(str(name)))

    def __missing__(self, name: str) -> Entry:
        if tasks := _tasks_of(name):
            return Entry(name, Kind.TAG, None, tags=set(tasks))
        if not is_ours(name):
            raise KeyError(name)
        return _entry(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Factory(TaskFactory):
    """Builds our tasks, whether they are named alone, in a group, or in a config of the user's."""

    def __init__(self, meta: dict[str, Any] | None) -> None:
        super().__init__(meta=meta)
        self._group_metadata: dict[str, Any] = {}

    def _build_group(self, group_name: str, raw_cfg: dict[str, Any], *rest: Any) -> Any:
        # lm-eval keeps a group's metadata from its members, which would drop a `data_seed`.
        outer = self._group_metadata
        metadata = raw_cfg.get("metadata")
        if isinstance(metadata, dict):
            self._group_metadata = outer | metadata
        try:
            return super()._build_group(group_name, raw_cfg, *rest)
        finally:
            self._group_metadata = outer

    def _build_task(self, entry: Entry, overrides: dict[str, Any] | None) -> Any:
        if not is_ours(entry.name):
            return super()._build_task(entry, overrides)
        config = self._load_full_config(entry, overrides)
        if names_a_dataset(config):
            return super()._build_task(entry, overrides)
        metadata = self._group_metadata | config["metadata"]
        # A group given as a dict passes its own keys down, its list of tasks included.
        options = {k: v for k, v in config.items() if k not in {*GROUP_FIELD_NAMES, "tag"}}
        if entry.name == BIG_GSM:
            from lm_eval_tcr.harness.big_gsm import BigGsmTask

            return BigGsmTask(entry.name, options, metadata)
        from lm_eval_tcr.harness.hop_task import HopTask

        return HopTask(entry.name, options, metadata)


def attach(manager: Any) -> None:
    """Add our names to a new `TaskManager`. A name that it has already keeps its meaning."""
    if type(manager._factory) is not TaskFactory:
        raise TypeError(f"tasks are built by {type(manager._factory).__name__}")
    added = {}
    for name, entry in listed_entries().items():
        if name not in manager._index:
            added[name] = entry
        elif not is_ours(name) or names_a_dataset(manager._index[name].cfg):
            source = manager._index[name].yaml_path or "one of its tags"
            logger.warning("lm-eval takes %r from %s, not from lm_eval_tcr.", name, source)
    tags = [name for name, entry in added.items() if entry.kind is Kind.TAG]
    # Everything that can fail comes first, so that a failure leaves the manager as it was.
    vars(manager).update(
        _factory=Factory(manager.metadata),
        _index=Index(manager._index | added),
        _all_tasks=sorted([*manager._all_tasks, *added]),
        _all_tags=sorted([*manager._all_tags, *tags]),
        _all_subtasks=sorted([*manager._all_subtasks, *(added.keys() - tags)]),
        match_tasks=partial(_match_tasks, manager),
        list_all_tasks=partial(_list_all_tasks, manager),
    )


def _match_tasks(manager: Any, task_list: str | list[str]) -> list[str]:
    matches = type(manager).match_tasks(manager, task_list)
    patterns = [task_list] if isinstance(task_list, str) else task_list
    tags = set(filter(_tasks_of, patterns))
    unlisted = {
        name for name in {*patterns} - {*matches, *tags} if is_ours(name) or is_family(name)
    }
    for name in unlisted:
        parse_task(name)  # names the fault of a hop count or of a broken family
    return sorted({*matches, *unlisted, *tags})


def _list_all_tasks(manager: Any, *args: Any, **kwargs: Any) -> str:
    tables = type(manager).list_all_tasks(manager, *args, **kwargs)
    ranges = (f"{name}_N (to {family.max_hops})" for name, family in families().items())
    return f"{tables}From lm_eval_tcr, at any hop count N: {', '.join(ranges)}\n"
