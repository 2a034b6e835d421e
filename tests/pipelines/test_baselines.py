import copy
import json
import shlex
import shutil
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from lm_eval_tcr import CorrectedModel, Fit, TcrError
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.cli import model_options
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.pipelines.baseline.data import FitFolder, solution_texts
from lm_eval_tcr.pipelines.baseline.pipeline import train_baseline
from lm_eval_tcr.pipelines.baseline.settings import BaselineSettings
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runtime.fingerprint import weights_digest
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.training import trainer
from tests import oracles, tiny

SMALL = {"problems": 3, "epochs": 2, "batch_size": 2, "demonstrations": 0}
LOFIT = SMALL | {"tasks": "llc_2", "heads": 3, "rate": 0.2}
TOKENS = list(range(2, 40))
# Prints what `hf` and `tcr-hf` make of each set of arguments.
LOAD = """
import json, sys, torch
from lm_eval.models.huggingface import HFLM
from lm_eval_tcr.harness.model import TcrLM
lofit, exp1, tokens = json.loads(sys.argv[1])
plain = HFLM(lofit["pretrained"], peft=lofit["peft"], device="cpu", dtype="float32")
offset, classified = (TcrLM(**args, device="cpu", dtype="float32") for args in (lofit, exp1))
logits = [lm.model(torch.tensor([tokens])).logits[0, -1] for lm in (plain, offset, classified)]
text = offset.corrected.generate("Problem:", max_new_tokens=12)[0].tokens
print(json.dumps([[row.tolist() for row in logits], text, classified.corrected.settings]))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, model, tokenizer):
    """The saved model, and its fit."""
    root = tmp_path_factory.mktemp("baselines")
    model.save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    settings = {"tasks": "parity_nl_2", "demonstrations": 0, "problems": 8, "heads": 3, "focus": 0}
    Fit(model, tokenizer, root / "fit", **settings).calibrate()
    return root


def options_of(kind, root):
    return LOFIT if kind == "lofit" else SMALL | {"fit": root / "fit", "rate": 0.01}


def with_adapter_of(folder, model):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


def with_offsets_of(folder, model):
    """The oracle: the trained vectors, each added to its head's slice by a plain hook."""
    model = copy.deepcopy(model)
    heads = parse_heads(json.loads((folder / "baseline.json").read_bytes())["heads"])
    offsets = safetensors.torch.load_file(folder / "work" / "offsets.safetensors")["weights/0"]
    for (layer, head), offset in zip(heads, offsets, strict=True):

        def add(_, inputs, head=head, offset=offset):
            shifted = inputs[0].clone()
            shifted[..., head * len(offset) : (head + 1) * len(offset)] += offset
            return shifted

        oracles.output_projection(oracles.attention_of(model, layer)).register_forward_pre_hook(add)
    return model


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(input_ids=torch.as_tensor(tokens).long()[None]).logits[0].float()


def run(*words):
    return CliRunner().invoke(build_app(("baseline",)), ["baseline", *map(str, words)])


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("architecture", "changes", "dtype"),
    [
        *((name, {}, torch.float32) for name in tiny.ARCHITECTURES),
        ("llama", {"attention_bias": True}, torch.float32),
        ("llama", {}, torch.bfloat16),
    ],
)
def test_lofit_s_adapter_is_its_offsets(tokenizer, tmp_path, architecture, changes, dtype):
    model = tiny.tiny_model(architecture, 2, **changes).to(dtype)
    train_baseline(model, tokenizer, "lofit", tmp_path, **LOFIT | {"epochs": 1})
    expected = logits_of(with_offsets_of(tmp_path, model))
    error = (logits_of(with_adapter_of(tmp_path, model)) - expected).norm()
    assert error < (1e-4 if dtype == torch.float32 else 0.2) * (logits_of(model) - expected).norm()


