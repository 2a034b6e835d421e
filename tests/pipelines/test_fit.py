import copy
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from lm_eval_tcr import CorrectedModel, Fit, NothingToFitError, TcrError
from lm_eval_tcr.analysis.scans import Scan
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.family import split_of
from lm_eval_tcr.runtime.gates import parse_heads
from lm_eval_tcr.storage.sites import Site, Trajectory
from lm_eval_tcr.training.measures import hit_rates
from lm_eval_tcr.training.selectors import TrainableLoraSelector
from tests import oracles, tiny

SETTINGS = {"tasks": "parity_nl_2", "demonstrations": 0, "problems": 16, "heads": 3, "focus": 0}
PROBLEMS = get_family("parity_nl").problems(2, 3, "validation", seed=5)
OPTIONS = [f"--{name}={value}" for name, value in SETTINGS.items()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model, tokenizer):
    """The model, a backbone with another tokenizer, and a bundle with both selectors."""
    root = tmp_path_factory.mktemp("fit")
    parts = {
        "model": (model, tokenizer),
        "backbone": (tiny.tiny_model("llama", 2, seed=1), tiny.tiny_tokenizer("spaces")),
    }
    for name, both in parts.items():
        for part in both:
            part.save_pretrained(root / name)
    both = {"selector": "probe+lora", "backbone": root / "backbone"}
    Fit(model, tokenizer, root / "bundle", **SETTINGS, **both).calibrate()
    return root


def report_in(bundle):
    return json.loads((bundle / "fit.json").read_bytes())


def outcome(bundle):
    report = report_in(bundle)
    return report["heads"], report["sites"], report["labels"]


@pytest.mark.slow
def test_labels_equal_plain_knockouts_and_no_test_problem_is_seen(model, folder):
    work, checked = StageRunner(folder / "bundle", "fit"), 0
    heads = parse_heads(report_in(folder / "bundle")["heads"])
    for path in sorted((work.path / "labels").glob("*.json")):
        trajectories = work.read(f"labels/{path.stem}", list[Trajectory])
        assert {split_of(trajectory.question) for trajectory in trajectories} <= {
            "train",
            "validation",
        }
        texts = [p.prompt + p.tokens[: site.index] for p in trajectories for site in p.sites]
        votes = work.read_tensors(f"labels/{path.stem}")["votes"]
        for text, row in list(zip(texts, votes, strict=True))[::9]:
            for head, vote in zip(heads, row, strict=True):
                with oracles.columns_zeroed(model, head):
                    assert oracles.next_logits(model, text).argmax() == vote
                checked += 1
    assert checked > 20


@pytest.mark.parametrize("kind", ["probe", "lora"])
@pytest.mark.slow
def test_decoding_asks_the_heads_that_a_fresh_reading_would(model, tokenizer, folder, kind):
    corrected = CorrectedModel(
        model, tokenizer, bundle=folder / "bundle", selector=kind, tau=0.5, votes=8
    )
    scorer, heads = corrected._decoder.selector.scorer, corrected.settings["heads"].split("+")
    orders = set()
    for problem, response in zip(
        PROBLEMS, corrected.generate(PROBLEMS, demonstrations=0, max_new_tokens=12), strict=True
    ):
        prompt = tokenizer.encode(f"Problem:\n{problem.question}\n\nAnswer:\n")
        pieces = [tokenizer.decode([t], skip_special_tokens=True) for t in response.tokens]
        for trigger in response.triggers:
            with torch.no_grad():
                if kind == "probe":
                    text = torch.tensor([prompt + response.tokens[: trigger.position]])
                    scores = scorer.of_states(model.model(text).last_hidden_state[0, -1])
                else:
                    tokens, _ = scorer._selector.tokens(
                        problem.question, pieces[: trigger.position]
                    )
                    scores = scorer._selector.module(input_ids=torch.tensor([tokens])).logits[0]
            assert trigger.heads == [heads[i] for i in scores.argsort(descending=True)]
            orders.add(tuple(trigger.heads))
    assert len(orders) > 1


