"""The bare `lm_eval --model tcr-hf` command: its batch, its folder, and saving its results."""

import errno
import json
from pathlib import Path

import pytest

from lm_eval_tcr.decoding.decoder import Decoder
from lm_eval_tcr.harness import journal
from lm_eval_tcr.harness.model import TcrLM
from tests.harness.evaluation import command, evaluate

SHORT = ("--model", "tcr-hf", "--tasks", "moas_2", "--limit", 3, "--gen_kwargs", "max_new_tokens=4")


@pytest.fixture
def run(saved_model, monkeypatch):
    """The command with a tiny default model, followed by the clean-up of a process's end."""
    monkeypatch.setattr(TcrLM.__init__, "__defaults__", (saved_model,))
    monkeypatch.delattr("sys.last_value", raising=False)

    def run(*arguments, model_args="mode=base"):
        status = command(monkeypatch, *SHORT, "--model_args", model_args, *arguments)
        journal._remove_spent()
        return status

    return run


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, decode = [], Decoder.decode

    def noting(self, requests, policy, batch_size, *rest):
        sizes.append(batch_size)
        return decode(self, requests, policy, batch_size, *rest)

    monkeypatch.setattr(Decoder, "decode", noting)
    return sizes


def journalled(tmp_path):
    files = (tmp_path / "user-cache").rglob("*.jsonl")
    return sum(len(path.read_bytes().splitlines()) for path in files)


@pytest.mark.slow
def test_an_unset_batch_size_is_auto_and_a_given_one_holds(run, batch_sizes, tmp_path):
    (tmp_path / "run.yaml").write_text("batch_size: 1\n", encoding="utf-8")
    for arguments in ((), ("--batch_size", "auto"), ("-b", 1), ("--config", tmp_path / "run.yaml")):
        assert run(*arguments) == 0
    assert run(model_args="mode=base,batch_size=2") == 0
    assert batch_sizes == [64, 64, 1, 1, 2]


def test_log_likelihoods_keep_a_batch_of_one(saved_model):
    assert TcrLM(saved_model, mode="base").batch_size == 1


def test_the_folder_is_named_after_the_default_model(run, saved_model, tmp_path):
    for _ in range(2):
        assert run("--output_path", tmp_path / "out", "--log_samples") == 0
    (folder,) = (tmp_path / "out").iterdir()
    assert folder.name == saved_model.replace("/", "__")
    assert len(list(folder.iterdir())) == 4
    assert journalled(tmp_path) == 0


@pytest.mark.parametrize("option", ["--output_path", "--use_cache"])
def test_a_place_that_cannot_be_written_is_refused_first(
    run, batch_sizes, tmp_path, capsys, option
):
    (tmp_path / "file").touch()
    assert run(option, tmp_path / "file" / "out") == 2
    assert f"{option} {tmp_path / 'file' / 'out'}" in capsys.readouterr().err
    assert batch_sizes == []


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out", "out/named.json"])
@pytest.mark.parametrize("failing", ["results", "samples"])
def test_a_disk_that_fills_fails_the_run_and_keeps_the_journal(
    run, batch_sizes, tmp_path, monkeypatch, capsys, failing, output
):
    def half_written(path, text, **_):
        path.write_bytes(text.encode()[:50])
        raise OSError(errno.ENOSPC, "No space left on device")

    arguments = ("--output_path", tmp_path / output, "--log_samples")
    with monkeypatch.context() as full:
        if failing == "results":
            full.setattr(Path, "write_text", half_written)
        else:
            write = lambda path, *_, **__: half_written(path, "{}\n")  # noqa: E731
            full.setattr("lm_eval.loggers.evaluation_tracker.open", write, raising=False)
        assert run(*arguments) == 2
    printed = capsys.readouterr()
    assert "could not be written whole" in printed.err
    assert "chain_correct" in printed.out
    assert journalled(tmp_path) == 3

    assert run(*arguments) == 0
    assert (len(batch_sizes), journalled(tmp_path)) == (1, 0)


def test_a_refusal_after_decoding_keeps_the_journal(run, tmp_path, monkeypatch):
    from lm_eval_tcr import TcrError

    def refuse(*_):
        raise TcrError("no")

    monkeypatch.setattr("lm_eval_tcr.harness.hop_task.HopTask.score", refuse)
    assert run() == 2
    assert journalled(tmp_path) == 3


def test_the_results_tell_retrained_weights_apart(llama, tokenizer, tmp_path):
    def digests():
        llama.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        short = {"limit": 1, "gen_kwargs": "max_new_tokens=1", "device": "cpu"}
        runs = (
            evaluate(model, ["moas_2"], model_args=f"pretrained={tmp_path},{more}", **short)
            for model, more in (("hf", ""), ("tcr-hf", "mode=base"))
        )
        return {json.dumps(results["config"]["weights_sha256"]) for results in runs}

    before = digests()
    llama.model.norm.weight.data[0] = 2
    after = digests()
    assert (len(before), len(after), before & after) == (1, 1, set())
