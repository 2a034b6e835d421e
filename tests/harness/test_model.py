"""`tcr-hf` as lm-eval uses it."""

import json

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from lm_eval_tcr import TcrError
from lm_eval_tcr.harness import loading
from lm_eval_tcr.harness.model import TcrLM
from tests import tiny
from tests.decoding.puppet import script  # noqa: F401
from tests.harness.evaluation import evaluate, write_foreign_task

SHORT = {"limit": 3, "gen_kwargs": "max_new_tokens=12", "bootstrap_iters": 0}
PROMPTS = ["Alan got 3 pears.", "<s>The coin starts heads up. Then", "1 + 2 ="]


def run(saved_model, arguments="", tasks=("moas_2",), **more):
    model_args = f"pretrained={saved_model},heads=0:1+2:3+3:0,selector=ranked,{arguments}"
    return evaluate("tcr-hf", list(tasks), model_args=model_args, **SHORT | more)


def requests(prompts=PROMPTS, **settings):
    settings = {"max_gen_toks": 30, "until": ["ing", "e "]} | settings
    return [
        Instance("generate_until", {}, (p, settings), 0, ("t", i, 1)) for i, p in enumerate(prompts)
    ]


def texts(results, task="moas_2"):
    return [sample["resps"][0] for sample in results["samples"][task]]


@pytest.mark.slow
def test_greedy_base_equals_hf(any_model, tokenizer):
    any_model.generation_config.update(repetition_penalty=1.2, eos_token_id=[1, 181])
    ours = TcrLM(any_model, tokenizer=tokenizer, mode="base", batch_size="auto")
    expected = HFLM(any_model, tokenizer=tokenizer).generate_until(requests())
    assert ours.generate_until(requests()) == expected
    assert any(expected)


def test_an_adapter_loads_by_its_path_and_needs_heads_of_its_own(saved_model, tmp_path):
    tiny.with_adapter(tiny.tiny_model("llama")).save_pretrained(tmp_path)
    arguments = {"pretrained": saved_model, "peft": str(tmp_path), "device": "cpu"}
    expected = HFLM(**arguments).generate_until(requests())
    assert TcrLM(mode="base", **arguments).generate_until(requests()) == expected
    assert TcrLM(saved_model, mode="base").generate_until(requests()) != expected


def test_results_and_trace_record_settings_and_counts(saved_model, tmp_path):
    trace = tmp_path / "new" / "trace.jsonl"
    results = run(saved_model, f"trace={trace},tau=1.5", batch_size=2, torch_random_seed=5)
    rows = [json.loads(line) for line in trace.read_text(encoding="utf-8").splitlines()]
    triggers = [trigger for row in rows for trigger in row["triggers"]]
    tcr = json.loads(json.dumps(results["config"]["tcr"]))
    assert [[row["text"]] for row in rows] == texts(results)
    assert [row["id"] for row in rows] == [f"moas_2/test/0/{n}" for n in range(3)]
    assert tcr["tokens"] == sum(len(row["tokens"]) for row in rows) == 36
    assert 0 < tcr["changed"] == sum(t["before_id"] != t["after_id"] for t in triggers)
    assert tcr["changed"] < tcr["triggers"] == len(triggers)
    assert all(t["entropy"] > 1.5 and t["heads"] == ["0:1", "2:3", "3:0"] for t in triggers)
    assert [tcr[name] for name in ("mode", "tau", "seed", "guided")] == ["tcr", 1.5, 5, False]
    assert [settings["do_sample"] for settings in tcr["generation"]] == [False]


@pytest.mark.slow
def test_repeats_and_seeds_give_other_samples_and_batches_do_not(saved_model):
    sampled = {"gen_kwargs": "max_new_tokens=12,temperature=3"}
    tasks = [{"task": "moas_2", "repeats": 3}]
    first = texts(run(saved_model, "tau=3", tasks, **sampled))
    assert all(len(set(repeats)) == 3 for repeats in first)
    assert texts(run(saved_model, "tau=3", tasks, batch_size=4, **sampled)) == first
    assert texts(run(saved_model, "tau=3", tasks, torch_random_seed=1, **sampled)) != first


