import gc
import os
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny

if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that share cores with other workers wait for each other, in child processes too.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Otherwise each full garbage collection would walk all of torch and transformers."""
    gc.freeze()


def pytest_itemcollected(item):
    if "smollm" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _separate_journal_folder(tmp_path, monkeypatch):
    """No test may resume from another's journal, or from the user's."""
    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_survey_of_the_machine():
    """lm-eval ends each run by listing installed packages and devices, which takes seconds."""
    with (
        mock.patch("lm_eval.evaluator.add_env_info", lambda results: None),
        mock.patch("lm_eval.evaluator.get_git_commit_hash", lambda: None),
    ):
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tiny_tokenizer()


@pytest.fixture
def llama():
    return tiny.tiny_model("llama")


@pytest.fixture(params=[*tiny.ARCHITECTURES, "adapter"])
def any_model(request):
    if request.param == "adapter":
        return tiny.with_adapter(tiny.tiny_model("qwen2"))
    return tiny.tiny_model(request.param)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.tiny_model("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2-135M in float32, and its tokenizer. It is downloaded on first use."""
    model = AutoModelForCausalLM.from_pretrained(tiny.SMALL_REAL_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(tiny.SMALL_REAL_MODEL)
