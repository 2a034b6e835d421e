"""The responses of a run: their counts for the results file, and the trace file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval_tcr.decoding.records import Response
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runs.traces import TRACE_FORMAT
from lm_eval_tcr.storage.paths import check_writable


@dataclass(frozen=True)
class Entry:
    """One response to one of lm-eval's requests. `key` covers all that the request asked for."""

    run: str
    task: str | None
    doc_id: int | None
    doc_hash: str
    id: str | None
    repeat: int
    key: str
    response: Response


class Ledger:
    def __init__(self, trace: Any) -> None:
        self.trace = None if trace is None or trace is False else _writable(trace)
        self._entries: list[Entry] = []
        self._earlier: list[dict[str, Any]] = []
        self._counted_from = 0

    def restart_counts(self) -> None:
        self._counted_from = len(self._entries)

    def keep_earlier_trace(self, identity: str) -> None:
        """Responses that lm-eval's cache serves never reach the model, so their rows stay."""
        if self.trace and self.trace.exists() and not self._entries:
            self._earlier = []
            for line in self.trace.read_bytes().splitlines():
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and row.get("run") == identity:
                    self._earlier.append(row)

    def add(self, entries: list[Entry]) -> None:
        order = lambda entry: (entry.task or "", entry.doc_id or 0, entry.repeat)  # noqa: E731
        self._entries += sorted(entries, key=order)
        if self.trace:
            keys = {entry.key for entry in self._entries}
            rows = [row for row in self._earlier if row.get("key") not in keys]
            rows += [_trace_row(entry) for entry in self._entries]
            text = "".join(json.dumps(row) + "\n" for row in rows)
            try:
                self.trace.write_text(text, encoding="ascii", newline="\n")
            except OSError as error:
                raise TcrError(
                    f"trace {self.trace} can't be written ({error.strerror}). "
                    "Make room or name another place, and run the command again."
                ) from None

    def counts(self) -> dict[str, int]:
        responses = [entry.response for entry in self._entries[self._counted_from :]]
        triggers = [trigger for response in responses for trigger in response.triggers]
        return {
            "responses": len(responses),
            "tokens": sum(len(response.tokens) for response in responses),
            "triggers": len(triggers),
            "changed": sum(trigger.changed for trigger in triggers),
        }


def _trace_row(entry: Entry) -> dict[str, Any]:
    header = {name: value for name, value in vars(entry).items() if name != "response"}
    return {"format": TRACE_FORMAT} | header | entry.response.to_json()


def _writable(trace: Any) -> Path:
    if trace is True:
        raise TcrError("trace needs a file's name, as in trace=trace.jsonl.")
    path = Path(str(trace)).expanduser()
    check_writable(path, "trace", folder=False)
    return path
