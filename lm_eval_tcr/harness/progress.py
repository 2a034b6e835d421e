"""The progress bar of `tcr-hf`."""

import time

from tqdm import tqdm

from lm_eval_tcr.decoding.rows import Row


class Progress(tqdm):
    """Responses done, tokens a second, and triggers."""

    def __init__(self, total: int, done: int, disable: bool) -> None:
        super().__init__(
            total=total,
            initial=done,
            disable=disable,
            desc="Decoding",
            unit="response",
            miniters=0,
            mininterval=1,
        )
        self._tokens = self._triggers = 0
        self._began = time.monotonic()

    def written(self, _index: int, row: Row, start: int) -> None:
        self._tokens += len(row.tokens) - start
        self._triggers += sum(trigger.position >= start for trigger in row.triggers)
        rate = self._tokens / max(time.monotonic() - self._began, 1e-3)
        self.set_postfix_str(f"{rate:.0f} tokens/s, {self._triggers} triggers", refresh=False)
        self.update(0)
