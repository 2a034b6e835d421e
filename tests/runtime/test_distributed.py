import atexit
import threading

import pytest
import torch

from lm_eval_tcr.runtime import distributed


@pytest.fixture
def at_exit(monkeypatch):
    """What a process of a launch would call as it ends."""
    registered = []
    monkeypatch.setenv("WORLD_SIZE", "1")
    with monkeypatch.context() as patch:
        patch.setattr(atexit, "register", registered.append)
        distributed.close_process_group_at_exit.__wrapped__()
    (handler,) = registered
    return handler


def test_a_group_that_is_opened_later_is_closed(at_exit):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    at_exit()
    assert not torch.distributed.is_initialized()


def test_a_group_that_waits_for_other_processes_does_not_hold_up_the_exit(at_exit, monkeypatch):
    began, others_came = threading.Event(), threading.Event()
    monkeypatch.setattr(distributed, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.distributed, "destroy_process_group", lambda: (began.set(), others_came.wait())
    )
    at_exit()
    assert began.wait(30)
    others_came.set()
