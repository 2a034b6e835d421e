"""Weights that accelerate has offloaded count as if they were loaded."""

import pytest
import torch
from accelerate import cpu_offload
from transformers import AutoModelForCausalLM

from lm_eval_tcr import TcrError
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights, weights_digest
from tests import tiny

PARTS = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
PARTS += [f"model.layers.{number}" for number in range(4)]


def retrained(model):
    model.model.layers[3].mlp.up_proj.weight.data *= -1.5
    return model


def on_disk(model, folder, parts=("model.layers.3",), **options):
    model.save_pretrained(folder / "model")
    places = {part: "disk" if part in parts else "cpu" for part in PARTS}
    split = AutoModelForCausalLM.from_pretrained(
        folder / "model", device_map=places, offload_folder=folder / "offloaded", **options
    )
    assert any(weight.is_meta for weight in split.parameters())
    return split


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parts", [PARTS[-1:], ["model.embed_tokens", "lm_head"]])
def test_a_model_on_disk_has_the_digest_of_the_whole(tmp_path, parts, dtype):
    split = on_disk(
        tiny.tiny_model("llama", tie_word_embeddings=True), tmp_path, parts, dtype=dtype
    )
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=dtype)
    assert weights_digest(split) == weights_digest(whole)


def test_a_change_in_an_offloaded_layer_is_seen(llama, tmp_path):
    whole, sample = weights_digest(llama), sample_weights(llama)
    assert weights_digest(cpu_offload(tiny.tiny_model("llama"), "cpu")) == whole
    first, second = on_disk(llama, tmp_path / "a"), on_disk(retrained(llama), tmp_path / "b")
    assert weights_digest(first) == whole != weights_digest(second)
    assert difference(sample, sample_weights(first)) is None
    assert difference(sample, sample_weights(second)) == "weights"


def test_only_an_older_folder_is_held_to_the_loaded_weights_alone(llama, tmp_path):
    split, work = on_disk(llama, tmp_path), StageRunner(tmp_path, "fit")
    older = {"format": 1, "settings": {"weights": weights_digest(split, offloaded=False)}}
    work.write("fit", older)
    work.start_or_resume({"weights": weights_digest(split)}, split)
    work.write("fit", older | {"config": {"model_type": "llama"}})
    with pytest.raises(TcrError, match="weights: "):
        work.start_or_resume({"weights": weights_digest(split)}, split)
