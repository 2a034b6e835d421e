"""`tcr reproduce`, on tiny models."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.correction.bundles import load_bundle
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.harness.journal import Journal
from lm_eval_tcr.harness.loaded_evaluator import LoadedEvaluator
from lm_eval_tcr.pipelines.costs import Timing
from lm_eval_tcr.pipelines.reproduce import hop_counts
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.work_queue import Piece, split_up
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.runs.cells import Cell, finished_cells
from lm_eval_tcr.runs.reading import read_responses, read_runs
from lm_eval_tcr.runs.reproduction import compute_report
from lm_eval_tcr.storage.reproductions import LAYOUT_FILE, DecodingTime, Layout
from lm_eval_tcr.survival import Share
from tests import tiny
from tests.harness.evaluation import evaluate

SHORT = "--no-sweep --demonstrations 0 --gen-kwargs max_new_tokens=5"
SMALL = f"--tasks moas_3 --problems 3 {SHORT}"


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    # The test with two processes times the model.
    monkeypatch.setattr(Timing, "of_decoding", lambda *_: Timing(tokens=1000, seconds=1))


@pytest.fixture
def reproduce(saved_model, tmp_path):
    def reproduce(options, model=saved_model, out=tmp_path / "out", status=0):
        arguments = ["reproduce", str(model), "--out", str(out), *options.split()]
        done = CliRunner().invoke(build_app(("reproduce",)), arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return reproduce


@pytest.fixture
def bundle(tmp_path):
    """Its vote triggers above 0.9, and the rule that it prefers above 0.2."""
    (tmp_path / "bundle").mkdir()
    scales = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) * 2
    return tiny.bundle_with_scales(tmp_path / "bundle", scales, 0.2)


@pytest.fixture
def decoded(monkeypatch):
    """The keys of the responses that are decoded, as against those taken from a journal."""
    add, keys = Journal.add, []
    monkeypatch.setattr(Journal, "add", lambda *given: (add(*given), keys.append(given[1])))
    return keys


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def stored(out, cell, pattern):
    (path,) = (out / "runs" / cell).glob(pattern)
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else [*map(json.loads, text.splitlines())]


def texts(out, cell):
    return [response.text for response in read_responses(out / "runs" / cell)]


def report_in(out):
    return json.loads((out / "report.json").read_bytes())


@pytest.mark.slow
def test_each_cell_is_what_lm_eval_writes(reproduce, saved_model, bundle, tmp_path):
    out = tmp_path / "out"
    done = reproduce(
        f"--tasks moas_3 --problems 2 --no-sweep --bundle {bundle} --seeds 7 --data-seed 4 "
        "--split validation --chat --system Hi --demonstrations 1 "
        "--gen-kwargs max_new_tokens=6,temperature=0.8"
    )
    vote = "combine=majority,tau=0.9"
    methods = {
        "base": "mode=base",
        "dola": "mode=dola",
        "rr": f"mode=rr,{vote}",
        "sham": f"mode=sham,{vote}",
        "random": f"selector=random,{vote}",
        "tcr": "combine=majority",
        "ours": "mode=tcr",
        "random-gold": f"mode=tcr-gold,selector=random,{vote}",
        "tcr-gold": "mode=tcr-gold,combine=majority",
    }
    assert list(report_in(out)["methods"]) == list(methods)
    for method, arguments in methods.items():
        source = "" if method in ("base", "dola") else f",bundle={bundle}"
        direct = evaluate(
            "tcr-hf",
            ["moas_3"],
            {"num_problems": 2, "split": "validation", "data_seed": 4},
            model_args=f"pretrained={saved_model},{arguments}{source}",
            gen_kwargs="max_gen_toks=6,temperature=0.8,do_sample=true",
            apply_chat_template=True,
            system_instruction="Hi",
            num_fewshot=1,
            torch_random_seed=7,
            bootstrap_iters=0,
        )
        cell = f"{method}/moas_3/7"
        assert stored(out, cell, "results_*")["config"]["tcr"] == json.loads(
            json.dumps(direct["config"]["tcr"])
        )
        assert [(row["prompt_hash"], row["resps"]) for row in stored(out, cell, "samples_*")] == [
            (row["prompt_hash"], row["resps"]) for row in direct["samples"]["moas_3"]
        ]
    base, ours = read_runs([out / "runs" / "base", out / "runs" / "ours"])
    assert "2 of 2 responses ran out of tokens" in " ".join(report_in(out)["notices"])
    assert [line for line in base.notices + ours.notices if "out of tokens" not in line] == [
        "ours: moas_3 had learned scales, which is not the paper's rule."
    ]
    assert all(sample.trace.triggers for sample in ours.tasks["moas_3"].samples)
    assert (ours.tasks["moas_3"].settings["tau"], base.tasks["moas_3"].settings.get("tau")) == (
        0.2,
        None,
    )
    assert done.stderr.index("Roughly") < done.stderr.index("Piece 1")
    assert "ours less dola" in done.stdout and "Plan" not in done.stdout
    assert "THE PAPER" not in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_no_response_is_decoded_twice(reproduce, bundle, decoded, tmp_path, monkeypatch):
    """Not after a kill, nor for more problems, nor for more methods."""
    options, out, add = (
        f"--tasks moas_3 {SHORT} --sampled --batch-size 1",
        tmp_path / "out",
        Journal.add,
    )

    def add_then_die(*arguments):
        add(*arguments)
        if len(decoded) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add", add_then_die)
    reproduce(f"{options} --methods base --problems 3", status=130)
    assert not finished_cells(out)
    reproduce(f"{options} --methods base --problems 3")
    reproduce(f"{options} --methods base --problems 5")
    reproduce(f"{options} --methods tcr --problems 4 --bundle {bundle}")
    assert len(decoded) == 5 + 4
    report = report_in(out)
    assert report["table_2"]["exact_match"]["changes"]["tcr less base"]["moas_3"]["n"] == 4
    # The kill took the time of two responses with it.
    assert [(cell["problems"], cell["responses"]) for cell in report["cells"].values()] == [
        (5, 3),
        (4, 4),
    ]
    whole = tmp_path / "whole"
    reproduce(f"{options} --methods base --problems 5", out=whole)
    assert texts(out, "base/moas_3/0") == texts(whole, "base/moas_3/0")


def test_a_folder_never_mixes_settings(reproduce, bundle, tmp_path):
    reproduce(f"{SMALL} --methods tcr --bundle {bundle} --cell 0")
    with pytest.raises(TcrError, match="data_seed: 0, not 1"):
        reproduce(f"{SMALL} --methods base --data-seed 1")
    with pytest.raises(TcrError, match=r"tau: 0\.9, not 0\.5"):
        reproduce(f"{SMALL} --methods tcr --bundle {bundle} --tau 0.5")
    with pytest.raises(TcrError, match="would fit a new one"):
        reproduce(f"{SMALL} --methods tcr")
    moved = shutil.move(bundle, tmp_path / "moved")
    done = reproduce(f"{SMALL} --methods tcr --bundle {moved} --plan")
    assert "Every cell is finished" in done.stdout


@pytest.mark.slow
def test_cells_from_before_heads_were_skipped_go_on(reproduce, decoded, tmp_path):
    """The first release wrote them as if the bundle named no basic heads."""
    bundle, out = tmp_path / "bundle", tmp_path / "out"
    bundle.mkdir()
    options = f"{SHORT} --bundle {bundle} --tau 0 --methods tcr"
    tiny.bundle_with_scales(bundle, torch.ones(4, 4), 0.2)
    for cell in (0, 1):
        reproduce(f"{options} --tasks moas_2,parity_nl_2 --problems 1 --cell {cell}")
    tiny.bundle_with_scales(bundle, torch.ones(4, 4), 0.2, basic={"parity_nl": "0:3"})
    reproduce(f"{options} --tasks moas_2 --problems 2 --cell 0")
    assert len(decoded) == 3
    options += " --tasks parity_nl_2 --problems 2"
    with pytest.raises(TcrError, match="\nAdd --model-args skip_basic=false to go on"):
        reproduce(options)
    reproduce(f"{options} --model-args skip_basic=false --cell 0")
    assert len(decoded) == 4
    options = options.replace("--methods tcr", "--methods random")
    reproduce(f"{options} --cell 0")
    caveat = "warning: random and tcr were run with different skipped_heads."
    assert compute_report(out).caveats == [caveat]
    with pytest.raises(TcrError, match="\nLeave skip_basic=false out"):
        reproduce(f"{options} --model-args skip_basic=false")


@pytest.mark.slow
def test_the_report_tells_of_methods_that_were_run_otherwise(reproduce, bundle, tmp_path):
    options = f"{SMALL} --bundle {bundle} --protocol qwen3-8b --seeds 0"
    reproduce(f"{options} --methods dola,tcr --model-args votes=1,dola_layers=1 --batch-size 1")
    reproduce(f"{options} --methods base,random")
    report = report_in(tmp_path / "out")
    assert report["methods"]["dola"]["dola_layers"] == [1]
    assert "votes=1" in report["departures"]
    assert report["caveats"] == ["warning: random and tcr were run with different votes."]
    assert report["unlike_batches"] == ["dola", "tcr"]


@pytest.mark.slow
def test_a_job_array_runs_the_listed_cells(reproduce, bundle, tmp_path):
    options, out = f"{SMALL} --methods base,random --seeds 1,2 --bundle {bundle}", tmp_path / "out"
    assert "random: 6 responses in 2 cells" in reproduce(f"{options} --plan").stdout
    assert not out.exists()
    names = reproduce(f"{options} --prepare").stdout.split()
    assert names == ["base/moas_3/0", "random/moas_3/1", "random/moas_3/2"]
    reproduce(f"{options} --cell 2")
    reproduce(f"{options} --cell base/moas_3/0")
    assert list(map(str, finished_cells(out))) == [names[0], names[2]]
    reported = reproduce("--report", model="absent").stderr
    assert "Unfinished: 1 of the last command's 3 cells" in reported
    with pytest.raises(TcrError, match="from 0 to 2"):
        reproduce(f"{options} --cell 3")
    with pytest.raises(TcrError, match="--prepare"):
        reproduce(f"{SHORT} --tasks moas --methods base --cell 0")


_TABLE_2 = "parity_nl_50, mdm_6, llc_6, clf_30, moas_50, objc_30, nums_10"
_QWEN = (0.7, 0.8, 20, 1.05, 151643), "You are Qwen, created by Alibaba Cloud. You are a helpful"
PROTOCOLS = {
    "qwen2.5-7b": ("qwen2", _TABLE_2, *_QWEN, 16.2),
    "phi-3-mini": ("phi3", _TABLE_2, (0.6, 0.9, 50, 1, 32007), "You are a helpful AI", 56.1),
    "llama-3-8b": (
        *("llama", _TABLE_2.replace("objc_30", "objc_40")),
        *((0.6, 0.9, 50, 1, 128009), "Be a helpful assistant.", 82.3),
    ),
    "qwen3-8b": (
        *("qwen3", "parity_nl_50, mdm_8, llc_6, clf_30, moas_50, objc_40, nums_20"),
        *((0.6, 0.95, 20, 1, 151645), None, 68.0),
    ),
    "qwen2.5-14b": (
        *("qwen2", "parity_nl_70, mdm_8, llc_6, clf_30, moas_50, objc_30, nums_20"),
        *(*_QWEN, 45.0),
    ),
}


def thin_model(architecture, layers, heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": heads, "hidden_size": 2 * heads}
    return tiny.tiny_model(architecture, layers, head_dim=2, intermediate_size=4, **shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_papers_protocols(name, reproduce, tokenizer, tmp_path, monkeypatch):
    architecture, tasks, sampling, system, papers_llc = PROTOCOLS[name]
    heads, out = load_bundle(name), tmp_path / "out"
    usual = ReproduceSettings.of({"model": heads.model.name})
    assert (", ".join(usual.tasks), usual.seeds, usual.departures()) == (tasks, [0, 1, 2], [])
    assert usual.fit_options([])["heads"] == len(heads.heads)
    thinking = "{% if enable_thinking is false %}<no thinking>{% endif %}"
    monkeypatch.setattr(tokenizer, "chat_template", tokenizer.chat_template + thinking)
    if name == "qwen2.5-7b":
        model = thin_model(architecture, heads.model.layers, heads.model.heads)
    else:  # The paper's heads need all of its layers, which is slow.
        model = tiny.tiny_model(architecture, 2)
        heads = load_bundle(tiny.bundle_with_scales(tmp_path, torch.ones(2, 4), 0.2, selector=None))
    done = reproduce(
        f"--protocol {name} --bundle {heads.name} --tasks llc --methods tcr --seeds 2 --problems 1 "
        "--no-sweep --demonstrations 0 --gen-kwargs max_new_tokens=2",
        saved(tmp_path / "model", model, tokenizer),
    )
    used = stored(out, "tcr/llc_6/2", "results_*")["config"]["tcr"]
    assert (used["tau"], used["selector"], used["combine"]) == (0.3, "random", "majority")
    assert used["heads"] == "+".join(map(str, heads.heads))
    (generation,) = used["generation"]
    names = ("temperature", "top_p", "top_k", "repetition_penalty")
    assert generation["do_sample"] and tuple(map(generation.get, names)) == sampling[:4]
    assert sampling[4] in generation["eos_token_ids"]
    prompt = stored(out, "tcr/llc_6/2", "samples_*")[0]["arguments"]["gen_args_0"]["arg_0"]
    assert prompt.startswith(f"<s>system: {system}" if system else "<s>user: ")
    assert prompt.endswith("<no thinking>") == (name == "qwen3-8b")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["tcr", "THE", "PAPER", str(papers_llc)] in rows
    assert "EXCEPT FOR demonstrations=0" in done.stdout
    exported = (out / "tables" / "table-2-exact_match_valid.md").read_text(encoding="utf-8")
    assert all(words in exported for words in ("tcr: random", "problems=1", "bundle="))


@pytest.mark.slow
def test_a_protocol_sends_one_user_turn_and_a_folder_keeps_its_layout(reproduce, tmp_path):
    options = "--protocol phi-3-mini --tasks moas_2 --methods base --seeds 0 --problems 1 "
    options += "--no-sweep --demonstrations 1 --gen-kwargs max_new_tokens=1 --cell 0"
    for name, turns in (("", 1), ("--multiturn", 2)):
        out = tmp_path / f"out{turns}"
        reproduce(f"{options} {name}", out=out)
        (row,) = stored(out, "base/moas_2/0", "samples_*")
        prompt = row["arguments"]["gen_args_0"]["arg_0"]
        assert (prompt.count("user: "), prompt.count("assistant: ")) == (turns, turns - 1)
        assert stored(out, "base/moas_2/0", "results_*")["fewshot_as_multiturn"] == (turns == 2)
        style = PromptStyle(True, "You are a helpful AI assistant.", 1, multiturn=turns == 2)
        question = row["doc"]["question"]
        assert style.text(tiny.tiny_tokenizer(), question, get_family("moas")) == prompt
    reproduce(options, out=out)
    assert "multiturn=True" in Layout.read(out / LAYOUT_FILE).departures
    with pytest.raises(TcrError, match="multiturn"):
        reproduce(f"{options} --no-multiturn", out=out)


def test_the_token_budget_reaches_a_fit_that_samples():
    def budget(**options):
        settings = ReproduceSettings.of({"model": "any"} | options)
        return settings.fit_options(["moas_3"]).get("max_new_tokens")

    given = {"gen_kwargs": {"max_new_tokens": 9000}}
    assert budget(**given) is budget(protocol="qwen3-8b") is None
    assert budget(**given, fit_args={"source": "sampled"}) == 9000
    assert budget(**given, protocol="qwen3-8b") == 9000
    thinking = ReproduceSettings.of({"model": "any", "protocol": "r1-qwen-7b"})
    assert thinking.gen_kwargs["max_gen_toks"] > 4 * 1819


def test_logs_that_were_not_saved_cost_no_response(reproduce, decoded, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lm_eval.loggers.EvaluationTracker.save_results_samples", lambda *_: None)
        with pytest.raises(TcrError, match="responses are kept"):
            reproduce(f"{SMALL} --methods base --cell 0")
    assert not finished_cells(tmp_path / "out")
    reproduce(f"{SMALL} --methods base --cell 0")
    assert len(texts(tmp_path / "out", "base/moas_3/0")) == len(decoded) == 3


@pytest.mark.slow
def test_the_papers_plan_shows_the_size_of_its_fit(reproduce, tmp_path):
    options = "--protocol qwen2.5-7b --tasks llc,mdm --problems 2 --model-args max_length=9999"
    plan = reproduce(f"{options} --plan").stdout
    assert "20,000 sampled problems in each of parity_nl, mdm, llc, clf, moas; the exact" in plan
    assert "for Table 4: llc_10\n" in plan
    assert "for Figure 8: mdm_2, mdm_3, mdm_4, mdm_5, mdm_6\n" in plan
    assert "tcr-gold: 36 responses in 18 cells" in plan
    assert "30 min: fit a bundle" in reproduce(f"{options} --plan --budget 30").stdout
    reproduce(f"{options} --methods dola --gen-kwargs max_new_tokens=2 --cell 0")
    (used,) = stored(tmp_path / "out", "dola/llc_6/0", "results_*")["config"]["tcr"]["generation"]
    assert (used["repetition_penalty"], used["temperature"]) == (1.2, 0.7)


@pytest.mark.slow
def test_the_reasoning_model_has_one_head_for_each_task(reproduce, tokenizer, tmp_path):
    model = saved(tmp_path / "model", thin_model("qwen2", 5, 10), tokenizer)
    done = reproduce(f"--protocol r1-qwen-7b --problems 1 --seeds 0 {SHORT}", model)
    records = finished_cells(tmp_path / "out")
    assert {cell.method for cell in records} == {"base", "tcr"}
    assert {
        cell.task: (record.settings["heads"], record.settings["tau"])
        for cell, record in records.items()
        if cell.method == "tcr"
    } == {"parity_nl_50": ("0:7", 0.4), "moas_50": ("0:6", 0.4), "objc_30": ("4:8", 0.4)}
    arguments = stored(tmp_path / "out", "tcr/objc_30/0", "results_*")["config"]["model_args"]
    assert arguments["think_end_token"] == "</think>"
    rows = [line.split()[3:] for line in done.stdout.splitlines() if "tcr     THE PAPER" in line]
    assert rows == [["66.9", "44.1", "31.7", "47.6"], ["1365.3", "1454.3", "1688.5"]]
    assert "66.9" in (tmp_path / "out" / "tables" / "table-2-exact_match.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("percent", "tried", "chosen"),
    [
        (lambda hops: 100 - 4 * hops, [5, 12], 12),
        (lambda hops: 70, [5], 5),
        (lambda hops: 20 if hops == 3 else 0, [5, 4, 3], 3),
        (lambda hops: 90 if hops < 11 else 50 if hops == 11 else 0, [5, 12, 8, 9, 10, 11], 11),
        (lambda hops: 90 if hops < 6 else 10, [5, 12, 9, 7, 6], None),
        (lambda hops: 0, [5, 4, 3, 2], None),
        (lambda hops: 100, [5, 12, 16], None),
    ],
)
def test_the_hop_search(percent, tried, chosen):
    shares = []
    while hops := hop_counts.next_trial(5, range(2, 20).__contains__, shares):
        shares.append(Share(hops, percent(hops) / 100, 20))
    assert ([share.hops for share in shares], hop_counts.in_range(shares)) == (tried, chosen)


@pytest.mark.parametrize(
    ("percents", "following", "chosen"),
    [
        ({5: 80, 6: 76, 8: 68}, None, 8),
        ({5: 90, 6: 90, 8: 90, 12: 0, 10: 90}, 11, None),
        ({5: 100, 6: 100, 8: 100, 12: 100, 16: 100}, None, None),
        ({5: 0, 4: 0, 3: 0, 2: 0}, None, None),
    ],
)
def test_the_first_releases_trials_lead_where_they_led(percents, following, chosen):
    shares = [Share(hops, percent / 100, 25) for hops, percent in percents.items()]
    assert hop_counts.next_trial(5, range(2, 20).__contains__, shares) == following
    assert hop_counts.in_range(shares) == chosen


@pytest.mark.slow
def test_hop_counts_come_from_validation_problems(reproduce, tmp_path, monkeypatch):
    decode, splits = LoadedEvaluator.decode, {}

    def good_at_short_sums(self, request, problems):
        splits.setdefault(request.metadata["split"], []).append(request.task)
        if request.metadata["split"] == "test":
            return decode(self, request, problems)
        share = {"moas_2": 1, "moas_3": 1, "moas_4": 0.5}.get(request.task, 0)
        return {"chain_correct,none": share}, DecodingTime.total([])

    options = "--methods base --problems 1 --trial-problems 2 --demonstrations 0"
    options += " --gen-kwargs max_new_tokens=2"
    done = reproduce(f"{options} --tasks llc", status=1)
    assert "No hop count has 20% to 70%" in done.stdout and "llc_2 0 of 2" in done.stdout
    assert "ran out of tokens counted as wrong (llc_2 1 of 2)" in done.stdout
    monkeypatch.setattr(LoadedEvaluator, "decode", good_at_short_sums)
    done = reproduce(f"{options} --tasks moas,llc")
    assert splits == {
        "validation": ["moas_2", "moas_4"],
        "test": ["moas_4", "moas_2", "moas_6", "moas_8"],
    }
    assert "llc: no hop count in range" in done.stdout
    assert (tmp_path / "out" / "tables" / "figure-8-chain_correct.png").exists()


@pytest.mark.slow
def test_it_fits_and_trains_what_is_missing(reproduce, model, tokenizer, tmp_path, monkeypatch):
    folder, out, words = (
        saved(tmp_path / "coin", model, tokenizer),
        tmp_path / "out",
        tmp_path / "w",
    )
    words.write_text('{"question": "What is 1 + 1?", "answer": "#### 2"}\n', encoding="utf-8")
    options = f"--tasks parity_nl_2 --problems 2 {SHORT} --fit-args problems=16,heads=3,scales=0"
    reproduce(
        f"{options} --tau 0.7 --methods tcr --baselines --baseline-args problems=2,epochs=1 "
        f"--big-gsm-file {words}",
        folder,
    )
    # After the adapters, the weights must be those that the folder was claimed with.
    reproduce(f"{options} --methods base --big-gsm-file {words}", folder)
    report = report_in(out)
    assert list(report["methods"]) == ["base", "tcr", "lofit", "exp1", "exp3"]
    assert report["methods"]["exp1"]["tau"] == 0.7
    assert report["methods"]["lofit"]["trained_on"] == "parity_nl_2"
    for other in ("--fit-args problems=17", "--methods lofit --baseline-args epochs=2"):
        with pytest.raises(TcrError, match="was trained with"):
            reproduce(f"--tasks parity_nl_2 {SHORT} {other}", folder)
    fit = json.loads((out / "fit" / "fit.json").read_bytes())
    assert report["table_1"] == {"probe": fit["selectors"]["probe"]["hit_at_1"]}
    assert report["big_gsm"]["changes"]["tcr less base"]["big_gsm"]["n"] == 1
    for kind in ("lofit", "exp1", "exp3"):
        config = stored(out, f"{kind}/parity_nl_2/0", "results_*")["config"]
        direct = evaluate(
            "tcr-hf",
            [{"task": "parity_nl_2", "num_fewshot": 0}],
            {"num_problems": 1},
            model_args=config["model_args"] | {"trace": None},
            gen_kwargs="max_new_tokens=5",
        )
        # The hash covers the weights, with the adapter's.
        assert direct["config"]["tcr"]["run"] == config["tcr"]["run"]
    shutil.copytree(out / "fit", tmp_path / "shipped" / "coin")
    monkeypatch.setattr("lm_eval_tcr.correction.bundles.SHIPPED", tmp_path / "shipped")
    options = f"--tasks parity_nl_2 --problems 1 {SHORT} --methods tcr"
    assert "fit a bundle" not in reproduce(f"{options} --plan", folder, tmp_path / "new").stdout
    reproduce(f"{options} --cell 0", folder, tmp_path / "new")
    used = stored(tmp_path / "new", "tcr/parity_nl_2/0", "results_*")["config"]["tcr"]
    assert (used["bundle"], used["selector"]) == ("coin", "probe")


def test_pieces_let_two_processes_end_together():
    costs = {"base": 1.0, "tcr": 3.0, "ours": 2.0}
    whole = [Piece(Cell(name, "t", 0), range(200), cost) for name, cost in costs.items()]
    pieces, busy = split_up(whole, 2), [0.0, 0.0]
    for name in costs:
        parts = [piece.problems for piece in pieces if piece.cell.method == name]
        assert [index for problems in parts for index in problems] == list(range(200))
    for piece in pieces:
        busy[busy.index(min(busy))] += piece.seconds
    assert max(busy) < 1.05 * sum(busy) / 2 and len(pieces) < 12
    assert split_up(whole, 1) == whole


@pytest.mark.slow
def test_two_processes_write_what_one_does(reproduce, saved_model, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--tasks moas_3 --problems 48 --methods base --sampled {SHORT}"
    command = [sys.executable, "-m", "lm_eval_tcr", "reproduce", saved_model, *options.split()]
    # What `accelerate launch` sets. It would be a third process that imports torch.
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    launch |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}

    def run_process(rank):
        return subprocess.run(
            [*command, "--out", tmp_path / "two"],
            env=os.environ | launch | {"RANK": rank, "LOCAL_RANK": rank},
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_process, ("0", "1"))
    stderr = first.stderr + second.stderr
    assert (first.returncode, second.returncode) == (0, 0), stderr
    assert (first.stdout.count("Table 2"), second.stdout.count("Table 2")) == (1, 0)
    assert stderr.count("Piece ") == 3
    assert report_in(tmp_path / "two")["cells"]["base/moas_3/0"]["responses"] == 48
    reproduce(f"{options} --cell 0")
    assert texts(tmp_path / "two", "base/moas_3/0") == texts(tmp_path / "out", "base/moas_3/0")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--methods base,best", "'best' is unknown"),
        ("--seeds 1,x", "seeds.1='x'"),
        ("--split train", "'test' or 'validation'"),
        ("--problems 0", "problems=0"),
        ("--batch-size many", "batch_size='many'"),
        ("--tasks objc_0", "objc takes 1 to"),
        ("--protocol gpt", "qwen2.5-7b"),
        ("--model-args mode=tcr", "sets mode for each cell"),
        ("--greedy --gen-kwargs temperature=0.5", "disagree"),
        ("--big-gsm --split validation", "only test problems"),
        ("--big-gsm --guided", "no template"),
        ("--big-gsm-file absent.jsonl", "cannot read"),
        ("--bundle absent", "bundle=absent"),
        ("--bundle qwen3-8b --budget 5", "nothing is fitted"),
        ("--fit-args selecter=probe", "not a setting of a fit"),
        ("--baselines --baseline-args epochs=0", "epochs=0"),
        ("--protocol r1-qwen-7b --tasks llc", "only for parity_nl"),
        ("--plan --cell 1", "only one"),
        ("--report", "holds no reproduction"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(options, cause, reproduce):
    with pytest.raises(TcrError, match=cause):
        reproduce(options, model="absent")