@pytest.mark.slow
def test_a_users_parts_work_by_name_and_as_objects(saved_model):
    from examples.mean_ablation import MeanAblation

    named = run(saved_model, "corrector=examples.mean_ablation:MeanAblation")
    given = {"pretrained": saved_model, "heads": "0:1+2:3+3:0", "selector": "ranked"}
    passed = evaluate(
        "tcr-hf", ["moas_2"], model_args=given | {"corrector": MeanAblation()}, **SHORT
    )
    assert texts(named) == texts(passed) != texts(run(saved_model))
    assert named["config"]["tcr"]["corrector"] == "examples.mean_ablation:MeanAblation"


def test_guided_and_gold_run_on_our_tasks_and_refuse_others(saved_model, tmp_path):
    results = run(saved_model, "mode=tcr-gold,guided=true", gen_kwargs="max_new_tokens=60")
    assert all(text.startswith("Certainly! Let us solve") for (text,) in texts(results))
    write_foreign_task(tmp_path, "greeting")
    for arguments in ("mode=tcr-gold", "guided=true"):
        with pytest.raises(TcrError, match="solution template"):
            run(saved_model, arguments, ["greeting"], include_path=str(tmp_path))


@pytest.mark.parametrize("as_id", [False, True])
def test_thinking_is_traced_but_not_scored_or_stopped(llama, tokenizer, script, tmp_path, as_id):  # noqa: F811
    end = tokenizer.convert_tokens_to_ids("%") if as_id else "%"
    trace = tmp_path / "trace.jsonl"
    lm = TcrLM(llama, tokenizer=tokenizer, mode="sham", tau=0, think_end_token=end, trace=trace)
    script("Well; so% It is 4; bye", prompt_end="Go:")
    assert lm.generate_until(requests(["Go:"], until=[";"])) == ["It is 4"]
    row = json.loads(trace.read_text(encoding="utf-8"))
    assert (row["text"], row["triggers"][0]["position"]) == ("Well; so% It is 4;", 0)


def test_log_likelihoods_pass_through_with_a_notice(llama, tokenizer, caplog):
    asked = [Instance("loglikelihood", {}, ("Alan got", " 3 pears"), 0)]
    expected = HFLM(llama, tokenizer=tokenizer).loglikelihood(asked)
    assert TcrLM(llama, tokenizer=tokenizer, heads="0:1").loglikelihood(asked) == expected
    assert "not corrected" in caplog.text


def test_use_cache_serves_the_same_settings_and_refuses_others(saved_model, tmp_path):
    cache, trace = {"use_cache": str(tmp_path / "cache")}, tmp_path / "trace.jsonl"
    first = run(saved_model, f"trace={trace}", limit=2, **cache)
    more = run(saved_model, f"trace={trace}", **cache)
    assert (texts(more)[:2], more["config"]["tcr"]["responses"]) == (texts(first), 1)
    assert len(trace.read_text(encoding="utf-8").splitlines()) == 3
    with pytest.raises(TcrError, match=r"use_cache.*other settings \(mode"):
        run(saved_model, "mode=base", **cache)
    foreign = {"use_cache": str(tmp_path / "hf")}
    evaluate(
        "hf", ["moas_2"], model_args=f"pretrained={saved_model}", device="cpu", **SHORT | foreign
    )
    with pytest.raises(TcrError, match=r"use_cache.*other than tcr-hf"):
        run(saved_model, **foreign)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "best"}, "mode='best' must be 'base', "),
        ({"tua": 0.2}, "`tua` is not a model argument. Did you mean `tau`"),
        ({"head": "0:1"}, "Did you mean `heads`"),
        ({"temprature": 0.7}, "`temperature` is a generation setting"),
        ({"top_p": 2}, "`top_p` is a generation setting"),
        ({"dtpye": "float32"}, "Did you mean `dtype`"),
        ({"pef": "adapter"}, "Did you mean `peft`"),
        ({"load_in_8bit": True}, "saved quantised"),
        ({"selector": "probe", "heads": "0:1"}, "needs a bundle from"),
        ({"triggers": 3}, "`triggers` is not a model argument"),
        ({"banana": 1}, "`banana` is not a model argument"),
        ({"heads": "4:0"}, "layers 0 to 3"),
        ({"heads": "0:4"}, "heads 0 to 3"),
        ({"heads": 0.1}, "layer:head"),
        ({"heads": None}, "tcr fit"),
        ({"bundle": "qwen3-8b"}, "36 layers"),
        ({"tau": "low"}, "tau"),
        ({"votes": 0}, "votes"),
        ({"guided": "maybe"}, "guided='maybe' must be a valid boolean"),
        ({"mode": "dola", "dola_layers": "2+9"}, "layers from 0 to 3"),
        ({"dola_layers": "low"}, "mode=dola"),
        ({"device": "cuda:99"}, "doesn't exist"),
        ({"trace": "."}, "folder"),
        ({"branch_memory": "lots"}, "2GiB"),
        ({"taw": 0.5}, "Did you mean `tau`"),
        ({"dtyp": "float32"}, "Did you mean `dtype`"),
        ({"dtype": "float17"}, "dtype=float17 is unknown"),
        ({"dtype": "int8"}, "dtype=int8 is unknown"),
        ({"softmax_dtype": "fp32"}, "softmax_dtype=fp32 is unknown"),
        ({"batch_size": "0"}, "from 1 up"),
        ({"enable_thinking": True}, "think_end_token"),
    ],
)
def test_bad_arguments_are_refused_before_the_weights_are_read(
    saved_model, monkeypatch, arguments, message
):
    def read(*_, **__):
        raise AssertionError("the weights were read")

    monkeypatch.setattr("transformers.PreTrainedModel._load_pretrained_model", read)
    with pytest.raises(TcrError, match=message):
        TcrLM(saved_model, **{"heads": "0:1"} | arguments)


