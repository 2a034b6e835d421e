"""Results on disk, one small unit a file, so that work resumes and processes share it.

A file appears whole or not at all. Processes meet only through the folder.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tqdm import tqdm

from lm_eval_tcr.decoding.token_ends import joins_runs
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.fingerprint import config_of, weights_digest
from lm_eval_tcr.storage.text_files import write_whole

logger = logging.getLogger(__name__)

FORMAT = 1
_POLL_SECONDS, _PATIENCE_SECONDS = 0.2, 120
Unit = tuple[str, Callable[[], Any]]


def check_out(out: Path, command: str) -> None:
    """What `tcr <command>` writes must replace nobody else's files, and join no other's work."""
    if out.exists() and not out.is_dir():
        raise TcrError(f"{out} is a file. Give --out a new or empty folder.")
    others = [
        path for path in (*out.glob("[!.]*"), *out.glob("work/*.json")) if path.name != "work"
    ]
    if others and not (out / "work" / f"{command}.json").exists():
        raise TcrError(
            f"{out} holds other files than tcr {command}'s. Give --out a new or empty folder."
        )


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rank = int(os.environ.get("RANK", 0))
        self.processes = int(os.environ.get("WORLD_SIZE", 1))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def claim(self, name: str, settings: dict[str, Any], model: Any) -> None:
        """Starts the folder with these settings, or refuses it if it holds others' results."""
        resuming, own = self.has(name), json.loads(json.dumps(settings))
        self.once(name, lambda: {"format": FORMAT, "settings": own, "config": config_of(model)})
        if found := self.difference(name, dict.fromkeys(self.settings(name)) | own, model):
            raise TcrError(
                f"{self.path} holds work done with other settings ({found}).\n"
                "Repeat the first command, or give another --out."
            )
        if resuming and self.leads:
            logger.warning("Resuming the work in %s.", self.path)

    def difference(self, name: str, settings: dict[str, Any], model: Any) -> str | None:
        """The first of these settings, or of the model's config, that the folder has otherwise."""
        stored, config = self.settings(name), self.read(name).get("config")
        for key, own in settings.items():
            if (theirs := stored.get(key)) == own:
                continue
            if key != "weights" or config or theirs != weights_digest(model, offloaded=False):
                return f"{key}: {theirs!r:.80}, not {own!r:.80}"
        for key, own in config_of(model).items():
            # Releases of transformers add and drop keys, and older folders have no config.
            if (theirs := (config or {}).get(key, own)) != own:
                return f"the config's {key}: {theirs!r:.80}, not {own!r:.80}"
        return None

    def warn_of_older_errors(self, name: str, vocabulary: Vocabulary) -> None:
        """Folders with no record of the config also come from before `token_ends`."""
        if self.leads and "config" not in self.read(name) and joins_runs(vocabulary):
            logger.warning(
                "%s was begun by a release that missed or misplaced some errors where a token "
                "holds several digits or line breaks, as this model's do. Give a new --out to "
                "find them anew.",
                self.path,
            )

    def settings(self, name: str) -> dict[str, Any]:
        """Those that the folder was claimed with."""
        stored = self.read(name)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise TcrError(
                f"{self.path} is not a work folder of format {FORMAT}, which this release reads. "
                "Upgrade, or give another folder."
            )
        return stored["settings"]

    def has(self, name: str) -> bool:
        return self._file(name).exists()

    def read(self, name: str) -> Any:
        try:
            return json.loads(self._file(name).read_bytes())
        except (OSError, ValueError):
            raise self._damaged(self._file(name)) from None

    def write(self, name: str, data: Any) -> None:
        write_whole(self._file(name), json.dumps(data).encode())

    def tensor_file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def read_tensors(self, name: str) -> dict[str, torch.Tensor]:
        try:
            return safetensors.torch.load(self.tensor_file(name).read_bytes())
        except (OSError, safetensors.SafetensorError):
            raise self._damaged(self.tensor_file(name), self._file(name)) from None

    def write_tensors(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        write_whole(self.tensor_file(name), safetensors.torch.save(tensors))

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The first process computes what is missing, and the others wait for it."""
        if self.leads and not self.has(name):
            self.write(name, compute())
        self._wait_for(name)
        return self.read(name)

    def share(self, title: str, units: Iterable[Unit], total: int | None = None) -> list[str]:
        """Computes this process's share of the missing units, and returns once all exist."""
        names: list[str] = []
        bar = None
        for name, compute in units:
            if len(names) % self.processes == self.rank and not self.has(name):
                if bar is None:
                    bar = self.progress(title, total, len(names))
                self.write(name, compute())
            names.append(name)
            if bar is not None:
                bar.update()
        for name in names:
            self._wait_for(name)
        if bar is not None:
            bar.total = len(names)
            bar.close()
        return names

    def progress(self, title: str, total: int | None, done: int) -> tqdm:
        return tqdm(desc=title, total=total, initial=done, disable=not self.leads, mininterval=1)

    def _wait_for(self, name: str) -> None:
        polls = 0
        while not self.has(name):
            time.sleep(_POLL_SECONDS)
            polls += 1
            if polls == round(_PATIENCE_SECONDS / _POLL_SECONDS):
                logger.warning(
                    "Waiting for %s. All processes must see one folder.", self._file(name)
                )

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _damaged(self, path: Path, marker: Path | None = None) -> TcrError:
        remove = marker if marker and marker.exists() else "it"
        return TcrError(f"{path} is damaged. Delete {remove}, and it is computed again.")
