"""These tests need CUDA. docs/performance.md says how to add the 7B shape."""

import os

import pytest
import torch

from benchmarks import random_model
from tests import oracles, tiny

LARGE = "qwen_7b_shape"


@pytest.fixture(scope="session", autouse=True)
def device():
    if "TCR_TEST_DEVICE" not in os.environ and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return os.environ.get("TCR_TEST_DEVICE", "cuda")


@pytest.fixture(autouse=True)
def _oracles_decide_on_the_cpu(monkeypatch):
    on_device = oracles.next_logits
    monkeypatch.setattr(oracles, "next_logits", lambda *given: on_device(*given).float().cpu())


@pytest.fixture(scope="session")
def large_models(device):
    """In float32 and in bfloat16, with the same weights."""
    if os.environ.get("TCR_TEST_7B") != "1":
        pytest.skip("takes 60 GB of the GPU; set TCR_TEST_7B=1")
    shape = random_model.NARROW if device == "cpu" else random_model.QWEN_7B
    dtypes = (torch.float32, torch.bfloat16)
    return [random_model.random_model(shape, tiny.EOS, dtype, device) for dtype in dtypes]


def _tiny(name, device):
    model = (
        tiny.with_adapter(tiny.tiny_model("qwen2")) if name == "adapter" else tiny.tiny_model(name)
    )
    return model.to(device)


@pytest.fixture(params=[*tiny.ARCHITECTURES, "adapter", LARGE])
def model(request, device):
    if request.param == LARGE:
        return request.getfixturevalue("large_models")[0]
    return _tiny(request.param, device)


@pytest.fixture
def half_model(request, model, device):
    """`model` in bfloat16. A tiny `model` is rounded to the same weights."""
    name = request.node.callspec.params["model"]
    if name == LARGE:
        return request.getfixturevalue("large_models")[1]
    half = _tiny(name, device)
    for rounded, weight in zip(half.parameters(), model.parameters(), strict=True):
        # Buffers stay in float32, as they do when a checkpoint is loaded.
        rounded.data = rounded.data.bfloat16()
        weight.data = rounded.data.float()
    return half
