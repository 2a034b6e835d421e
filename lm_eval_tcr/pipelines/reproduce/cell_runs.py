"""Decodes a cell in pieces, and writes its lm-eval run once every piece is there.

The responses stay in a journal, so that neither a kill nor more problems cost finished work.
"""

import hashlib
import json
import shutil
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.reproduce.evaluation import Evaluator, Order
from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.sharing import Piece, Team
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.runs import cells
from lm_eval_tcr.runs.cells import Cell, Timing


class CellRuns:
    def __init__(self, out: Path, evaluator: Evaluator, methods: Methods, sizes: TaskSizes) -> None:
        self._out, self._evaluator, self._methods, self._sizes = out, evaluator, methods, sizes
        self._described: dict[str, dict[str, Any]] = {}

    def refuse_other_settings(self, methods: list[str]) -> None:
        """Cells of one method are pooled, so those that are there must be as new ones would be."""
        for cell, record in cells.finished_cells(self._out).items():
            if cell.method not in methods or not self._methods.is_ready(cell.method):
                continue
            stored, own = record["settings"], self._settings(cell)
            if self._sizes.knows(cell.task):
                stored, own = stored | {"data": record["data"]}, own | {"data": self._data(cell)}
            for name in (name for name in stored | own if stored.get(name) != own.get(name)):
                raise TcrError(
                    f"{cell.folder(self._out)} was run with other settings ({name}: "
                    f"{stored.get(name)!r:.70}, not {own.get(name)!r:.70}).\n"
                    f"Delete {self._out / 'runs' / cell.method}, or give another --out."
                )

    def is_written(self, cell: Cell) -> bool:
        record = cell.folder(self._out) / cells.RECORD
        wanted = self._sizes.of(cell.task).problems
        return record.exists() and cells.read_stored(record)["problems"] >= wanted

    def missing(self, cell: Cell) -> list[int]:
        done = {index for piece in self._pieces(cell) for index in piece["problems"]}
        return [index for index in range(self._sizes.of(cell.task).problems) if index not in done]

    def timing(self, cell: Cell) -> Timing:
        return Timing.total(Timing(**piece["time"]) for piece in self._pieces(cell))

    def run(self, piece: Piece, team: Team) -> None:
        cell, problems = piece.cell, list(piece.problems)
        if problems:
            _, timing = self._evaluator.run(self._order(cell), problems)
            self._add_piece(cell, problems, timing)
        if not self.missing(cell) and team.claim(digest(cell)):
            self._write(cell)

    def _write(self, cell: Cell) -> None:
        draft, folder = self._work(cell) / f"draft-{uuid.uuid4().hex}", cell.folder(self._out)
        timing = self._evaluator.write(self._order(cell), draft, self.timing(cell))
        if timing.responses:
            self._add_piece(cell, [], timing)
        settings = self._settings(cell)
        hits = self._methods.hit_rates() if cell.method in ("tcr", "tcr-gold") else None
        record = cell._asdict() | {
            "problems": self._sizes.of(cell.task).problems,
            "data": self._data(cell),
            "settings": settings,
            "time": asdict(self.timing(cell)),
            "batches": [piece["batch"] for piece in self._pieces(cell) if "batch" in piece],
            "hit_at_1": hits if "selector_weights" in settings else None,
        }
        cells.write_stored(draft / cells.RECORD, record)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # By renaming, so that a kill leaves the old run, the new one or none, and no part of one.
        if folder.exists():
            folder.rename(draft.with_name(f"{draft.name}-replaced"))
        draft.rename(folder)
        for spent in draft.parent.glob("draft-*"):
            shutil.rmtree(spent, ignore_errors=True)

    def _order(self, cell: Cell) -> Order:
        count = {"num_problems": self._sizes.of(cell.task).problems}
        arguments = self._methods.arguments(cell.method, cell.task)
        metadata = self._methods.settings.metadata | count
        return Order(cell.task, arguments, cell.seed, metadata, self._work(cell) / "journal")

    def _settings(self, cell: Cell) -> dict[str, Any]:
        """What the method comes to, whatever its bundle is called."""
        arguments = self._methods.arguments(cell.method, cell.task)
        if (key := repr(arguments)) not in self._described:
            described = self._evaluator.describe(arguments)
            unused = {"bundle", "seed"}
            if arguments["mode"] not in ("tcr", "tcr-gold"):
                unused |= {"heads", "selector", "selector_weights", "votes", "combine", "scope"}
            if arguments["mode"] in ("base", "dola", "tcr-gold"):
                unused |= {"tau", "entropy"}
            if "peft" in arguments:
                adapter = Path(arguments["peft"], "adapter_model.safetensors").read_bytes()
                trained = json.loads(Path(arguments["peft"], "baseline.json").read_bytes())
                described["adapter"] = hashlib.sha256(adapter).hexdigest()
                described["trained_on"] = ", ".join(trained["settings"]["tasks"])
            kept = {k: v for k, v in described.items() if v is not None and k not in unused}
            self._described[key] = json.loads(json.dumps(kept))
        return self._described[key]

    def _data(self, cell: Cell) -> str:
        return self._sizes.of(cell.task).version

    def _work(self, cell: Cell) -> Path:
        settings = digest(sorted(self._settings(cell).items()), self._data(cell))
        return self._out / "work" / "cells" / str(cell) / settings[:12]

    def _pieces(self, cell: Cell) -> list[dict[str, Any]]:
        if not self._methods.is_ready(cell.method):
            return []
        return [cells.read_stored(path) for path in self._work(cell).glob("piece-*.json")]

    def _add_piece(self, cell: Cell, problems: list[int], timing: Timing) -> None:
        path = self._work(cell) / f"piece-{uuid.uuid4().hex}.json"
        piece: dict[str, Any] = {"problems": problems, "time": asdict(timing)}
        if rows := min(timing.responses, self._evaluator.batch_size):
            piece["batch"] = {"device": self._evaluator.device_name, "rows": rows}
        cells.write_stored(path, piece)
