"""What keeps the cells of a reproduction from being compared as equals."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from lm_eval_tcr.runs.cells import Records
from lm_eval_tcr.storage.reproductions import Batch, Layout

_VOTE_SETTINGS = ("heads", "selector_weights", "tau", "votes", "scope", "entropy")
# Times can be compared if one mean batch size is at most this many times the other.
_LARGEST_BATCH_RATIO = 1.25


def caveats(layout: Layout, records: Records) -> list[str]:
    lines = [*_unfinished(layout, records), *_mixed_settings(records), *_unlike_sham(records)]
    if layout.split == "validation" and any(
        cell.method in ("tcr", "ours", "focus") for cell in records
    ):
        lines.append("A fit chooses tau and its rule on validation problems, perhaps on these.")
    return list(dict.fromkeys(lines))


def unlike_batches(records: Records) -> list[str]:
    """The methods that were timed on another device than `base`, or in batches of another size."""
    by_method_and_task: dict[tuple[str, str], list[Batch]] = defaultdict(list)
    for cell, record in records.items():
        by_method_and_task[cell.method, cell.task] += record.batches
    methods = []
    for (method, task), batches in by_method_and_task.items():
        if batches and (base := by_method_and_task.get(("base", task))):
            sizes = [fmean(batch.rows for batch in side) for side in (batches, base)]
            devices = {batch.device for batch in batches + base}
            if max(sizes) > _LARGEST_BATCH_RATIO * min(sizes) or len(devices) > 1:
                methods.append(method)
    return list(dict.fromkeys(methods))


def _unfinished(layout: Layout, records: Records) -> Iterator[str]:
    done = {str(cell): record.problems for cell, record in records.items()}
    if lacking := [name for name, count in layout.cells.items() if done.get(name, 0) < count]:
        share = f"{len(lacking)} of the last command's {len(layout.cells)} cells"
        yield f"Unfinished: {share}, such as {lacking[0]}."


def _mixed_settings(records: Records) -> Iterator[str]:
    """Methods that were run at different times may have had different bundles."""
    # For each task and setting: its values, each with the first method that had it.
    seen: dict[tuple[str, str], dict[Any, str]] = defaultdict(dict)
    for cell, record in records.items():
        if cell.method not in ("ours", "focus", "exp1", "exp2"):
            for name in filter(record.settings.__contains__, _VOTE_SETTINGS):
                seen[cell.task, name].setdefault(record.settings[name], cell.method)
            if "heads" in record.settings:
                skipped = str(record.settings.get("skipped_heads"))
                seen[cell.task, "skipped_heads"].setdefault(skipped, cell.method)
    for (_, name), methods in seen.items():
        if len(methods) > 1:
            yield f"warning: {' and '.join(methods.values())} were run with different {name}."


def _unlike_sham(records: Records) -> Iterator[str]:
    """Under sampling, a lower threshold gains by writing the likeliest token more often."""
    shams = {cell.task: record for cell, record in records.items() if cell.method == "sham"}
    for cell, record in records.items():
        if cell.method == "ours" and cell.task in shams:
            tau, sham_tau = record.settings["tau"], shams[cell.task].settings.get("tau")
            if cell.family in record.settings.get("scaled_families", "").split("+"):
                tau = record.settings.get("scales_tau", tau)
            if tau != sham_tau:
                yield (
                    f"warning: sham has a tau of {sham_tau} where ours has {tau}, so ours less "
                    "sham is partly the trigger's doing. Run the two in another folder with "
                    f"--tau {tau}."
                )
