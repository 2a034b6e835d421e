"""Reaches the package only as a user does, so that these tests outlive its internal modules."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import lm_eval_tcr

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def tcr(*arguments):
    """Runs `python -m lm_eval_tcr` in this process, and insists that it succeeds."""
    with mock.patch.object(sys, "argv", ["tcr", *map(str, arguments)]):
        try:
            runpy.run_module("lm_eval_tcr", run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"tcr {arguments} ended with status {end.code}"


def task_manager(**metadata):
    lm_eval_tcr.register()
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=False, metadata=metadata)


def model_class():
    lm_eval_tcr.register()
    from lm_eval.api.registry import get_model

    return get_model("tcr-hf")
