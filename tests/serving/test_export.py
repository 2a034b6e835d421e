import json
import os
import subprocess
import sys

import gguf
import peft
import pytest
import torch

from lm_eval_tcr import CorrectedModel
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.prompts import plain_prompt
from lm_eval_tcr.runtime.architecture import Layout
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.hooks import knocked_out, scaled
from lm_eval_tcr.serving import export as exporting
from lm_eval_tcr.storage.exports import ExportFile
from tests import tiny
from tests.serving.exporting import export

TOKENS = torch.arange(5, 30)[None]
SCALES = 0.5 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
SCALES[0], SCALES[2, 1] = 1, 1
WITHOUT_OUR_PACKAGE = """
import sys
sys.modules["lm_eval_tcr"] = None
import peft, torch
for folder, expected in torch.load(sys.argv[1]).items():
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(float((model(input_ids=torch.arange(5, 30)[None]).logits - expected).abs().max()))
"""


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


@pytest.mark.slow
def test_the_adapters_give_the_gates_logits_in_a_process_without_our_package(
    saved_model, llama, tmp_path
):
    out, layout = tmp_path / "out", Layout(llama)
    export(saved_model, out, "--scales", "--bundle", tiny.bundle_with_scales(tmp_path, SCALES, 0.1))
    edits = {
        "knockout-1-2": knocked_out(layout, Head(1, 2)),
        "knockout-0-3": knocked_out(layout, Head(0, 3)),
        "scales-everywhere": scaled(layout, SCALES),
    }
    assert {path.name for path in out.iterdir() if path.is_dir()} == set(edits)
    expected, intact = {}, logits(llama)
    for name, edit in edits.items():
        with edit:
            expected[str(out / name)] = logits(llama)
        assert (expected[str(out / name)] - intact).abs().max() > 0.5
    torch.save(expected, tmp_path / "expected.pt")
    command = [sys.executable, "-c", WITHOUT_OUR_PACKAGE, tmp_path / "expected.pt"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"TCR_NO_HOOK": "1"}
    )
    gaps = list(map(float, done.stdout.split()))
    assert len(gaps) == 3 and max(gaps) < 1e-4, done.stderr


@pytest.mark.parametrize(
    "architecture", ["qwen3", "gemma2", "gpt2", "gpt_neox", "deepseek_v3", "qwen3_5_text"]
)
def test_a_knockout_is_exact_in_other_layouts(architecture, tokenizer, tmp_path):
    model, head = tiny.tiny_model(architecture), Head(3, 1)
    exporting.export(model, tokenizer, Settings(heads=str(head)), tmp_path)
    intact = logits(model)
    with knocked_out(Layout(model), head):
        expected = logits(model)
    adapted = logits(peft.PeftModel.from_pretrained(model, tmp_path / "knockout-3-1"))
    assert (adapted - expected).abs().max() < 1e-3 * (intact - expected).abs().max()


def test_a_bundle_that_prefers_focus_gives_the_vote_and_says_so(
    saved_model, llama, tokenizer, tmp_path, caplog
):
    trained = {"selector": "probe", "trained": {"probe": {"tau": 0.1}}, "tau": 0.7}
    bundle = tiny.bundle_with_focus(tmp_path, tiny.random_focus(), **trained)
    description = json.loads((bundle / "bundle.json").read_text())
    description["sha256"]["probe"] = "unread"
    (bundle / "bundle.json").write_text(json.dumps(description | {"basic": {"objc": "0:3"}}))
    printed = export(saved_model, tmp_path / "out", "--bundle", bundle)
    assert "combine=focus is a bias on attention" in caplog.text
    assert "selector=probe reads hidden states" in caplog.text
    assert "Rule:" not in caplog.text
    assert "the paper's vote" in printed and "--max-lora-rank 8 --max-loras 2" in printed
    settings = CorrectedModel(llama, tokenizer, bundle=tmp_path / "out").settings
    names = ("combine", "selector", "tau", "heads", "skipped_heads")
    assert [settings[n] for n in names] == ["majority", "ranked", 0.7, "1:2+0:3", {"objc": "0:3"}]
    with pytest.raises(TcrError, match="has other weights"):
        CorrectedModel(tiny.tiny_model("llama", seed=1), tokenizer, bundle=tmp_path / "out")


