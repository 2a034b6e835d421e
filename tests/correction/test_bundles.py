import json

import pytest
import torch

from examples.margin_trigger import MarginTrigger
from lm_eval_tcr import CorrectedModel, TcrError
from lm_eval_tcr.correction.bundle_choice import possible_bundles
from lm_eval_tcr.correction.bundles import load_bundle, shipped_bundles
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.problems import families
from lm_eval_tcr.runtime.fingerprint import difference, sample_weights
from lm_eval_tcr.runtime.gates import Head, check_heads
from tests import oracles, tiny

DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
BY_HAND = {
    "format": 1,
    "model": {"name": "tiny", "layers": 4, "heads": 4},
    "heads": "1:2+0:3",
    "tau": 0.9,
}


def test_the_shipped_bundles():
    bundles = {bundle.name: bundle for bundle in shipped_bundles()}
    assert {name: len(bundle.heads) for name, bundle in bundles.items()} == {
        "smollm2-135m": 8,
        "smollm2-360m": 8,
        "qwen2.5-7b": 8,
        "phi-3-mini": 9,
        "llama-3-8b": 10,
        "qwen3-8b": 9,
        "qwen2.5-14b": 10,
    }
    for bundle in bundles.values():
        check_heads(bundle.heads, *bundle.shape)
        assert (bundle.selector is None) == ("Not checked here" in bundle.source)
    assert Head(0, 7) in bundles["qwen2.5-7b"].heads


@pytest.mark.parametrize("name", ["smollm2-135m", "smollm2-360m"])
def test_a_fitted_bundle_ships_whole_and_is_for_todays_tasks(name):
    bundle = load_bundle(name)
    assert len(bundle.tensors("probe")["weight"]) == len(bundle.heads)
    assert bundle.tensors("fingerprint")
    assert (bundle.combine, bundle.focus_tensors().scales.shape) == ("focus", bundle.shape)
    if name == "smollm2-360m":
        assert (bundle.rule_with_trigger, bundle.scale_tensor().shape) == ("by-family", (32, 15))
    assert sum(path.stat().st_size for path in bundle.folder.iterdir()) < 5e6
    versions = json.loads((bundle.folder / "fit.json").read_bytes())["settings"]["task versions"]
    assert versions == {name: f.version for name, f in families().items() if f.paper_hops}


def test_smollm_gets_its_bundle(smollm):
    settings = CorrectedModel(*smollm).settings
    assert (settings["bundle"], settings["combine"]) == ("smollm2-135m", "focus")
    assert CorrectedModel(*smollm, combine="majority").settings["selector"] == "probe"
    for mode in ("tcr", "sham", "rr"):
        corrected = CorrectedModel(*smollm, mode=mode, tau=0)
        (response,) = corrected.generate("17 + 48 =", max_new_tokens=2)
        assert len(response.triggers) == 2


def test_which_bundle_a_model_may_get():
    def names(settings, *model):
        return [bundle.name for bundle in possible_bundles(settings, *model)]

    assert names(Settings(), DEFAULT, (32, 15)) == names(Settings(), "copy", (32, 15))
    assert names(Settings(), DEFAULT, (32, 15)) == ["smollm2-360m"]
    assert names(Settings(heads="0:0"), DEFAULT, (32, 15)) == []
    assert names(Settings(), "Qwen/Qwen3-8B", (36, 32)) == ["qwen3-8b"]
    assert names(Settings(transfer=True), "Qwen/Qwen3-8B", (36, 32), True) == ["qwen3-8b"]
    for settings in (Settings(), Settings(bundle="qwen3-8b")):
        with pytest.raises(TcrError, match="transfer=true"):
            names(settings, "Qwen/Qwen3-8B", (36, 32), True)
    with pytest.raises(TcrError, match="tcr fit some/model --out"):
        names(Settings(), "some/model", (36, 32))


