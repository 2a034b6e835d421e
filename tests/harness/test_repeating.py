"""`config.tcr`, passed back as the model's arguments, repeats the run."""

import json

import pytest
import torch

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.harness.identity import identity_of
from lm_eval_tcr.harness.model import TcrLM
from lm_eval_tcr.problems import get_family
from tests import tiny
from tests.harness.evaluation import command, evaluate

TASKS = ["moas_2", "llc_2"]


@pytest.fixture
def first(saved_model, tmp_path):
    scales = 0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    changes = {"combine": "by-family", "scales": {"tau": 2.0, "families": ["moas"]}}
    bundle = tiny.bundle_with_scales(tmp_path, scales, 0, **changes)
    arguments = {"pretrained": saved_model, "bundle": str(bundle), "dtype": "float64"}
    return run(
        arguments | {"max_length": 1500, "journal": False},
        gen_kwargs="temperature=0.8,max_new_tokens=9",
        torch_random_seed=7,
    )


def run(model_args, **arguments):
    results = evaluate("tcr-hf", TASKS, model_args=model_args, limit=2, num_fewshot=0, **arguments)
    texts = [sample["resps"] for task in TASKS for sample in results["samples"][task]]
    return json.loads(json.dumps(results["config"]["tcr"])), texts


def test_from_python(first, caplog):
    recorded, _ = first
    assert recorded["triggers"]
    assert run(recorded) == first
    assert "not the recorded run" not in caplog.text
    assert "overrides --seed" not in caplog.text
    assert run(recorded, torch_random_seed=8) == first
    assert "seed=7 overrides --seed" in caplog.text
    run(recorded | {"seed": 8})
    assert "not the recorded run" in caplog.text


def test_from_the_command_line(first, tmp_path, monkeypatch):
    recorded, _ = first
    shown = ("--tasks", ",".join(TASKS), "--limit", 2, "--num_fewshot", 0)
    given = ("--model_args", json.dumps(recorded), "--output_path", tmp_path / "again")
    assert command(monkeypatch, "--model", "tcr-hf", *shown, *given) == 0
    (results,) = (tmp_path / "again").rglob("results_*.json")
    results = json.loads(results.read_bytes())
    assert results["config"]["tcr"] == recorded
    config = results["configs"]["moas_2"]
    assert config["generation_kwargs"].items() >= {("do_sample", True), ("max_gen_toks", 9)}
    assert config["metadata"]["version"] != recorded["version"]


def test_a_model_in_memory_takes_the_record_too(first, llama, tokenizer):
    recorded, _ = first
    corrected = CorrectedModel(llama, tokenizer, **recorded)
    assert corrected.settings.items() <= recorded.items()
    with pytest.raises(TcrError, match="Did you mean `tau`"):
        CorrectedModel(llama, tokenizer, **recorded, tua=1)
    problem = get_family("moas").draw(2, 0)
    (sampled,) = corrected.generate(problem, demonstrations=0, temperature=0.8, max_new_tokens=9)
    assert corrected.generate(problem, demonstrations=0)[0].tokens == sampled.tokens


def test_a_record_of_the_first_release_has_no_gen_kwargs(first):
    recorded, texts = first
    again, same_texts = run({k: v for k, v in recorded.items() if k != "gen_kwargs"})
    assert (same_texts, again["generation"]) == (texts, recorded["generation"])


def test_the_users_generation_settings_beat_the_records(first, caplog):
    (entry,) = run(first[0], gen_kwargs="max_gen_toks=3")[0]["generation"]
    assert (entry["max_new_tokens"], entry["temperature"]) == (3, 0.8)
    assert "not the recorded run" in caplog.text


def test_skipping_a_head_outdates_only_its_familys_journal(saved_model, tmp_path, caplog):
    basic = {"combine": "majority", "basic": {"moas": "1:2"}}
    bundle = tiny.bundle_with_scales(tmp_path, torch.ones(4, 4), 0, **basic)
    arguments = {"pretrained": saved_model, "bundle": str(bundle), "journal": str(tmp_path / "j")}
    run(arguments | {"skip_basic": False}, gen_kwargs="max_gen_toks=3")
    run(arguments, gen_kwargs="max_gen_toks=3")
    assert "Resuming: 2 of 4" in caplog.text
    assert "but never 1:2 in moas" in caplog.text


def test_arguments_that_are_paths_or_dtypes_are_recorded(saved_model, tmp_path):
    tiny.with_adapter(tiny.tiny_model("llama")).save_pretrained(tmp_path)
    lm = TcrLM(saved_model, mode="base", peft=tmp_path, mixed_precision_dtype=torch.bfloat16)
    recorded = lm.get_model_info()["tcr"]
    assert (recorded["peft"], recorded["mixed_precision_dtype"]) == (str(tmp_path), "bfloat16")


def test_no_secret_is_recorded(saved_model):
    lm = TcrLM(saved_model, mode="base", token="hf_secret", journal=False)
    assert "hf_secret" not in repr(lm.get_model_info())


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        ("llama3", {"mode": "sham", "detector": "gold"}, "gold_reads_token_ends"),
        ("phi3", {"mode": "base", "guided": True}, "guided_first_space"),
    ],
)
def test_runs_that_the_first_release_got_wrong_have_other_journals(family, settings, key):
    def identity(tokenizer, **given):
        model = tiny.tiny_model("llama", layers=1, vocab_size=len(tokenizer))
        return identity_of(TcrLM(model, tokenizer=tokenizer, journal=False, **given))

    assert key in identity(tiny.family_tokenizer(family), **settings)
    assert key not in identity(tiny.family_tokenizer(family), mode="base")
    assert key not in identity(tiny.tiny_tokenizer(), **settings)