@pytest.mark.slow
def test_a_reloaded_lora_selector_scores_as_the_trained_one_did(model, tokenizer, folder):
    fit = Fit(model, tokenizer, folder / "bundle", **SETTINGS)
    torch.manual_seed(99)
    scorer = CorrectedModel(
        model, tokenizer, bundle=folder / "bundle", selector="lora"
    )._decoder.selector.scorer
    score = partial(TrainableLoraSelector.site_scores, scorer._selector)
    examples = fit._selectors._repairable("check")
    hits = hit_rates(replace(example, scores=score(example).detach()) for example in examples)
    trained = report_in(folder / "bundle")["selectors"]["lora"]
    expected = trained["hit_at_1"]["in_distribution"]["sampled"]["value"]
    assert hits.sampled.value == pytest.approx(expected)
    assert trained["curve"][-1]["epoch"] == 3
    assert any(t.any() for name, t in scorer._selector.weights().items() if "lora_B" in name)


@pytest.mark.slow
def test_who_may_use_a_bundle(model, tokenizer, folder, caplog):
    bundle = folder / "bundle"
    settings = CorrectedModel(copy.deepcopy(model).bfloat16(), tokenizer, bundle=bundle).settings
    tau = report_in(bundle)["selectors"]["probe"]["tau"]
    assert (settings["selector"], settings["tau"]) == ("probe", tau)
    others = {
        "weights": tiny.tiny_model("llama", 2, tie_word_embeddings=False),
        "adapters": tiny.with_adapter(copy.deepcopy(model)),
    }
    for fault, other in others.items():
        with pytest.raises(TcrError, match=f"has other {fault}. Pass transfer=true"):
            CorrectedModel(other, tokenizer, bundle=bundle)
        assert CorrectedModel(other, tokenizer, bundle=bundle, transfer=True).settings["transfer"]
    assert (
        CorrectedModel(model, tokenizer, bundle=bundle, heads="0:0").settings["selector"]
        == "random"
    )
    with pytest.raises(TcrError, match="selector=probe needs a bundle"):
        CorrectedModel(model, tokenizer, heads="0:0", selector="probe")
    corrected = CorrectedModel(model, tokenizer, bundle=bundle)
    for demonstrations, warns in ((0, False), (1, True)):
        corrected.generate(PROBLEMS[0], demonstrations=demonstrations, max_new_tokens=1)
        assert ("another prompt format" in caplog.text) == warns


@pytest.mark.slow
def test_a_changed_file_is_named(model, tokenizer, folder, tmp_path):
    shutil.copytree(folder / "bundle", tmp_path / "copy")
    (tmp_path / "copy" / "probe.safetensors").write_bytes(b"cut")
    with pytest.raises(TcrError, match=r"damaged: probe\.safetensors"):
        CorrectedModel(model, tokenizer, bundle=tmp_path / "copy")


@pytest.mark.slow
def test_an_interrupted_fit_resumes_and_refuses_other_settings(
    model, tokenizer, folder, tmp_path, monkeypatch, caplog
):
    write, written = StageRunner.write, []

    def interrupted(work, name, data):
        write(work, name, data)
        written.append(name)
        if name.startswith(("sites", "labels")) or name in ("scans/parity_nl/0-0", "cover"):
            raise KeyboardInterrupt

    monkeypatch.setattr(StageRunner, "write", interrupted)
    while not (tmp_path / "bundle.json").exists():
        try:
            Fit(model, tokenizer, tmp_path, **SETTINGS).calibrate()
        except KeyboardInterrupt:
            assert len(written) == len(set(written))
    assert "Resuming" in caplog.text
    assert outcome(tmp_path) == outcome(folder / "bundle")
    with pytest.raises(TcrError, match="heads: 3, not 4"):
        Fit(model, tokenizer, tmp_path, **SETTINGS | {"heads": 4})
    with pytest.raises(TcrError, match="weights: "):
        Fit(tiny.tiny_model("llama", 2), tokenizer, tmp_path, **SETTINGS)
    with pytest.raises(TcrError, match="other files"):
        Fit(model, tokenizer, folder / "model", **SETTINGS)


def test_a_fit_belongs_to_one_config_and_one_prompt(model, tokenizer, tmp_path):
    settings = SETTINGS | {"chat": True, "demonstrations": 1}
    Fit(model, tokenizer, tmp_path, **settings, multiturn=False)
    with pytest.raises(TcrError, match="multiturn: False"):
        Fit(model, tokenizer, tmp_path, **settings)
    other = copy.deepcopy(model)
    other.config.use_cache, other.config.name_or_path = False, "moved"
    Fit(other, tokenizer, tmp_path, **settings, multiturn=False)
    other.config.rms_norm_eps = 0.5
    with pytest.raises(TcrError, match="config's rms_norm_eps"):
        Fit(other, tokenizer, tmp_path, **settings, multiturn=False)