def test_a_prompt_that_does_not_fit_is_refused(saved_model):
    with pytest.raises(TcrError, match=r"moas_2 .* context of 100 tokens"):
        run(saved_model, "max_length=100")


@pytest.mark.slow
def test_an_unset_dtype_is_float32_on_a_slow_cpu(tmp_path, tokenizer, monkeypatch, caplog):
    tiny.tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    load = {"pretrained": str(tmp_path), "heads": "0:1", "device": "cpu", "batch_size": 2}
    monkeypatch.setattr(loading, "has_fast_bfloat16", lambda: False)
    assert TcrLM(**load).model.dtype == torch.float32
    assert "loaded in float32" in caplog.text
    narrow = TcrLM(**load, dtype="auto")
    assert narrow.model.dtype == torch.bfloat16
    long = requests([PROMPTS[0] * 9 + end for end in "ab"])
    assert any(narrow.generate_until(long))
    assert any(TcrLM(**load, mixed_precision_dtype="bfloat16").generate_until(long))
    monkeypatch.setattr(loading, "has_fast_bfloat16", lambda: True)
    assert TcrLM(**load).model.dtype == torch.bfloat16


def test_one_object_serves_evaluations_with_other_seeds_and_weights(llama, tokenizer, tmp_path):
    lm = TcrLM(llama, tokenizer=tokenizer, mode="base")
    sampled = SHORT | {"gen_kwargs": "max_new_tokens=12,temperature=3"}
    runs = [evaluate(lm, ["moas_2"], torch_random_seed=seed, **sampled) for seed in (1, 2)]
    assert texts(runs[0]) != texts(runs[1])
    recorded = [results["config"]["tcr"] for results in runs]
    assert [(tcr["seed"], tcr["responses"]) for tcr in recorded] == [(1, 3), (2, 3)]
    evaluate(lm, ["moas_2"], use_cache=str(tmp_path / "cache"), **SHORT)
    llama.model.norm.weight.data[0] = 2
    with pytest.raises(TcrError, match=r"other settings \(weights\)"):
        evaluate(lm, ["moas_2"], use_cache=str(tmp_path / "cache"), **SHORT)


def test_use_cache_cannot_merge_repeats_that_differ(saved_model, tmp_path):
    with pytest.raises(TcrError, match=r"use_cache.*repeats"):
        tasks = [{"task": "moas_2", "repeats": 2}]
        run(saved_model, "selector=random", tasks, use_cache=str(tmp_path / "cache"))


def test_the_trace_joins_the_logs_under_samples(saved_model, tmp_path):
    trace = tmp_path / "trace.jsonl"
    results = run(saved_model, f"trace={trace}", limit=None, samples={"moas_2": [3, 5]})
    hashes = [json.loads(line)["doc_hash"] for line in trace.read_bytes().splitlines()]
    assert hashes == [sample["doc_hash"] for sample in results["samples"]["moas_2"]]


def test_settings_that_conflict_get_a_warning(llama, tokenizer, caplog):
    lm = TcrLM(llama, tokenizer=tokenizer, mode="base")
    lm.generate_until(requests(max_new_tokens=3, until=[], do_sample=False, temperature=0.7))
    assert lm.trace_log.counts()["tokens"] == 9
    assert "budgets" in caplog.text
    assert "temperature is ignored" in caplog.text
