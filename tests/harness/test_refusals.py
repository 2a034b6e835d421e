"""Mistakes are refused before any weight is fetched, and by their cause."""

import pytest
import torch
import transformers

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.harness.model import TcrLM
from tests.harness.evaluation import command, evaluate, write_foreign_task


@pytest.fixture
def no_weights(tmp_path, tokenizer):
    """Saves a config alone, so that any attempt to load the model fails in another way."""

    def save(architecture):
        transformers.AutoConfig.for_model(architecture).save_pretrained(tmp_path / architecture)
        tokenizer.save_pretrained(tmp_path / architecture)
        return str(tmp_path / architecture)

    return save


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mamba", "t5"])
def test_an_architecture_is_refused_from_its_config(no_weights, architecture):
    with pytest.raises(TcrError, match="this architecture"):
        TcrLM(no_weights(architecture), mode="base")


def test_a_near_miss_of_an_argument_is_refused_from_the_config(no_weights):
    with pytest.raises(TcrError, match="Did you mean `tau`"):
        TcrLM(no_weights("llama"), mode="base", taw=0.5)


def test_arguments_of_transformers_still_pass(saved_model, tmp_path):
    passed = {"attn_implementation": "eager", "cache_dir": str(tmp_path), "rms_norm_eps": 1e-4}
    lm = TcrLM(saved_model, mode="base", token=False, low_cpu_mem_usage=True, **passed)
    assert lm.model.config.rms_norm_eps == 1e-4


@pytest.mark.parametrize("model", ["tcr-hf", "hf", "local-completions"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("top_p=2", "top_p=2 must be a number from 0 to 1"),
        ("temprature=0.7", "Write `temperature`"),
        ("max_new_token=9", "Write `max_new_tokens`"),
        ("top_k=-2", "from -1 up"),
        ("repetition_penalty=high", "must be a number"),
    ],
)
def test_generation_settings_are_refused_before_the_model_is_made(model, settings, message):
    with pytest.raises(TcrError, match=message):
        evaluate(model, ["moas_2"], model_args="pretrained=./absent", gen_kwargs=settings)


def test_tcr_hf_checks_them_on_other_peoples_tasks_too(tmp_path):
    write_foreign_task(tmp_path, "greeting")
    asked = {"model_args": "pretrained=./absent", "include_path": str(tmp_path)}
    refusals = {"num_beams=4": "not implemented", "stop=x": "Write `until`", "until=5": "a text"}
    refusals |= {"eos_token_id=abc": "a token id", "max_length=abc": "a whole number"}
    for settings, message in refusals.items():
        with pytest.raises(TcrError, match=message):
            evaluate("tcr-hf", ["greeting"], gen_kwargs=settings, **asked)


def test_whole_numbers_that_lm_eval_reads_as_floats_are_taken(saved_model):
    results = evaluate(
        "tcr-hf",
        ["moas_2"],
        model_args=f"pretrained={saved_model},mode=base,seed=-3",
        gen_kwargs="top_k=-1,temperature=0.7,max_new_tokens=2",
        limit=1,
    )
    tcr = results["config"]["tcr"]
    assert (repr(tcr["seed"]), repr(tcr["generation"][0]["top_k"])) == ("-3", "-1")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("party_nl_50", "parity_nl_50"),
        ("parity-nl-50", "parity_nl_50"),
        ("objc10", "objc_10"),
        ("mdn_3", "mdm_3"),
    ],
)
def test_a_misspelt_task_gets_a_suggestion(typed, meant, monkeypatch, capsys):
    with pytest.raises(TcrError, match=f"Did you mean {meant}"):
        evaluate("tcr-hf", [typed], model_args="pretrained=./absent")
    assert command(monkeypatch, "--model", "tcr-hf", "--tasks", typed) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_other_peoples_misspelt_tasks_are_left_to_lm_eval(monkeypatch):
    with pytest.raises(ValueError, match="Tasks not found: helaswag"):
        command(monkeypatch, "--model", "dummy", "--tasks", "helaswag")


class CoarseLinear(torch.nn.Linear):
    """Rounds its input on one scale for the whole pass, as dynamic quantisation does."""

    def forward(self, inputs):
        step = inputs.abs().max().clamp(min=1e-6) / 3
        return super().forward((inputs / step).round() * step)


def test_a_quantised_model_is_told_that_quantisation_is_the_trouble(llama, tokenizer):
    for layer in llama.model.layers:
        layer.self_attn.o_proj.__class__ = CoarseLinear
    with pytest.raises(TcrError, match="quantised") as refusal:
        CorrectedModel(llama, tokenizer, mode="base")
    assert "architecture" not in str(refusal.value)
