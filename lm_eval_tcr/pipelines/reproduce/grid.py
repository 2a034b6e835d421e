"""Which cells a reproduction has: each table's tasks, by its methods and their seeds."""

from dataclasses import dataclass

from lm_eval_tcr.pipelines.reproduce import hop_choice, protocols
from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.problems import parse_task
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runs.cells import Cell

_OF_THE_SWEEP = ("base", "tcr", "ours", "tcr-gold")
_OF_BIG_GSM = ("base", "tcr", "ours")


@dataclass(frozen=True)
class Grid:
    """The tasks of Table 2, of Table 4, of Figure 8 and of Table 11."""

    tasks: list[str]
    error_tasks: list[str]
    sweep_tasks: list[str]
    other_tasks: list[str]

    @classmethod
    def of(cls, settings: ReproduceSettings, tasks: list[str], sizes: TaskSizes) -> "Grid":
        paper, errors, sweep = settings.paper, [], []
        parsed = [parse_task(task) for task in tasks]
        swept = {family.name for family, _ in parsed}
        swept = swept.intersection(protocols.FIGURE_8_FAMILIES) or swept
        for family, hops in parsed:
            as_in_paper = paper is not None and paper.hops.get(family.name) == hops
            error_hops = paper.error_hops.get(family.name, hops) if paper and as_in_paper else hops
            errors.append(f"{family.name}_{error_hops}")
            if settings.sweep and family.name in swept and not settings.task_heads:
                others = family.hop_counts if as_in_paper else hop_choice.around(hops)
                usable = {own for own in others if sizes.is_usable(family, own)}
                sweep += [f"{family.name}_{own}" for own in sorted({hops, *usable})]
        errors, sweep = list(dict.fromkeys(errors)), list(dict.fromkeys(sweep))
        return cls(tasks, errors, sweep, [BIG_GSM] * settings.big_gsm)

    def cells(self, methods: Methods) -> list[Cell]:
        """Table 2 first, a task at a time, so that a run cut short has something to compare."""
        names = methods.names
        parts = (
            (self.tasks, names),
            (self.error_tasks, ["base"]),
            (self.other_tasks, _OF_BIG_GSM),
            (self.sweep_tasks, _OF_THE_SWEEP),
        )
        cells = (
            Cell(method, task, seed)
            for tasks, wanted in parts
            for task in tasks
            for method in names
            if method in wanted
            for seed in methods.seeds(method)
        )
        return list(dict.fromkeys(cells))