def test_lofit_keeps_the_heads_with_the_largest_scales_and_learns(llama, tokenizer, tmp_path):
    norms = {}
    for l1 in (0, 0.1):
        out = tmp_path / str(l1)
        options = LOFIT | {"l1": l1, "batch_size": 3, "epochs": 4}
        result = train_baseline(llama, tokenizer, "lofit", out, **options)
        norms[l1] = safetensors.torch.load_file(out / "work/scales.safetensors")["weights/0"].norm(
            dim=1
        )
        best = norms[l1].topk(3).indices.tolist()
        assert result["heads"] == "+".join(f"{row // 4}:{row % 4}" for row in best)
        assert result["losses"]["offsets"][-1] < result["losses"]["offsets"][0]
    assert norms[0.1].sum() < norms[0].sum() / 2


@pytest.mark.parametrize(("chat", "ending"), [(False, "\n\nProblem:"), (True, "</s>bot:")])
def test_lofit_learns_whole_solutions_of_the_train_split(llama, tokenizer, chat, ending):
    style = PromptStyle(chat, "Be exact.", 1)
    texts = solution_texts(PromptedModel(llama, tokenizer, style), ["llc_3", "moas_2"], 2, seed=4)
    problems = [*get_family("llc").problems(3, 2, "train", 4)]
    problems += get_family("moas").problems(2, 2, "train", 4)
    for text, problem in zip(texts, problems, strict=True):
        wanted = [token for (token,) in text.right]
        assert tokenizer.decode(wanted) == problem.solution + ending
        assert text.tokens.tolist() == [*style.request(tokenizer, problem).tokens, *wanted[:-1]]
        assert text.positions[-1] == len(text.tokens) - 1 and len(text.positions) == len(wanted)


@pytest.mark.slow
def test_exp3_raises_the_right_tokens_at_the_fit_s_training_errors(
    model, tokenizer, root, tmp_path
):
    options = {"fit": root / "fit", "epochs": 8, "rate": 0.01, "batch_size": 1000}
    result = train_baseline(model, tokenizer, "exp3", tmp_path, **options)
    trajectories = [example.trajectory for example in FitFolder(root / "fit").examples()]
    assert {split_of(trajectory.question) for trajectory in trajectories} == {"train"}
    counts = json.loads((root / "fit" / "fit.json").read_bytes())["labels"]["train"]
    assert result["plan"]["tasks"]["parity_nl_2"]["sites"] == counts["errors"] - counts["dropped"]

    def loss(network):
        masses = [
            logits_of(network, trajectory.context)[position].softmax(0)[site.right].sum()
            for trajectory in trajectories
            for site, position in zip(trajectory.sites, trajectory.positions, strict=True)
        ]
        return -torch.stack(masses).log().mean().item()

    assert result["losses"]["adapter"][0] == pytest.approx(loss(model), rel=1e-4)
    assert loss(with_adapter_of(tmp_path, model)) < loss(model) / 2


@pytest.mark.slow
def test_exp1_s_classifier_reads_the_tuned_model(model, tokenizer, root, tmp_path):
    options = {"fit": root / "fit", "epochs": 8, "rate": 0.01, "batch_size": 1000}
    train_baseline(model, tokenizer, "exp1", tmp_path, **options)
    tuned = with_adapter_of(tmp_path, model)
    probe = CorrectedModel(tuned, tokenizer, bundle=tmp_path)._decoder.selector.scorer

    @torch.no_grad()
    def mass_on_repairing_heads(decoder):
        masses = []
        for example in FitFolder(root / "fit").examples():
            states = decoder(torch.tensor([example.trajectory.context]))[0][0]
            scores = probe.of_states(states[example.trajectory.positions])
            masses += (scores.softmax(1) * example.labels).sum(1).tolist()
        return sum(masses) / len(masses)

    assert mass_on_repairing_heads(tuned.get_decoder()) > mass_on_repairing_heads(model.model)
    with pytest.raises(TcrError, match="other adapters"):
        CorrectedModel(model, tokenizer, bundle=tmp_path)


