"""The start-up hook and `register`, in fresh interpreters."""

import os
import runpy
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from lm_eval_tcr.harness import register, registration

STARTUP = Path(__file__).parents[2] / "startup"


def python(*arguments, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TCR_NO_HOOK"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment | {"PYTHONUTF8": "1"} | variables,
        capture_output=True,
        encoding="utf-8",
    )


def test_the_hook_imports_nothing_else_and_can_be_turned_off(tmp_path):
    code = (
        f"import os, sys; sys.path.insert(0, {str(STARTUP)!r}); before = set(sys.modules)\n"
        f"exec({(STARTUP / 'lm_eval_tcr.pth').read_text(encoding='utf-8')!r} * 2)\n"
        "print(set(sys.modules) - before, sum('Watcher' in repr(f) for f in sys.meta_path))"
    )
    assert python("-S", "-c", code, cwd=tmp_path).stdout == "{'_lm_eval_tcr_hook'} 1\n"
    assert python("-S", "-c", code, cwd=tmp_path, TCR_NO_HOOK="1").stdout.endswith(" 0\n")


def test_the_hook_the_entry_point_and_register_agree():
    watched = runpy.run_path(str(STARTUP / "_lm_eval_tcr_hook.py"))["WATCHED"]
    assert set(watched) == set(registration.EXTENSIONS)
    (entry,) = set(entry_points(group="lm_eval.models", name="tcr-hf"))
    assert entry.value == registration.OUR_MODELS["tcr-hf"]
    declared = (STARTUP.parent / "pyproject.toml").read_text("utf-8")
    assert all(f'{name} = "{kind}"' in declared for name, kind in registration.OUR_MODELS.items())


@pytest.mark.parametrize(("turned_off", "found"), [("", True), ("1", False)])
def test_the_model_joins_the_built_in_ones_without_loading_torch(tmp_path, turned_off, found):
    code = (
        "import sys, lm_eval.models; from lm_eval.api.registry import model_registry as models\n"
        "print('tcr-hf' in models, 'hf' in models, 'torch' in sys.modules)"
    )
    done = python("-c", code, cwd=tmp_path, TCR_NO_HOOK=turned_off)
    assert done.stdout == f"{found} True False\n", done.stderr


def test_an_lm_eval_that_does_not_fit_gets_one_warning_and_still_runs(tmp_path):
    other = tmp_path / "lm_eval"
    other.mkdir()
    for module in ("__init__", "models", "tasks", "evaluator", "_cli"):
        (other / f"{module}.py").write_text("WORKS = True\n", encoding="utf-8")
    code = "from lm_eval import models, tasks, evaluator, _cli; print(tasks.WORKS)"
    done = python("-c", code, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "True\n")
    assert done.stderr.count("does not fit") == 1
    assert "Traceback" not in done.stderr


def test_registering_again_changes_nothing():
    register()
    from lm_eval import evaluator

    wrapped = evaluator.simple_evaluate
    register()
    assert evaluator.simple_evaluate is wrapped


def test_other_errors_keep_their_traceback(monkeypatch):
    register()
    from lm_eval.__main__ import cli_evaluate

    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["lm_eval", "--config", "missing.yaml"])
    with pytest.raises(FileNotFoundError):
        cli_evaluate()


@pytest.mark.slow
def test_the_stock_command_runs_a_config_file(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "model: dummy\ntasks: [parity_nl_7]\nmetadata: {num_problems: 2}\n", encoding="utf-8"
    )
    done = python("-m", "lm_eval", "--config", "run.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "|parity_nl_7|" in done.stdout
    assert "chain_correct" in done.stdout