@pytest.mark.parametrize("first", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("second", [torch.float32, torch.float16, torch.bfloat16])
def test_a_fingerprint_passes_over_the_dtype_and_nothing_else(first, second):
    def sample(dtype, seed=0, wrap=lambda model: model):
        return sample_weights(wrap(tiny.tiny_model("llama", 2, seed).to(dtype)))

    assert difference(sample(first), sample(second)) is None
    assert difference(sample(first), sample(second, seed=1)) == "weights"
    assert difference(sample(first), sample(second, wrap=tiny.with_adapter)) == "adapters"
    merged = sample(second, wrap=lambda model: tiny.with_adapter(model).merge_and_unload())
    assert difference(sample(first), merged) == "weights"


def test_a_repository_name_is_fetched_without_pickles(tmp_path, monkeypatch):
    (tmp_path / "bundle.json").write_text(json.dumps(BY_HAND), encoding="utf-8")

    def download(repository, allow_patterns):
        assert all(name.endswith((".json", ".safetensors")) for name in allow_patterns)
        if repository != "lab/bundle":
            raise OSError("404")
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load_bundle("lab/bundle").tau == 0.9
    with pytest.raises(TcrError, match="lab/other is not"):
        load_bundle("lab/other")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_fills_what_is_unset(llama, tokenizer, tmp_path, caplog, encoding):
    (tmp_path / "bundle.json").write_text(json.dumps(BY_HAND), encoding=encoding)
    settings = CorrectedModel(llama, tokenizer, bundle=tmp_path).settings
    assert [settings[name] for name in ("heads", "tau", "selector")] == ["1:2+0:3", 0.9, "random"]
    assert "at random" in caplog.text
    assert CorrectedModel(llama, tokenizer, bundle=tmp_path, tau=0).settings["tau"] == 0


@pytest.mark.parametrize("name", [7, None])
def test_a_models_name_need_not_be_text(tmp_path, name):
    model = BY_HAND["model"] | {"name": name}
    (tmp_path / "bundle.json").write_text(json.dumps(BY_HAND | {"model": model}), encoding="utf-8")
    assert load_bundle(tmp_path).model.name == str(name)


def test_a_setting_of_the_vote_asks_for_the_vote(llama, tokenizer, tmp_path):
    bundle = tiny.bundle_with_scales(tmp_path, torch.ones(4, 4), 0.1)

    def rule(**given):
        settings = CorrectedModel(llama, tokenizer, bundle=bundle, **given).settings
        return tuple(settings[name] for name in ("combine", "tau", "selector", "votes", "scope"))

    assert rule() == rule(mode="tcr-gold") == ("rescale", 0.1, None, 1, "response")
    assert rule(tau=0)[:2] == ("rescale", 0)
    assert rule(mode="sham")[1] == rule(mode="rr")[1] == 0.1
    vote = {"heads": "1:2+0:3", "selector": "ranked", "votes": 3, "scope": "context"}
    for name, value in (vote | {"combine": "majority"}).items():
        assert rule(**{name: value}) == ("majority", 0.9, "ranked", 3, "context")
    assert rule(detector=MarginTrigger())[0] == "majority"
    for name, value in vote.items():
        with pytest.raises(TcrError, match=f"takes no `{name}`"):
            rule(combine="rescale", **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tcr", "rr"])
def test_by_family_rescales_its_families_and_votes_elsewhere(
    llama, tokenizer, tmp_path, caplog, mode
):
    scales = 0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    changes = {"combine": "by-family", "scales": {"tau": 2.0, "families": ["moas"]}}
    bundle = tiny.bundle_with_scales(tmp_path, scales, 0, **changes)
    prompts = [*(families()[name].draw(2, 0) for name in ("moas", "llc")), "Some other text"]

    def responses(**given):
        corrected = CorrectedModel(llama, tokenizer, bundle=bundle, mode=mode, **given)
        written = corrected.generate(prompts, demonstrations=0, max_new_tokens=12)
        return [(response.tokens, oracles.triggers_of(response)) for response in written]

    default, voted = responses(combine="by-family"), responses(combine="majority")
    assert responses() == default
    assert "can do harm" not in caplog.text
    rescaled = responses(combine="rescale")
    assert ("can do harm" in caplog.text) == (mode == "tcr")
    assert all(first != second for first, second in zip(voted, rescaled, strict=True))
    assert default == [rescaled[0], *voted[1:]]
    assert responses(tau=0.0)[0] == responses(tau=0.0, combine="rescale")[0]


def test_results_tell_one_set_of_scales_from_another(llama, tokenizer, tmp_path):
    def recorded(factor):
        tiny.bundle_with_scales(tmp_path, factor * torch.ones(4, 4), 0.1)
        return CorrectedModel(llama, tokenizer, bundle=tmp_path).settings

    assert recorded(1) == recorded(1) != recorded(0.5)
    with pytest.raises(TcrError, match="not one number for each head"):
        recorded(torch.nan)


def test_rescale_never_falls_back_to_the_vote(llama, tokenizer, tmp_path):
    (tmp_path / "bundle.json").write_text(json.dumps(BY_HAND), encoding="utf-8")
    for mode in ("tcr", "sham"):
        with pytest.raises(TcrError, match="needs a bundle with scales"):
            CorrectedModel(llama, tokenizer, bundle=tmp_path, combine="rescale", mode=mode)


def test_by_family_never_votes_everywhere_unnoticed(llama, tokenizer, tmp_path, caplog):
    def load(**scales):
        tiny.bundle_with_scales(tmp_path, torch.ones(4, 4), 0, scales={"tau": 0.1, **scales})
        CorrectedModel(llama, tokenizer, bundle=tmp_path, combine="by-family")

    with pytest.raises(TcrError, match="names no families"):
        load()
    with pytest.raises(TcrError, match="must be a valid list"):
        load(families="objc")
    load(families=["moas", "objc_2"])
    assert "objc_2, which is not a family" in caplog.text
    with pytest.raises(TcrError, match="sets the shipped bundle aside"):
        possible_bundles(Settings(combine="by-family", heads="0:1"), DEFAULT, (32, 15))


def test_a_bundle_for_another_shape_is_refused(llama, tokenizer):
    with pytest.raises(TcrError, match="Qwen3-8B"):
        CorrectedModel(llama, tokenizer, bundle="qwen3-8b")


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("{", "Expecting"),
        ("[]", "not a JSON object"),
        (json.dumps(BY_HAND | {"format": 2}), "format 2"),
        (json.dumps(BY_HAND | {"tau": "low"}), "tau"),
        (json.dumps(BY_HAND | {"taus": 1}), "`taus`"),
        (json.dumps(BY_HAND | {"combine": "rescale"}), "scales are incomplete"),
        (json.dumps(BY_HAND | {"combine": "mean"}), "combine"),
        (json.dumps(BY_HAND | {"heads": "4:0"}), "out of range"),
        (json.dumps(BY_HAND | {"prompt": {"shots": 2}}), "`prompt`.*shots"),
        (json.dumps(BY_HAND | {"folder": "."}), "`folder` is not one of"),
        (json.dumps({"format": 1}), "`model` is missing"),
    ],
)
def test_a_damaged_bundle_is_named(tmp_path, text, fault):
    (tmp_path / "bundle.json").write_text(text, encoding="utf-8")
    with pytest.raises(TcrError, match=f"bundle.json.*{fault}"):
        load_bundle(tmp_path)
