"""What every command that loads a model refuses before it reads a weight."""

import pytest
import transformers
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.cli.model_options import generation_settings

COMMANDS = {
    "ask": "{model} Hi",
    "demo": "--model-args pretrained={model}",
    "fit": "{model} --out {out}",
    "inspect": "{model} --task objc_3 --out {out}",
    "baseline": "lofit {model} --tasks objc_3 --out {out}",
    "reproduce": "{model} --out {out}",
}


def refused(cause, name, model, out, *options):
    arguments = [name, *COMMANDS[name].format(model=model, out=out).split(), *options]
    with pytest.raises(TcrError, match=cause):
        CliRunner().invoke(build_app((name,)), arguments, catch_exceptions=False)


@pytest.mark.parametrize("name", ["ask", "demo", "fit", "reproduce"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("top_p=2", "top_p=2 must be"),
        ("temprature=0.7", "Write `temperature`"),
        ("num_beams=4", "not implemented"),
        ("max_new_tokens=0", "max_new_tokens"),
        ("max_length=99", "max_length works only"),
    ],
)
def test_generation_settings(name, given, cause, tmp_path):
    refused(cause, name, "absent", tmp_path / "out", "--gen-kwargs", given)


@pytest.mark.parametrize("name", COMMANDS)
def test_an_architecture_is_refused_from_its_config(name, tmp_path):
    transformers.MambaConfig(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    refused("(?i)mamba.*can't be gated", name, tmp_path / "model", tmp_path / "out")


@pytest.mark.parametrize("name", ["fit", "inspect", "baseline", "reproduce"])
def test_output_that_cannot_be_written(name, tmp_path):
    (tmp_path / "file").touch()
    refused("can't be written", name, "absent", tmp_path / "file" / "out")


def test_every_name_of_the_budget_is_read():
    for name in ("max_gen_toks", "max_tokens", "max_new_tokens"):
        assert generation_settings(f"{name}=1e3,top_k=-1") == {"max_new_tokens": 1000, "top_k": -1}
