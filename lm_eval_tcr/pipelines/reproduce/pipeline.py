"""From a model to its finished cells: the plan, the hop search, the training and the runs."""

import logging
import sys
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import big_gsm
from lm_eval_tcr.harness.loaded_evaluator import LoadedEvaluator
from lm_eval_tcr.pipelines.costs import Timing
from lm_eval_tcr.pipelines.reproduce import plan
from lm_eval_tcr.pipelines.reproduce.cell_runner import CellRunner
from lm_eval_tcr.pipelines.reproduce.grid import Grid
from lm_eval_tcr.pipelines.reproduce.hop_counts import (
    HopSearcher,
    NoTasksError,
    out_of_tokens_notice,
)
from lm_eval_tcr.pipelines.reproduce.methods import TRAINED, Methods, needs_bundle
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.pipelines.reproduce.training import Training, check_baselines
from lm_eval_tcr.pipelines.reproduce.work_queue import Piece, WorkQueue, broadcast, split_up
from lm_eval_tcr.pipelines.settings import family_and_hops
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runs.cells import Cell
from lm_eval_tcr.storage.reproductions import LAYOUT_FILE, HopSearch, Layout

logger = logging.getLogger(__name__)

_SHARED_BY_ALL_CELLS = {"protocol", "split", "data_seed", "guided"}


