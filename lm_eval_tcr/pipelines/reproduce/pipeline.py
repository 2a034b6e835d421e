"""From a model to its finished cells: the plan, the hop search, the training and the runs."""

import logging
import sys
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import big_gsm
from lm_eval_tcr.pipelines.costs import Timing
from lm_eval_tcr.pipelines.reproduce import hop_choice, plan
from lm_eval_tcr.pipelines.reproduce.cell_runs import CellRuns
from lm_eval_tcr.pipelines.reproduce.evaluation import Evaluator
from lm_eval_tcr.pipelines.reproduce.grid import Grid
from lm_eval_tcr.pipelines.reproduce.hop_trials import HopTrials, out_of_tokens_notice
from lm_eval_tcr.pipelines.reproduce.methods import TRAINED, Methods, needs_bundle
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.sharing import SMALLEST_PIECE, Piece, Team, divided
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.pipelines.reproduce.training import Training, check_baselines
from lm_eval_tcr.pipelines.setting_checks import family_and_hops
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runs import cells
from lm_eval_tcr.runs.cells import Cell

logger = logging.getLogger(__name__)

_COMMAND = "reproduce"


class NoTasksError(Exception):
    """A finding, not a fault: at no hop count is the model neither too good nor too bad."""


class Reproduction:
    """Loads the model. Every process of a launch must make the same calls."""

    def __init__(self, settings: ReproduceSettings, out: Path) -> None:
        StageRunner(out, _COMMAND).check_out()
        check_baselines(settings)
        if settings.bundle is not None:
            load_bundle(settings.bundle)
        if settings.big_gsm_file is not None:
            big_gsm.load_rows(settings.metadata)
        self._settings, self._out = settings, out
        self._work, self._team = StageRunner(out, _COMMAND), Team(out / "work" / "claims")
        if self._work.has(_COMMAND):
            settings.keep_turns_of(self._work.record().settings)
        self._evaluator = own = Evaluator(settings)
        prompt = bool(settings.chat), settings.system or "", settings.demonstrations
        style = PromptStyle(*prompt, own.plain.chat_template_args, bool(settings.multiturn))
        self._prompted = PromptedModel(own.model, own.tokenizer, style, settings.sampling)
        if self._team.agreed(self._work.has(_COMMAND)):
            self._claim()
        self._sizes = TaskSizes(settings, self._prompted, own.plain.max_length)
        self._trials = HopTrials(settings, own, self._sizes, self._work)
        self._training = Training(settings, self._prompted, own.model, out)
        self._methods = Methods(settings, self._training.bundle(), self._training.baselines())
        self._runs = CellRuns(out, own, self._methods, self._sizes)
        self._open = [name for name in settings.tasks if family_and_hops(name)[1] is None]
        self._searches = {name: self._trials.found(name) for name in self._open}
        # Nobody writes until all have read what is there.
        self._team.agreed(None)

    @property
    def is_prepared(self) -> bool:
        return not (self._unsearched or self._lacks_bundle or self._untrained)

    def plan(self) -> str:
        """It writes nothing."""
        settings, grid, processes = self._settings, self._grid(), self._team.processes
        steps = plan.cell_steps(self._pieces(self._cells(grid)))
        lines = plan.opening(self._methods, grid)
        if self._lacks_bundle:
            steps.insert(0, plan.fit_step(settings, grid.tasks, self._plain_seconds, processes))
        if names := self._unsearched:
            each = sum(self._plain_seconds(self._task(name) or "") for name in names)
            steps.insert(0, plan.search_step(settings, names, each))
        if untrained := self._untrained:
            lines.append(f"to train, in time that is not counted here: {', '.join(untrained)}")
        return plan.describe(settings.model, lines, steps, processes)

    def prepare(self) -> list[Cell]:
        """Searches, fits and trains, as far as that is still to do. Returns all the cells."""
        if not self._team.agreed(self._work.has(_COMMAND)):
            self._claim()
        for name in self._team.share(self._unsearched):
            self._trials.search(name)
        self._searches = {name: self._trials.found(name) for name in self._open}
        if (notice := out_of_tokens_notice(self._searches)) and self._team.leads:
            logger.warning(notice)
        grid, methods = self._grid(), self._methods
        if self._lacks_bundle:
            methods.bundle = self._training.fit(grid.tasks)
        for kind in self._untrained:
            self._training.train_baseline(kind, grid.tasks, methods.bundle)
        methods.trained = self._training.baselines()
        wanted = self._cells(grid)
        if self._team.leads:
            cells.write_stored(self._out / cells.LAYOUT, self._layout(grid, wanted))
        return wanted

    def run(self, wanted: list[Cell]) -> None:
        # On an accelerator, a batch that is half full takes about as long as a full one.
        on_processor = self._prompted.backbone.device.type == "cpu"
        smallest = max(SMALLEST_PIECE, 0 if on_processor else self._evaluator.batch_size)
        pieces = divided(self._pieces(wanted), self._team.processes, smallest)
        titles = (f"Piece {number + 1} of {len(pieces)}" for number in range(len(pieces)))
        for title, piece in self._team.share(zip(titles, pieces, strict=True)):
            print(f"{title}: {piece.cell}, {len(piece.problems)} problems.", file=sys.stderr)
            self._runs.run(piece, self._team)
        # A shared file system may have shown neither of two processes the other's last piece.
        for cell in self._team.share(c for c in wanted if not self._runs.is_written(c)):
            if not self._runs.is_written(cell):
                self._runs.run(Piece(cell, self._runs.missing(cell), 0), self._team)

    @property
    def _unsearched(self) -> list[str]:
        return [name for name, found in self._searches.items() if found is None]

    @property
    def _lacks_bundle(self) -> bool:
        return needs_bundle(self._settings) and self._methods.bundle is None

    @property
    def _untrained(self) -> list[str]:
        methods = self._methods
        return [name for name in methods.names if name in TRAINED and not methods.is_ready(name)]

    def _task(self, name: str) -> str | None:
        """Until a family has been searched, the hop count at which the search starts."""
        if name not in self._searches:
            return name
        start = hop_choice.first_hops(get_family(name), self._settings.demonstrations)
        hops = (self._searches[name] or {"hops": start})["hops"]
        return hops and f"{name}_{hops}"

    def _grid(self) -> Grid:
        # A search may end at a task that is also named, which must not count twice.
        tasks = list(dict.fromkeys(filter(None, map(self._task, self._settings.tasks))))
        if not tasks:
            tried = [
                f"{task} {trial['right']} of {trial['problems']}"
                for found in filter(None, self._searches.values())
                for task, trial in found["trials"].items()
            ]
            raise NoTasksError(
                f"No hop count has {hop_choice.LOWEST_PERCENT}% to {hop_choice.HIGHEST_PERCENT}% "
                f"of its validation chains right ({', '.join(tried) or 'none fits the context'}). "
                + (
                    out_of_tokens_notice(self._searches)
                    or "Name tasks with --tasks, or try --guided or --chat in another folder."
                )
            )
        return Grid.of(self._settings, tasks, self._sizes)

    def _cells(self, grid: Grid) -> list[Cell]:
        wanted = grid.cells(self._methods)
        for cell in wanted:
            self._sizes.of(cell.task)  # Refuses one that doesn't fit the context.
        self._runs.refuse_other_settings(self._methods.names)
        return wanted

    def _pieces(self, wanted: list[Cell]) -> list[Piece]:
        """One for each unfinished cell. A measured time beats a guess."""
        pieces = []
        for cell in (cell for cell in wanted if not self._runs.is_written(cell)):
            if (timing := self._runs.timing(cell)).responses:
                seconds = timing.wall / timing.responses
            else:
                seconds = self._guessed_seconds(cell.method, cell.task)
            pieces.append(Piece(cell, self._runs.missing(cell), seconds))
        return pieces

    def _plain_seconds(self, task: str) -> float:
        return self._guessed_seconds("base", task)

    def _guessed_seconds(self, method: str, task: str) -> float:
        size = self._sizes.of(task)
        return self._timing.response_seconds(method, size.read, size.written)

    @cached_property
    def _timing(self) -> Timing:
        family, _ = family_and_hops(self._settings.tasks[0])
        return Timing.of_decoding(self._prompted, family, self._settings.batch_size)

    def _claim(self) -> None:
        """What all cells share. Tasks, methods, seeds and the number of problems may change."""
        settings, plain = self._settings, self._evaluator.plain
        own = {name: getattr(settings, name) for name in ("protocol", "split", "data_seed")}
        own |= {"guided": settings.guided, "generation": settings.generation}
        own |= self._prompted.style.to_json() | self._prompted.identity()
        for name in ("think_end_token", "add_bos_token", "mixed_precision_dtype", "softmax_dtype"):
            own[name] = str(getattr(plain, name))
        self._work.start_or_resume(own, plain.model)
        self._work.warn_of_older_errors(self._prompted.vocabulary)

    def _layout(self, grid: Grid, wanted: list[Cell]) -> dict[str, Any]:
        settings = self._settings
        names = ("model", "protocol", "split", "data_seed", "guided", "generation")
        layout = {name: getattr(settings, name) for name in names} | asdict(grid)
        path = self._out / cells.LAYOUT
        # Cells of earlier commands stay in the report, so their departures must too.
        earlier = cells.read_stored(path)["departures"] if path.exists() else []
        return layout | {
            "prompt": str(self._prompted.style),
            "departures": list(dict.fromkeys(earlier + settings.departures())),
            "thinks": "think_end_token" in settings.model_args,
            "searches": self._searches,
            "left_out": self._methods.left_out,
            "cells": {str(cell): self._sizes.of(cell.task).problems for cell in wanted},
        }


def pick(wanted: list[Cell], name: str) -> Cell:
    """By its number from 0, or as METHOD/TASK/SEED."""
    for number, cell in enumerate(wanted):
        if name in (str(number), str(cell)):
            return cell
    raise TcrError(
        f"There is no cell {name}. Give a number from 0 to {len(wanted) - 1}, or a name like "
        f"{wanted[0]}. --prepare lists them."
    )
