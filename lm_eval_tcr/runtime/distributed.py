"""A process's place in a launch of several, and its clean end. It does not import torch."""

import atexit
import os
import sys
import threading
from functools import cache

_PATIENCE_SECONDS = 20


def process_rank() -> int:
    return int(os.environ.get("RANK", 0))


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@cache
def close_process_group_at_exit() -> None:
    """Call it before or after the group is opened, any number of times.

    The threads of a group that is left open can abort the process as Python ends. Closing can wait
    for other processes, which after an error never come, so it is given a limited time.
    """
    if "WORLD_SIZE" not in os.environ:
        return
    exiting = threading.Event()

    def close() -> None:
        exiting.wait()
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()

    # Started here, since Python 3.12 starts no thread at exit.
    closing = threading.Thread(target=close, daemon=True)
    closing.start()

    @atexit.register
    def wait_for_it() -> None:
        exiting.set()
        closing.join(_PATIENCE_SECONDS)
