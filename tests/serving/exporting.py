"""Runs `tcr export` in this process."""

from typer.testing import CliRunner

from lm_eval_tcr.cli.main import build_app


def export(model, out, *options, model_args=""):
    """Returns what it printed."""
    arguments = ["export", model, "--out", out, "--model-args", f"dtype=float32,{model_args}"]
    arguments = list(map(str, [*arguments, *options]))
    result = CliRunner().invoke(build_app(("export",)), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
