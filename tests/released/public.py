"""Reaches the package only as a user does, so that these tests outlive its internal modules."""

import io
import runpy
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lm_eval_tcr

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def tcr(command=""):
    """Runs `python -m lm_eval_tcr` in this process, and returns what it printed."""
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", ["tcr", *command.split()]), redirect_stdout(printed):
        try:
            runpy.run_module("lm_eval_tcr", run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"tcr {command} ended with status {end.code}"
    return printed.getvalue()


def task_manager(**metadata):
    lm_eval_tcr.register()
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=False, metadata=metadata)


def model_class():
    lm_eval_tcr.register()
    from lm_eval.api.registry import get_model

    return get_model("tcr-hf")


@contextmanager
def no_housekeeping():
    """Skips lm-eval's survey of the machine, the drawing of figures and garbage collection."""
    with (
        mock.patch("lm_eval.evaluator.add_env_info"),
        mock.patch("lm_eval.evaluator.get_git_commit_hash", return_value=None),
        mock.patch("matplotlib.figure.Figure.savefig"),
        mock.patch("gc.collect", return_value=0),
    ):
        yield


@contextmanager
def metered(on_work=lambda: None):
    """Counts the tokens that any model reads, and the steps that any optimiser takes."""
    cost = {"tokens": 0, "steps": 0}

    def before_forward(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            on_work()
            cost["tokens"] += inputs[0].numel()

    def before_step(*_):
        on_work()
        cost["steps"] += 1

    with (
        register_module_forward_pre_hook(before_forward),
        register_optimizer_step_pre_hook(before_step),
    ):
        yield cost


@contextmanager
def working_directory(release, moment=None):
    """A copy of a release's files to work in, with one folder put back to a moment in mid-run."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(name)
        patch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
        if release:
            shutil.copytree(release / "finished", name, dirs_exist_ok=True)
        for folder in (release / "unfinished" / moment).iterdir() if moment else ():
            shutil.rmtree(folder.name, ignore_errors=True)
            shutil.copytree(folder, folder.name)
        for dump in Path().glob("*.sql"):
            with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
                database.executescript(dump.read_text("utf-8"))
        yield