@pytest.mark.parametrize("kind", ["exp1", "exp3"])
@pytest.mark.slow
def test_an_adapter_trains_in_bfloat16_on_a_float32_fit(model, tokenizer, root, tmp_path, kind):
    halved = copy.deepcopy(model).to(torch.bfloat16)
    train_baseline(halved, tokenizer, kind, tmp_path, **options_of(kind, root))
    tuned = with_adapter_of(tmp_path, halved)
    assert not torch.equal(logits_of(tuned), logits_of(halved))
    if kind == "exp1":
        assert CorrectedModel(tuned, tokenizer, bundle=tmp_path).settings["selector"] == "probe"


@pytest.mark.parametrize(("kind", "stop"), [("lofit", 3), ("lofit", 6), ("exp1", 3), ("exp3", 3)])
@pytest.mark.slow
def test_a_killed_run_ends_the_same_and_leaves_the_model_as_it_was(
    model, tokenizer, root, tmp_path, monkeypatch, kind, stop
):
    model = copy.deepcopy(model).train()
    model.lm_head.requires_grad_(False)

    def condition():
        modules = [(n, type(m), m.training, sorted(vars(m))) for n, m in model.named_modules()]
        hooks = sum(len(module._forward_pre_hooks) for module in model.modules())
        weights = [(weight.requires_grad, weight.grad) for weight in model.parameters()]
        return weights_digest(model), modules, hooks, weights, torch.get_rng_state().tolist()

    before, options, step, taken = (
        condition(),
        options_of(kind, root),
        trainer.Trainer.take_step,
        [],
    )
    whole = train_baseline(model, tokenizer, kind, tmp_path / "whole", **options)

    def dying(*arguments):
        taken.append(1)
        if len(taken) == stop:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "take_step", dying)
    with pytest.raises(KeyboardInterrupt):
        train_baseline(model, tokenizer, kind, tmp_path / "killed", **options)
    assert condition() == before
    assert not (tmp_path / "killed" / "adapter_config.json").exists()
    train_baseline(model, tokenizer, kind, tmp_path / "killed", **options)
    assert len(taken) == 1 + whole["plan"]["steps"] * whole["plan"]["stages"]
    assert condition() == before
    for path in (tmp_path / "whole").glob("*.*"):
        assert path.read_bytes() == (tmp_path / "killed" / path.name).read_bytes()
    with pytest.raises(TcrError, match="other settings"):
        train_baseline(model, tokenizer, kind, tmp_path / "killed", **options | {"epochs": 3})


