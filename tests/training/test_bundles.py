import json

import pytest

from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.decoding.settings import Settings
from lm_eval_tcr.runtime.gates import Head, check_heads
from lm_eval_tcr.training.bundles import choose_bundle, load_bundle, shipped_bundles

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
OWN = {
    "format": 1,
    "model": {"name": "tiny", "layers": 4, "heads": 4},
    "heads": "1:2+0:3",
    "tau": 0.9,
}


def test_the_shipped_bundles():
    bundles = {bundle.name: bundle for bundle in shipped_bundles()}
    assert {name: len(bundle.heads) for name, bundle in bundles.items()} == {
        "smollm2-360m": 5,
        "qwen2.5-7b": 8,
        "phi-3-mini": 9,
        "llama-3-8b": 10,
        "qwen3-8b": 9,
        "qwen2.5-14b": 10,
    }
    for bundle in bundles.values():
        check_heads(bundle.heads, bundle.layers, bundle.heads_per_layer)
        assert (bundle.selector is None) == ("Not checked here" in bundle.source)
    assert Head(0, 7) in bundles["qwen2.5-7b"].heads
    assert "+".join(map(str, bundles["smollm2-360m"].heads)) == "15:14+22:11+12:5+21:5+22:3"


def test_which_bundle_a_model_gets():
    assert choose_bundle(Settings(), DEFAULT, fine_tuned=False).name == "smollm2-360m"
    assert choose_bundle(Settings(heads="0:0"), DEFAULT, fine_tuned=False) is None
    assert choose_bundle(Settings(bundle="smollm2-360m"), "copy", True).name == "smollm2-360m"
    with pytest.raises(TcrError, match="bundle=smollm2-360m"):
        choose_bundle(Settings(), DEFAULT, fine_tuned=True)
    with pytest.raises(TcrError, match="tcr fit some/model --out"):
        choose_bundle(Settings(), "some/model", fine_tuned=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_fills_what_is_unset(llama, tokenizer, tmp_path, caplog, encoding):
    (tmp_path / "bundle.json").write_text(json.dumps(OWN), encoding=encoding)
    settings = CorrectedModel(llama, tokenizer, bundle=tmp_path).settings
    assert [settings[name] for name in ("heads", "tau", "selector")] == ["1:2+0:3", 0.9, "random"]
    assert "at random" in caplog.text
    assert CorrectedModel(llama, tokenizer, bundle=tmp_path, tau=0).settings["tau"] == 0


def test_a_bundle_for_another_shape_is_refused(llama, tokenizer):
    with pytest.raises(TcrError, match="Qwen3-8B"):
        CorrectedModel(llama, tokenizer, bundle="qwen3-8b")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("{", "Expecting"),
        ("[]", "can't be read"),
        (json.dumps(OWN | {"format": 2}), "format 2"),
        (json.dumps(OWN | {"tau": "low"}), "tau"),
        (json.dumps(OWN | {"taus": 1}), "`taus`"),
        (json.dumps({"format": 1}), "lacks 'model'"),
    ],
)
def test_a_damaged_bundle_is_named(tmp_path, text, fault):
    (tmp_path / "bundle.json").write_text(text, encoding="utf-8")
    with pytest.raises(TcrError, match=f"bundle.json.*{fault}"):
        load_bundle(tmp_path)