@pytest.mark.slow
def test_scales_everywhere_are_measured_against_the_scales_of_the_rule(
    saved_model, llama, tokenizer, tmp_path
):
    bundle = tiny.bundle_with_scales(tmp_path, SCALES, 0.1)
    printed = export(saved_model, tmp_path / "out", "--scales", "--bundle", bundle)
    gap = ExportFile.read(tmp_path / "out" / "export.json").scales_gap
    layout, shown, counts = Layout(llama), get_family("objc").demonstrations(5), torch.zeros(3)
    for problem in shown[2:]:
        prompt = tokenizer.encode(plain_prompt(shown[:2], problem.question))
        text = torch.tensor([prompt + tokenizer.encode(problem.solution)[1:-1]])
        first = len(prompt) - 1
        with torch.no_grad():
            intact = llama(text).logits[0, first:].argmax(1)
            cache = llama(text[:, :first]).past_key_values
            with scaled(layout, SCALES):
                rule = llama(text[:, first:], past_key_values=cache).logits[0].argmax(1)
                everywhere = llama(text).logits[0, first:].argmax(1)
        counts += torch.tensor([len(rule), (rule != intact).sum(), (rule != everywhere).sum()])
    assert [gap.tokens, gap.changed, gap.different] == counts.tolist() and counts.all()
    assert "is not `combine=rescale`" in printed and f"at {gap.different}." in printed


def test_gguf_adapters_take_the_architecture_of_the_given_model(saved_model, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "base.gguf", "qwen2")
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    options = "--gguf-base", tmp_path / "base.gguf"
    printed = export(saved_model, tmp_path / "out", *options, model_args="heads=1:2")
    adapter = gguf.GGUFReader(tmp_path / "out" / "knockout-1-2.gguf")
    assert adapter.fields["general.architecture"].contents() == "qwen2"
    assert f"llama-server --model {tmp_path / 'base.gguf'} " in printed


@pytest.mark.parametrize(
    ("model_args", "options", "cause"),
    [
        ("combine=focus", [], "no adapter can hold"),
        ("combine=rescale", [], "from the prompt's last token on"),
        ("combine=by-family", [], "from the prompt's last token on"),
        ("heads=1:2,scope=response", [], "spares the prompt"),
        ("heads=1:2,scope=token", [], "spares the prompt"),
        ("selector=probe", [], "hidden states"),
        ("heads=1:2,votes=2", [], "not part of an export"),
        ("heads=1:2,peft=mine", [], "Merge"),
        ("heads=9:2", [], "out of range"),
        ("", [], "No heads are known"),
        ("heads=1:2", ["--scales"], "needs a bundle with learned scales"),
        ("heads=1:2", ["--gguf-base", "missing.gguf"], "No such file"),
        ("heads=1:2", ["--gguf-base", __file__], "not a model in GGUF"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(
    saved_model, tmp_path, model_args, options, cause
):
    with pytest.raises(TcrError, match=cause):
        export(saved_model, tmp_path / "out", *options, model_args=model_args)
    assert not any((tmp_path / "out").iterdir())


def test_a_model_unlike_smollm_is_left_to_the_converter_of_llama_cpp(tokenizer, tmp_path):
    with pytest.raises(TcrError, match="convert_hf_to_gguf"):
        model = tiny.tiny_model("qwen2")
        exporting.export(model, tokenizer, Settings(heads="1:2"), tmp_path, gguf=True)
    assert not any(tmp_path.iterdir())


def test_gguf_base_takes_a_model_and_stands_alone(saved_model, exported, tmp_path):
    with pytest.raises(TcrError, match="is an adapter"):
        export(saved_model, tmp_path, "--gguf-base", exported / "knockout-1-2.gguf")
    with pytest.raises(TcrError, match="only one"):
        export(saved_model, tmp_path, "--gguf", "--gguf-base", exported / "model.gguf")


def test_a_bundle_is_not_overwritten(saved_model, tmp_path):
    bundle = tiny.bundle_with_scales(tmp_path, SCALES, 0.1)
    with pytest.raises(TcrError, match="not empty"):
        export(saved_model, bundle, "--bundle", bundle)
