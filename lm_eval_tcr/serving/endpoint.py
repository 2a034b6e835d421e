"""JSON over HTTP, with retries."""

import logging
import os
import re
import threading
from typing import Any

import requests

from lm_eval_tcr.errors import TcrError

logger = logging.getLogger(__name__)

KEY_VARIABLE = "TCR_API_KEY"
FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class Rejected(TcrError):
    """The server answered with an error that asking again won't mend."""


class Endpoint:
    """Threads may share it. Setting `abandoned` ends their work at its next request."""

    def __init__(self, base_url: str, timeout: float, max_retries: int) -> None:
        # lm-eval's `local-completions` takes the whole path, so people will give that too.
        self.url = re.sub(r"(/v1(/completions)?)?/*$", "", base_url, count=1)
        self._timeout, self._max_retries = timeout, max_retries
        self.abandoned = threading.Event()
        key = os.environ.get(KEY_VARIABLE)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A POST if there is a `body`, and else a GET."""
        cause, pause = "the run was stopped", 0.0
        for attempt in range(self._max_retries + 1):
            if attempt:
                logger.warning("The server failed (%s). Trying again in %g s.", cause, pause)
            if self.abandoned.wait(pause):
                break
            pause = min(FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            try:
                reply = requests.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    json=body,
                    headers=self._headers,
                    timeout=self._timeout,
                )
                if reply.ok:
                    return reply.json()
            except requests.RequestException as error:
                cause = type(error).__name__
                continue
            cause = f"HTTP {reply.status_code}: {reply.text!r:.300}"
            if reply.status_code not in _WORTH_RETRYING:
                fix = f" Put its key in {KEY_VARIABLE}." * (reply.status_code in (401, 403))
                raise Rejected(f"The server at {self.url} refused {path} ({cause}).{fix}")
        raise TcrError(
            f"The server at {self.url} keeps failing at {path} ({cause}). See that it runs, and "
            "run the command again: the responses in the journal are kept."
        )
