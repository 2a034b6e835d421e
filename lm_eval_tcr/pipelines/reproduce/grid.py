"""Which cells a reproduction has: each table's tasks, by its methods and their seeds."""

import math
from dataclasses import dataclass

from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.protocols import FIGURE_8_FAMILIES
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.cells import METHODS, Cell

_SWEEP_METHODS = ("base", "tcr", "ours", "tcr-gold")
_BIG_GSM_METHODS = ("base", "tcr", "ours")
# A task that is not the paper's is swept over these multiples of its hop count.
_SWEEP_FACTORS = (0.5, 1.5, 2)


@dataclass(frozen=True)
class Grid:
    """The tasks of Table 2, of Table 4, of Figure 8 and of Table 11."""

    tasks: list[str]
    error_tasks: list[str]
    sweep_tasks: list[str]
    other_tasks: list[str]

    @classmethod
    def of(cls, settings: ReproduceSettings, tasks: list[str], sizes: TaskSizes) -> "Grid":
        paper, error_tasks, sweep_tasks = settings.paper, [], []
        parsed = [parse_task(task) for task in tasks]
        families = {family.name for family, _ in parsed}
        swept = families.intersection(FIGURE_8_FAMILIES) or families
        for family, hops in parsed:
            error_hops, sweep = hops, [math.ceil(factor * hops) for factor in _SWEEP_FACTORS]
            if paper and paper.hops.get(family.name) == hops:
                error_hops, sweep = paper.error_hops.get(family.name, hops), [*family.hop_counts]
            error_tasks.append(f"{family.name}_{error_hops}")
            if settings.sweep and family.name in swept and not settings.task_heads:
                usable = {count for count in sweep if sizes.is_usable(family, count)}
                sweep_tasks += [f"{family.name}_{count}" for count in sorted({hops, *usable})]
        return cls(
            tasks,
            list(dict.fromkeys(error_tasks)),
            list(dict.fromkeys(sweep_tasks)),
            [BIG_GSM] if settings.with_big_gsm else [],
        )

    def cells(self, methods: Methods) -> list[Cell]:
        """Table 2 first, a task at a time, so that a run cut short has something to compare."""
        names = methods.names
        tables = (
            (self.tasks, METHODS),
            (self.error_tasks, ("base",)),
            (self.other_tasks, _BIG_GSM_METHODS),
            (self.sweep_tasks, _SWEEP_METHODS),
        )
        cells = (
            Cell(method, task, seed)
            for tasks, in_table in tables
            for task in tasks
            for method in names
            if method in in_table
            for seed in methods.seeds(method)
        )
        return list(dict.fromkeys(cells))