@pytest.mark.parametrize(("family", "warns"), [("llama3", True), ("qwen", True), ("phi3", False)])
def test_an_older_folder_resumes_and_says_if_its_sites_may_be_off(family, warns, tmp_path, caplog):
    model = tiny.tiny_model("llama", 1, vocab_size=tiny.FAMILY_VOCABULARY)
    work = StageRunner(tmp_path, "fit")
    Fit(model, tiny.family_tokenizer(family), tmp_path, **SETTINGS)
    assert "misplaced" not in caplog.text
    work.write(
        "fit", {name: value for name, value in work.read("fit", dict).items() if name != "config"}
    )
    Fit(model, tiny.family_tokenizer(family), tmp_path, **SETTINGS)
    assert ("misplaced" in caplog.text) == warns


@pytest.mark.slow
def test_responses_that_run_out_of_tokens_are_counted_apart(llama, tokenizer, tmp_path, caplog):
    settings = SETTINGS | {"gen_kwargs": {"top_k": 1}, "source": "both", "max_new_tokens": 1}
    sites = Fit(llama, tokenizer, tmp_path, **settings).collect()["parity_nl"]
    assert sites["out_of_tokens"] == {"count": 24, "of": 24}
    assert "24 of 24 in parity_nl" in caplog.text and "--max-new-tokens" in caplog.text
    with pytest.raises(TcrError, match="--source sampled"):
        FitSettings.of({"max_new_tokens": 9})


@pytest.mark.slow
def test_two_processes_find_the_same_heads_and_labels(folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    )
    fit = [
        "-m",
        "lm_eval_tcr",
        "fit",
        str(folder / "model"),
        "--out",
        str(tmp_path / "out"),
        *OPTIONS,
    ]
    done = subprocess.run(
        [sys.executable, *launch.split(), *fit],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("random guessing") == 1
    assert outcome(tmp_path / "out") == outcome(folder / "bundle")


@pytest.mark.slow
def test_sampled_responses_and_an_existing_run(model, tokenizer, tmp_path):
    sampled = SETTINGS | {"problems": 4, "source": "sampled", "gen_kwargs": {"temperature": 0.3}}
    with pytest.raises(NothingToFitError, match="kept to the template"):
        Fit(model, tokenizer, tmp_path / "sampled", **sampled).collect()
    rows = {
        split: [
            json.dumps(p.row() | {"response": p.solution.replace("Start with ", "Start with 1")})
            for p in get_family("moas").problems(2, 6, split)
        ]
        for split in ("test", "train")
    }
    run = tmp_path / "run.jsonl"
    run.write_text("\n".join(rows["test"]), encoding="utf-8")
    with pytest.raises(TcrError, match="split=train"):
        FitSettings.of({"run": run})
    run.write_text("\n".join(rows["test"] + rows["train"]), encoding="utf-8")
    assert FitSettings.of({"tasks": "moas", "run": run}).hops == {"moas": [2]}
    with pytest.raises(TcrError, match="no training response for objc"):
        FitSettings.of({"tasks": "moas,objc", "run": run})
    sites = Fit(model, tokenizer, tmp_path / "run", run=run, demonstrations=0, problems=2).collect()
    assert (sites["moas"]["texts"], sites["moas"]["key_types"]) == ({"sampled": 6}, [1])


@pytest.mark.slow
def test_findings_in_place_of_an_empty_bundle(model, tokenizer, folder, tmp_path, monkeypatch):
    intact = Scan.outcome
    monkeypatch.setattr(Scan, "outcome", lambda scan, head: intact(scan, None))
    with pytest.raises(NothingToFitError, match="repaired none"):
        Fit(model, tokenizer, tmp_path / "stubborn", **SETTINGS).calibrate()
    monkeypatch.setattr(Site, "wrong", False)
    command = ["fit", str(folder / "model"), "--out", str(tmp_path / "perfect"), *OPTIONS]
    result = CliRunner().invoke(build_app(), command)
    assert (result.exit_code, "nothing to correct" in result.stdout) == (1, True)
    assert not list(tmp_path.glob("*/bundle.json"))
