"""Runs the stages of a pipeline in its work folder, so that they resume and processes share them.

A pipeline calls `check_out` and `start_or_resume`. Each stage is then one `compute_once`, or one
`compute_shared` over many units, and only what the folder lacks is computed. Every process of a
launch makes the same calls, and they meet only through the folder.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import safetensors.torch
import torch
from tqdm import tqdm

from lm_eval_tcr.decoding.token_ends import joins_runs
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.distributed import process_count, process_rank
from lm_eval_tcr.runtime.fingerprint import config_of, weights_digest
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.storage.work_folders import WorkFolder, WorkRecord, damaged

logger = logging.getLogger(__name__)

T = TypeVar("T")
# The name that a result is stored under, and the function that computes it.
Unit = tuple[str, Callable[[], Any]]
_POLL_SECONDS, _PATIENCE_SECONDS = 0.2, 120
_NULL_STANDS_FOR = {"chat": False, "system": "", "chat_template_args": {}}


class StageRunner(WorkFolder):
    def __init__(self, out: str | os.PathLike[str], command: str) -> None:
        super().__init__(out, command)
        self.rank, self.processes = process_rank(), process_count()

    @property
    def leads(self) -> bool:
        """Whether this is the first process, which alone prints and writes the results."""
        return self.rank == 0

    def start_or_resume(self, settings: dict[str, Any], model: Any) -> None:
        """Refuses a folder whose work was done with other settings, or with another config."""
        resuming, record = self.is_started, WorkRecord(settings=settings, config=config_of(model))
        self.write_once(self.command, lambda: record)
        left_out = dict.fromkeys(self.record().settings)
        if difference := self.difference(left_out | settings, model):
            raise TcrError(
                f"{self.path} holds work done with other settings ({difference}).\n"
                "Repeat the first command, or give another --out."
            )
        if resuming and self.leads:
            logger.warning("Resuming the work in %s.", self.path)

    def difference(self, settings: dict[str, Any], model: Any) -> str | None:
        """The first of these settings, or of the model's config, that the record has otherwise."""
        record = self.record()
        for name, given in json.loads(json.dumps(settings)).items():
            stored = record.settings.get(name)
            if _normalised(name, stored) == _normalised(name, given):
                continue
            is_older_digest = name == "weights" and not record.config
            if not (is_older_digest and stored == weights_digest(model, offloaded=False)):
                return f"{name}: {stored!r:.80}, not {given!r:.80}"
        for name, given in config_of(model).items():
            # Releases of transformers add and drop keys, and older folders have no config.
            if (stored := (record.config or {}).get(name, given)) != given:
                return f"the config's {name}: {stored!r:.80}, not {given!r:.80}"
        return None

    def warn_of_older_errors(self, vocabulary: Vocabulary) -> None:
        """Folders with no record of the config also come from before `token_ends`."""
        if self.leads and self.record().config is None and joins_runs(vocabulary):
            logger.warning(
                "%s was begun by a release that missed or misplaced some errors where a token "
                "holds several digits or line breaks, as this model's do. Give a new --out to "
                "find them anew.",
                self.path,
            )

    def write_once(self, name: str, compute: Callable[[], object]) -> None:
        """The first process computes the unit if it is missing, and the others wait for it."""
        if self.leads and not self.has(name):
            self.write(name, compute())
        self.wait_for(name)

    def compute_once(self, name: str, compute: Callable[[], T], shape: type[T]) -> T:
        self.write_once(name, compute)
        return self.read(name, shape)

    def compute_all(
        self, title: str, units: Mapping[str, Callable[[], T]], shape: type[T]
    ) -> list[T]:
        """As `compute_shared`, for results that fit in memory together. Returns those."""
        names = self.compute_shared(title, units.items(), len(units))
        return [self.read(name, shape) for name in names]

    def compute_shared(
        self, title: str, units: Iterable[Unit], total: int | None = None
    ) -> list[str]:
        """The processes take the units in turn. Returns their names, once all of them exist."""
        names: list[str] = []
        bar = None  # A stage that is finished already shows none.
        for name, compute in units:
            if len(names) % self.processes == self.rank and not self.has(name):
                if bar is None:
                    bar = self.progress(title, total, len(names))
                self.write(name, compute())
            names.append(name)
            if bar is not None:
                bar.update()
        for name in names:
            self.wait_for(name)
        if bar is not None:
            bar.total = len(names)
            bar.close()
        return names

    def progress(self, title: str, total: int | None, done: int = 0) -> tqdm:
        return tqdm(desc=title, total=total, initial=done, disable=not self.leads, mininterval=1)

    def announce(self, text: str) -> None:
        if self.leads:
            print(text, file=sys.stderr)

    def write_results(self, files: dict[str, bytes]) -> None:
        """Into `--out` itself, in this order."""
        for name, data in files.items():
            write_whole(self.out / name, data)

    def read_tensors(self, name: str) -> dict[str, torch.Tensor]:
        try:
            return safetensors.torch.load(self.tensor_file(name).read_bytes())
        except (OSError, safetensors.SafetensorError):
            # Where a unit has both files, it is the JSON file that marks it as done.
            marker = self.file(name) if self.has(name) else None
            raise damaged(self.tensor_file(name), marker) from None

    def write_tensors(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        write_whole(self.tensor_file(name), safetensors.torch.save(tensors))

    def wait_for(self, name: str) -> None:
        """Until some process has written the unit."""
        polls = 0
        while not self.has(name):
            time.sleep(_POLL_SECONDS)
            polls += 1
            if polls == round(_PATIENCE_SECONDS / _POLL_SECONDS):
                logger.warning(
                    "Waiting for %s. All processes must see one folder.", self.file(name)
                )


def _normalised(name: str, setting: Any) -> Any:
    """Folders of the first release hold null wherever the caller gave None."""
    if name == "gen_kwargs" and setting:
        return {key: value for key, value in setting.items() if value is not None}
    return _NULL_STANDS_FOR.get(name) if setting is None else setting