class Reproduction:
    """Loads the model. Then call `plan`, `prepare` and `run`, alike in every process."""

    def __init__(self, settings: ReproduceSettings, out: Path) -> None:
        self._out, self._work = out, StageRunner(out, "reproduce")
        self._work.check_out()
        _check_inputs(settings)
        if self._work.is_started:
            settings = settings.resuming(self._work.record())
        self._settings, self._queue = settings, WorkQueue(self._work.path / "claims")
        self._evaluator = evaluator = LoadedEvaluator(
            settings.model,
            settings.model_args | {"guided": settings.guided},
            settings.style,
            settings.gen_kwargs,
            settings.batch_size or "auto",
        )
        lm = evaluator.plain
        self._prompted = PromptedModel(lm.model, lm.tokenizer, evaluator.style, settings.sampling)
        # A new folder is started only by `prepare`, so that a plan writes nothing.
        if broadcast(self._work.is_started):
            self._start_or_resume()
        self._sizes = TaskSizes(settings, self._prompted, lm.max_length)
        self._searcher = HopSearcher(settings, evaluator, self._sizes, self._work)
        self._training = training = Training(settings, self._prompted, out)
        self._methods = Methods(settings, training.find_bundle(), training.find_adapters())
        self._runner = CellRunner(out, evaluator, self._methods, self._sizes)
        self._to_search = [name for name in settings.tasks if family_and_hops(name)[1] is None]
        self._searches = self._finished_searches()
        broadcast(None)  # No process writes until all have read what is there.

    @property
    def is_prepared(self) -> bool:
        return not (self._unsearched or self._lacks_bundle or self._untrained)

    def plan(self) -> str:
        settings, grid, processes = self._settings, self._grid(), self._work.processes
        pieces = self._pieces(self._cells(grid))
        steps = []
        if families := self._unsearched:
            first_tasks = [f"{name}_{self._searcher.start(name)}" for name in families]
            seconds = sum(map(self._estimated_seconds, first_tasks))
            steps.append(plan.search_step(settings, families, seconds))
        if self._lacks_bundle:
            steps.append(plan.fit_step(settings, grid.tasks, self._estimated_seconds, processes))
        steps += plan.cell_steps(pieces)
        return plan.describe(self._methods, grid, self._untrained, steps, processes)

    def prepare(self) -> list[Cell]:
        """Searches, fits and trains, as far as that is still to do. Returns all the cells."""
        if not broadcast(self._work.is_started):
            self._start_or_resume()
        for family in self._queue.take(self._unsearched):
            self._searcher.run(family)
        self._searches = self._finished_searches()
        if self._work.leads and (notice := out_of_tokens_notice(self._searches.values())):
            logger.warning(notice)
        grid, methods = self._grid(), self._methods
        if self._lacks_bundle:
            methods.bundle = self._training.fit_bundle(grid.tasks)
        for kind in self._untrained:
            self._training.train_adapter(kind, grid.tasks, methods.bundle)
        methods.adapters = self._training.find_adapters()
        cells = self._cells(grid)
        if self._work.leads:
            self._write_layout(grid, cells)
        return cells

    def run(self, cells: list[Cell]) -> None:
        # On a GPU, a batch that is half full takes about as long as a full one.
        on_gpu = self._prompted.backbone.device.type != "cpu"
        batch = self._evaluator.rows_in_a_batch if on_gpu else 0
        pieces = split_up(self._pieces(cells), self._work.processes, batch)
        titles = [f"Piece {index + 1} of {len(pieces)}" for index in range(len(pieces))]
        for title, (cell, problems, _) in self._queue.take(zip(titles, pieces, strict=True)):
            print(f"{title}: {cell}, {len(problems)} problems.", file=sys.stderr)
            self._run_piece(cell, list(problems))
        # A shared file system may have shown neither of two processes the other's last piece.
        runner = self._runner
        for cell in self._queue.take(cell for cell in cells if not runner.is_finished(cell)):
            if not runner.is_finished(cell):
                self._run_piece(cell, runner.missing_problems(cell))

    def _run_piece(self, cell: Cell, problems: list[int]) -> None:
        self._runner.decode(cell, problems)
        if not self._runner.missing_problems(cell) and self._queue.try_lock(digest(cell)):
            self._runner.finish(cell)

    def _finished_searches(self) -> dict[str, HopSearch]:
        outcomes = {name: self._searcher.run(name, may_decode=False) for name in self._to_search}
        return {name: outcome for name, outcome in outcomes.items() if outcome}

    @property
    def _unsearched(self) -> list[str]:
        return [family for family in self._to_search if family not in self._searches]

    @property
    def _lacks_bundle(self) -> bool:
        return needs_bundle(self._settings) and self._methods.bundle is None

    @property
    def _untrained(self) -> list[str]:
        methods = self._methods
        return [name for name in methods.names if name in TRAINED and not methods.is_ready(name)]

    def _grid(self) -> Grid:
        """Until a family has been searched, it has the hop count at which the search starts."""
        tasks = []
        for name in self._settings.tasks:
            if name not in self._to_search:
                tasks.append(name)
            elif name not in self._searches:
                tasks.append(f"{name}_{self._searcher.start(name)}")
            elif hops := self._searches[name].hops:
                tasks.append(f"{name}_{hops}")
        if not tasks:
            raise NoTasksError(list(self._searches.values()))
        # A search may end at a task that is also named, which must not count twice.
        return Grid.of(self._settings, list(dict.fromkeys(tasks)), self._sizes)

    def _cells(self, grid: Grid) -> list[Cell]:
        cells = grid.cells(self._methods)
        for cell in cells:
            self._sizes.of(cell.task)  # Refuses a task that doesn't fit the context.
        self._runner.refuse_other_settings(cells)
        return cells

    def _pieces(self, cells: list[Cell]) -> list[Piece]:
        """One for each unfinished cell. A measured time beats an estimate."""
        pieces = []
        for cell in cells:
            if self._runner.is_finished(cell):
                continue
            if (timing := self._runner.timing(cell)).responses:
                seconds = timing.wall / timing.responses
            else:
                seconds = self._estimated_seconds(cell.task, cell.method)
            pieces.append(Piece(cell, self._runner.missing_problems(cell), seconds))
        return pieces

    def _estimated_seconds(self, task: str, method: str = "base") -> float:
        """For one response."""
        size = self._sizes.of(task)
        return self._timing.response_seconds(method, size.read, size.written)

    @cached_property
    def _timing(self) -> Timing:
        family, _ = family_and_hops(self._settings.tasks[0])
        return Timing.of_decoding(self._prompted, family, self._evaluator.rows_in_a_batch)

    def _start_or_resume(self) -> None:
        """Records what all cells share. Tasks, methods, seeds and problem counts may change."""
        settings, lm = self._settings, self._evaluator.plain
        of_lm_eval = ("think_end_token", "add_bos_token", "mixed_precision_dtype", "softmax_dtype")
        shared = {
            **settings.model_dump(include=_SHARED_BY_ALL_CELLS),
            "generation": settings.gen_kwargs,
            **self._prompted.style.to_json(),
            **self._prompted.identity(),
            **{name: str(getattr(lm, name)) for name in of_lm_eval},
        }
        self._work.start_or_resume(shared, lm.model)
        self._work.warn_of_older_errors(self._prompted.vocabulary)

    def _write_layout(self, grid: Grid, cells: list[Cell]) -> None:
        settings, path = self._settings, self._out / LAYOUT_FILE
        # Cells of earlier commands stay in the report, so their departures must too.
        earlier = Layout.read(path).departures if path.exists() else []
        Layout(
            **settings.model_dump(include={"model", *_SHARED_BY_ALL_CELLS}),
            generation=settings.gen_kwargs,
            **asdict(grid),
            prompt=str(self._prompted.style),
            departures=list(dict.fromkeys(earlier + settings.departures())),
            thinks=settings.thinks,
            searches=self._searches,
            left_out=self._methods.left_out,
            cells={str(cell): self._sizes.of(cell.task).problems for cell in cells},
        ).write(path)


def cell_named(name: str, cells: list[Cell]) -> Cell:
    """`name` is its number from 0, or METHOD/TASK/SEED."""
    for number, cell in enumerate(cells):
        if name in (str(number), str(cell)):
            return cell
    raise TcrError(
        f"There is no cell {name}. Give a number from 0 to {len(cells) - 1}, or a name like "
        f"{cells[0]}. --prepare lists them."
    )


def _check_inputs(settings: ReproduceSettings) -> None:
    """Before the model is loaded, which takes long."""
    check_baselines(settings)
    if settings.bundle is not None:
        load_bundle(settings.bundle)
    if settings.big_gsm_file is not None:
        big_gsm.load_rows(settings.metadata)
