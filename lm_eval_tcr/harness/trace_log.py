"""The responses of a run: their counts for the results file, and the trace file."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_eval_tcr.correction.record import Generation
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.storage.paths import check_writable
from lm_eval_tcr.storage.traces import TraceLine


class TraceLog:
    def __init__(self, trace: Any) -> None:
        self.path = None if trace is None or trace is False else _writable(trace)
        self._lines: list[TraceLine] = []
        self._earlier: list[TraceLine] = []
        self._counted_from = 0
        self.generations: set[Generation] = set()

    def restart_counts(self) -> None:
        self._counted_from, self.generations = len(self._lines), set()

    def keep_earlier(self, run: str) -> None:
        """Responses that lm-eval's cache serves never reach the model, so their lines stay."""
        if self.path and self.path.exists() and not self._lines:
            self._earlier = []
            for text in self.path.read_bytes().splitlines():
                with suppress(ValueError):
                    if (line := TraceLine.from_json(json.loads(text))).run == run:
                        self._earlier.append(line)

    def add(self, lines: Iterable[TraceLine], generations: Iterable[Generation]) -> None:
        self.generations.update(generations)
        self._lines += sorted(lines, key=lambda new: (new.task or "", new.doc_id or 0, new.repeat))
        if self.path:
            keys = {line.key for line in self._lines}
            kept = [line for line in self._earlier if line.key not in keys]
            try:
                self.path.write_bytes(b"".join(line.to_bytes() for line in kept + self._lines))
            except OSError as error:
                raise TcrError(
                    f"trace {self.path} can't be written ({error.strerror}). "
                    "Make room or name another place, and run the command again."
                ) from None

    def counts(self) -> dict[str, Any]:
        lines = self._lines[self._counted_from :]
        triggers = [trigger for line in lines for trigger in line.triggers]
        counts: dict[str, Any] = {
            "responses": len(lines),
            "tokens": sum(len(line.tokens) for line in lines),
            "triggers": len(triggers),
            "changed": sum(trigger.changed for trigger in triggers),
        }
        if any(line.focus for line in lines):
            aside = (line.task for line in lines if line.focus and line.focus.stood_aside)
            counts["stood_aside"] = dict(Counter(aside))
        if doubts := [line.entropy_doubt for line in lines if line.entropy_doubt]:
            counts["entropy_error"] = max(doubt.error for doubt in doubts)
            counts["undecided"] = sum(doubt.undecided for doubt in doubts)
        return counts


def _writable(trace: Any) -> Path:
    if trace is True:
        raise TcrError("trace needs a file's name, as in trace=trace.jsonl.")
    path = Path(str(trace)).expanduser()
    check_writable(path, "trace", folder=False)
    return path
