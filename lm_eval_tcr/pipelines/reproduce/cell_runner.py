"""Decodes a cell in pieces, and writes its lm-eval run once every piece is there.

The responses stay in a journal, so that neither a kill nor more problems cost finished work. The
journal is used only as long as the bundle has the same path.
"""

import hashlib
import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness.loaded_evaluator import LoadedEvaluator, TaskRequest
from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.task_sizes import TaskSizes
from lm_eval_tcr.runs.cells import Cell, finished_cells
from lm_eval_tcr.storage.baselines import BaselineFile
from lm_eval_tcr.storage.reproductions import (
    CELL_FILE,
    Batch,
    CellRecord,
    DecodingTime,
    PieceRecord,
)


class CellRunner:
    def __init__(
        self, out: Path, evaluator: LoadedEvaluator, methods: Methods, sizes: TaskSizes
    ) -> None:
        self._out, self._evaluator, self._methods, self._sizes = out, evaluator, methods, sizes
        self._settings_by_arguments: dict[str, dict[str, Any]] = {}

    def refuse_other_settings(self, cells: list[Cell]) -> None:
        """Cells of one method are pooled, so those that are there must be as new ones would be."""
        methods = [name for name in self._methods.names if self._methods.is_ready(name)]
        families = {cell.family for cell in cells}
        for cell, record in finished_cells(self._out).items():
            if cell.method not in methods:
                continue
            stored, current = record.settings, self._settings(cell)
            if self._sizes.knows(cell.task):
                stored = stored | {"data": record.data}
                current = current | {"data": self._sizes.of(cell.task).version}
            differing = [name for name in stored | current if stored.get(name) != current.get(name)]
            fix = f"Delete {self._out / 'runs' / cell.method}"
            if differing == ["skipped_heads"]:
                if cell.family not in families:
                    continue
                # The first release skipped no head, and its cells are worth keeping.
                if "skipped_heads" not in stored:
                    fix = "Add --model-args skip_basic=false to go on with it"
                elif "skipped_heads" not in current:
                    fix = "Leave skip_basic=false out of --model-args"
            if differing:
                name = differing[0]
                raise TcrError(
                    f"{cell.folder(self._out)} was run with other settings ({name}: "
                    f"{stored.get(name)!r:.70}, not {current.get(name)!r:.70}).\n"
                    f"{fix}, or give another --out."
                )

    def is_finished(self, cell: Cell) -> bool:
        path, wanted = cell.folder(self._out) / CELL_FILE, self._sizes.of(cell.task).problems
        return path.exists() and CellRecord.read(path).problems >= wanted

    def missing_problems(self, cell: Cell) -> list[int]:
        done = {index for piece in self._pieces(cell) for index in piece.problems}
        return [index for index in range(self._sizes.of(cell.task).problems) if index not in done]

    def timing(self, cell: Cell) -> DecodingTime:
        return DecodingTime.total([piece.time for piece in self._pieces(cell)])

    def decode(self, cell: Cell, problems: list[int]) -> None:
        if problems:
            _, timing = self._evaluator.decode(self._request(cell), problems)
            self._add_piece(cell, problems, timing)

    def finish(self, cell: Cell) -> None:
        """Writes the logs and the record. Only one process may do so."""
        draft = self._work_folder(cell) / f"draft-{uuid.uuid4().hex}"
        timing = self._evaluator.write_logs(self._request(cell), draft, self.timing(cell).wall)
        if timing.responses:
            self._add_piece(cell, [], timing)
        self._record(cell).write(draft / CELL_FILE)
        folder = cell.folder(self._out)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # By renaming, so that a kill leaves the old run, the new one or none, and no part of one.
        if folder.exists():
            folder.rename(draft.with_name(f"{draft.name}-replaced"))
        draft.rename(folder)
        for spent in draft.parent.glob("draft-*"):
            shutil.rmtree(spent, ignore_errors=True)

    def _record(self, cell: Cell) -> CellRecord:
        settings, size = self._settings(cell), self._sizes.of(cell.task)
        has_selector = cell.method in ("tcr", "tcr-gold") and "selector_weights" in settings
        return CellRecord(
            **cell._asdict(),
            problems=size.problems,
            data=size.version,
            settings=settings,
            time=self.timing(cell),
            batches=[piece.batch for piece in self._pieces(cell) if piece.batch],
            hit_at_1=self._methods.hit_rates() if has_selector else None,
        )

    def _request(self, cell: Cell) -> TaskRequest:
        count = self._sizes.of(cell.task).problems
        metadata = self._methods.settings.metadata | {"num_problems": count}
        journal = self._work_folder(cell) / "journal"
        return TaskRequest(cell.task, self._methods.model_args(cell), cell.seed, metadata, journal)

    def _settings(self, cell: Cell) -> dict[str, Any]:
        model_args = self._methods.model_args(cell)
        if (key := repr(model_args)) not in self._settings_by_arguments:
            self._settings_by_arguments[key] = self._settings_that_matter(model_args)
        settings = dict(self._settings_by_arguments[key])
        # Heads are skipped in one family each, and bear on no other family's cells.
        if skipped := settings.pop("skipped_heads", {}).get(cell.family):
            settings["skipped_heads"] = {cell.family: skipped}
        return settings

    def _settings_that_matter(self, model_args: dict[str, Any]) -> dict[str, Any]:
        """Those that bear on the text in this mode, whatever the bundle is called."""
        settings = self._evaluator.resolved_settings(model_args)
        unused = {"bundle", "seed"}
        if model_args["mode"] not in ("tcr", "tcr-gold"):
            unused |= {"heads", "selector", "selector_weights", "votes", "combine", "scope"}
        if model_args["mode"] in ("base", "dola", "tcr-gold"):
            unused |= {"tau", "entropy"}
        if adapter := model_args.get("peft"):
            weights = Path(adapter, "adapter_model.safetensors").read_bytes()
            baseline = BaselineFile.read(Path(adapter, BaselineFile.NAME))
            settings["adapter"] = hashlib.sha256(weights).hexdigest()
            settings["trained_on"] = ", ".join(baseline.settings["tasks"])
        kept = {k: v for k, v in settings.items() if v is not None and k not in unused}
        return json.loads(json.dumps(kept))  # As a record's, which has lists for tuples.

    def _work_folder(self, cell: Cell) -> Path:
        key = digest(sorted(self._settings(cell).items()), self._sizes.of(cell.task).version)
        return self._out / "work" / "cells" / str(cell) / key[:12]

    def _pieces(self, cell: Cell) -> list[PieceRecord]:
        if not self._methods.is_ready(cell.method):
            return []
        return [PieceRecord.read(path) for path in self._work_folder(cell).glob("piece-*.json")]

    def _add_piece(self, cell: Cell, problems: list[int], timing: DecodingTime) -> None:
        piece = PieceRecord(problems=problems, time=timing)
        if rows := min(timing.responses, self._evaluator.rows_in_a_batch):
            batch = Batch(device=self._evaluator.device_name, rows=rows)
            piece = PieceRecord(problems=problems, time=timing, batch=batch)
        piece.write(self._work_folder(cell) / f"piece-{uuid.uuid4().hex}.json")