@pytest.mark.slow
def test_the_printed_commands_load_the_results_in_a_fresh_process(model, tokenizer, root, tmp_path):
    arguments = {}
    for kind in ("lofit", "exp1"):
        options = [f"--{k.replace('_', '-')}={v}" for k, v in options_of(kind, root).items()]
        options += ["--chat", "--system", "Don't guess."] * (kind == "lofit")
        options += ["--model-args", "dtype=float32,device=cpu"]
        result = run(kind, root / "model", "--out", tmp_path / kind, *options)
        assert result.exit_code == 0, result.exception
        assert "tokens to read" in result.stderr
        *words, typed = shlex.split(result.stdout.splitlines()[-1])
        arguments[kind] = dict(pair.split("=") for pair in typed.split(","))
        assert arguments[kind].pop("dtype") == "float32"
        assert "--device cpu --num_fewshot 0" in shlex.join(words)
        assert ({"--apply_chat_template", "Don't guess."} < set(words)) == (kind == "lofit")
    command = [sys.executable, "-c", LOAD, json.dumps([*arguments.values(), TOKENS])]
    loaded = subprocess.run(command, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    logits, text, settings = json.loads(loaded.stdout)
    oracle = with_offsets_of(tmp_path / "lofit", model)
    models = [oracle, oracle, with_adapter_of(tmp_path / "exp1", model)]
    for row, expected in zip(logits, models, strict=True):
        assert torch.allclose(torch.tensor(row), logits_of(expected)[-1], atol=1e-4)
        assert not torch.allclose(torch.tensor(row), logits_of(model)[-1], atol=1e-2)
    prompt = tokenizer.encode("Problem:")
    assert logits_of(oracle, prompt + text[:-1]).argmax(1)[len(prompt) - 1 :].tolist() == text
    fit = FitFolder(root / "fit")
    assert parse_heads(settings["heads"]) == fit.bundle.heads
    assert [settings[name] for name in ("mode", "selector", "tau")] == ["tcr", "probe", fit.tau]


@pytest.mark.slow
def test_a_family_stands_for_the_fit_s_hop_count_else_the_paper_s(root):
    assert BaselineSettings.of("lofit", {"tasks": "objc, parity_nl llc_3"}).tasks == [
        *("objc_30", "parity_nl_50", "llc_3")
    ]
    assert BaselineSettings.of("lofit", {"tasks": ["parity_nl"], "fit": root / "fit"}).tasks == [
        "parity_nl_2"
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("exp2", "Exp2 is the probe"),
        ("lora", "no baseline"),
        ("lofit", "needs problems"),
        ("lofit objc_4", "after --tasks"),
        ("lofit --tasks objk_4", "objk"),
        ("lofit --tasks objc_4 --epochs 0", "epochs=0 must be greater"),
        ("lofit --tasks objc_4 --rate nan", "rate=nan must be"),
        ("lofit --tasks objc_4 --model-args peft=x", "only one adapter"),
        ("lofit --tasks objc_4 --out a,b", "comma"),
        ("lofit --tasks objc_4 --out {root}/fit", "holds other files"),
        ("exp3", "as --fit"),
        ("exp3 --fit {root}/model", "not the folder of a finished"),
        ("exp3 --fit {root}/fit --heads 2", "setting of lofit"),
        ("exp1 --fit {root}/fit --tasks objc", "no training errors of objc"),
        ("exp1 --fit {root}/fit --chat", "has chat=False"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named_before_a_model_loads(root, tmp_path, monkeypatch, words, message):
    monkeypatch.delattr(model_options, "load_plain_model")
    kind, *rest = words.format(root=root).split()
    result = run(kind, "any-model", "--out", tmp_path / "out", *rest)
    assert isinstance(result.exception, TcrError) and message in str(result.exception)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_what_would_give_a_wrong_baseline_is_refused(model, llama, tokenizer, root, tmp_path):
    shutil.copytree(root / "fit", tmp_path / "partial")
    for path in (tmp_path / "partial").glob("work/labels/*-train-*.json"):
        path.unlink()
    fit, out = {"fit": root / "fit"}, tmp_path / "out"
    overflowing = copy.deepcopy(llama)
    overflowing.model.norm.register_full_backward_hook(lambda _, into, __: (into[0] / 0,))
    for message, *arguments, options in [
        ("other weights", llama, tokenizer, "exp3", fit),
        ("other tokens", model, tiny.tiny_tokenizer("spaces"), "exp1", fit),
        ("holds 0 of the fit's", model, tokenizer, "exp3", {"fit": tmp_path / "partial"}),
        ("only one adapter", tiny.with_adapter(copy.deepcopy(llama)), tokenizer, "lofit", LOFIT),
        ("float16", copy.deepcopy(llama).half(), tokenizer, "lofit", LOFIT),
        ("more than the 16", llama, tokenizer, "lofit", LOFIT | {"heads": 17}),
        ("`lr` is not a setting", llama, tokenizer, "lofit", LOFIT | {"lr": 1}),
        ("broke down", overflowing, tokenizer, "lofit", LOFIT),
    ]:
        with pytest.raises(TcrError, match=message):
            train_baseline(*arguments, out, **options)
    assert not (out / "adapter_config.json").exists()
