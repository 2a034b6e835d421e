"""The commands pick the device by themselves, and find there what they find on the CPU."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from lm_eval_tcr import Fit
from lm_eval_tcr.cli.main import build_app
from tests.harness.evaluation import evaluate
from tests.pipelines.conftest import model  # noqa: F401
from tests.pipelines.test_fit import OPTIONS, SETTINGS, outcome

ASKED = {"limit": 4, "gen_kwargs": "max_new_tokens=16", "bootstrap_iters": 0, "batch_size": 4}


@pytest.fixture
def folder(model, tokenizer, tmp_path):  # noqa: F811
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def tcr(*arguments):
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_lm_eval_gives_the_processors_text(saved_model, device, tmp_path):
    arguments = f"pretrained={saved_model},heads=0:1+2:3+3:0,selector=ranked,tau=1.5"
    options = "--model tcr-hf --tasks moas_2 --limit 4 --batch_size auto --log_samples"
    command = [*options.split(), "--gen_kwargs", ASKED["gen_kwargs"], "--model_args", arguments]
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *command, "--output_path", tmp_path / "run"], check=True
    )
    (results,), (samples,) = (list(tmp_path.rglob(f"{n}_*.json*")) for n in ("results", "samples"))
    counts = json.loads(results.read_bytes())["config"]["tcr"]
    assert counts["device"] == torch.device(device).type
    assert counts["changed"] > 0
    expected = evaluate("tcr-hf", ["moas_2"], model_args=arguments, device="cpu", **ASKED)
    assert [json.loads(line)["resps"] for line in samples.read_bytes().splitlines()] == [
        sample["resps"] for sample in expected["samples"]["moas_2"]
    ]


def test_a_fit_finds_the_processors_heads(model, tokenizer, folder, tmp_path):  # noqa: F811
    Fit(model, tokenizer, tmp_path / "cpu", **SETTINGS).calibrate()
    tcr("fit", folder, "--out", tmp_path / "device", *OPTIONS)
    assert outcome(tmp_path / "device") == outcome(tmp_path / "cpu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_part_of_a_fitted_bundle_decodes(folder, device, tmp_path, dtype):
    parts = ["--selector=probe+lora", f"--backbone={folder}", "--scales=3"]
    tcr("fit", folder, "--out", tmp_path / "out", f"--model-args=dtype={dtype}", *OPTIONS, *parts)
    for rule in ("selector=probe", "selector=lora", "combine=rescale"):
        arguments = f"pretrained={folder},dtype={dtype},bundle={tmp_path / 'out'},tau=0,{rule}"
        counts = evaluate("tcr-hf", ["parity_nl_2"], model_args=arguments, **ASKED)["config"]["tcr"]
        assert counts["device"] == torch.device(device).type
        assert counts["triggers"] == counts["tokens"] > 0
