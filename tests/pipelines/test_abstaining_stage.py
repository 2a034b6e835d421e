import json

import pytest
import torch

from lm_eval_tcr import CorrectedModel, Fit, TcrError
from lm_eval_tcr.correction.bundles import BundleContents, load_bundle
from lm_eval_tcr.correction.probe import Probe
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.runs.logs.settings import own_rule
from lm_eval_tcr.storage.bundles import BundleFile, TrainedSelector
from tests import oracles

HEADS = "0:1+1:2+1:0"
PROMPTS = ["The coin starts heads up.", "1 + 2 = 3, and 3 + 4 ="]


def write_bundle(folder, model, probe=None):
    shape = {"name": model.name_or_path, "layers": model.config.num_hidden_layers, "heads": 4}
    contents = BundleContents(BundleFile(model=shape, heads=HEADS), {})
    if probe:
        contents = BundleContents(contents.description, {"abstaining": probe.weights()})
        contents = contents.changed(abstaining=TrainedSelector(tau=0.0))
    folder.mkdir()
    for name, data in contents.files().items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def probe(llama):
    probe = Probe(llama.config.hidden_size, 4)
    probe.module.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    return probe


@torch.no_grad()
def test_decoding_follows_a_plain_oracle(llama, tokenizer, probe, tmp_path):
    bundle = write_bundle(tmp_path / "bundle", llama, probe)
    corrected = CorrectedModel(llama, tokenizer, bundle=bundle, combine="abstaining")
    responses, choices = corrected.generate(PROMPTS, max_new_tokens=12), set()
    for prompt, response in zip(PROMPTS, responses, strict=True):
        tokens = tokenizer.encode(prompt)
        for written in response.tokens:
            hidden = llama.base_model(torch.tensor([tokens]))[0][0, -1]
            choices.add(choice := int(probe.of_states(hidden).argmax()))
            logits = oracles.next_logits(llama, tokens)
            if choice:
                with oracles.columns_zeroed(llama, load_bundle(bundle).heads[choice - 1]):
                    logits = oracles.next_logits(llama, tokens)
            assert written == logits.argmax()
            tokens.append(written)
    assert choices == {0, 1, 2, 3}
    assert any(trigger.changed for response in responses for trigger in response.triggers)
    assert own_rule(corrected.settings, None) == "an abstaining selector"
    assert corrected.settings["selector_weights"] == load_bundle(bundle).sha256["abstaining"]


def test_where_it_abstains_sampling_is_plain(llama, tokenizer, probe, tmp_path):
    probe.module.bias.data[0] = 1e6
    bundle = write_bundle(tmp_path / "bundle", llama, probe)
    texts = [
        CorrectedModel(llama, tokenizer, seed=1, **settings)
        .generate(PROMPTS[0], max_new_tokens=12, temperature=2.0)[0]
        .tokens
        for settings in ({"mode": "base"}, {"bundle": bundle, "combine": "abstaining"})
    ]
    assert texts[0] == texts[1]


def test_it_is_refused_without_its_weights_or_with_other_heads(llama, tokenizer, probe, tmp_path):
    without = write_bundle(tmp_path / "without", llama)
    with pytest.raises(TcrError, match=r"with an abstaining selector.*--abstaining 100"):
        CorrectedModel(llama, tokenizer, bundle=without, combine="abstaining")
    bundle = write_bundle(tmp_path / "with", llama, probe)
    with pytest.raises(TcrError, match="Leave `heads` out"):
        CorrectedModel(llama, tokenizer, bundle=bundle, combine="abstaining", heads="0:0")
    with pytest.raises(TcrError, match="needs tasks with hop counts"):
        FitSettings.of({"bundle": bundle, "abstaining": 4, "tasks": "objc"})


def test_a_fit_adds_it_to_a_bundle_and_keeps_the_default(model, tokenizer, tmp_path):
    given, out = write_bundle(tmp_path / "given", model), tmp_path / "out"
    (given / "README.md").write_text("# B\n\n## Abstaining selector\n\nOld.\n\n## Focus\n\nKept.\n")
    settings = {"bundle": given, "tasks": "parity_nl_2", "abstaining": 16, "demonstrations": 0}
    report = Fit(model, tokenizer, out, **settings).calibrate()
    assert list(report) == ["abstaining"]
    assert report["abstaining"] == json.loads((out / "abstaining.json").read_bytes())
    halves = report["abstaining"]["by_tau"].values()
    assert sum(effects[0]["problems"] for effects in halves) == 8
    card = (out / "README.md").read_text()
    assert ("Kept." in card, "Old." in card, card.count("## Abstaining")) == (True, False, 1)
    assert CorrectedModel(model, tokenizer, bundle=out).settings["combine"] == "majority"
    corrected = CorrectedModel(model, tokenizer, bundle=out, combine="abstaining")
    assert corrected.settings["tau"] == report["abstaining"]["tau"]
    assert load_bundle(out).tensors("abstaining")["weight"].count_nonzero() > 0
    assert load_bundle(out).prompt.demonstrations == 0
    with pytest.raises(TcrError, match=r"another prompt format \(plain, 0 demonstrations\)"):
        Fit(model, tokenizer, tmp_path / "again", **settings | {"bundle": out, "demonstrations": 1})


def test_it_trains_on_the_choices_in_the_order_that_decoding_takes(llama, tokenizer, tmp_path):
    bundle = write_bundle(tmp_path / "given", llama)
    settings = {"bundle": bundle, "tasks": "parity_nl_2", "abstaining": 1, "demonstrations": 0}
    stage = Fit(llama, tokenizer, tmp_path / "out", **settings)._abstaining
    example = next(stage._examples(stage._labelled()))
    text, positions = torch.tensor([example.trajectory.context]), example.trajectory.positions
    expected = [llama(text).logits[0, positions].argmax(1)]
    for head in load_bundle(bundle).heads:
        with oracles.columns_zeroed(llama, head):
            expected.append(llama(text).logits[0, positions].argmax(1))
    assert example.votes.T.tolist() == torch.stack(expected).tolist()
    assert len(example.votes.unique(dim=1).T) == 4
