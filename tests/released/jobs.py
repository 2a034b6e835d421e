"""What a user runs, in a folder that holds `model`. A release ran the same to write its files.

Each job returns what came of it, without times or wording.
"""

import csv
import json
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

import datasets
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_tcr import CorrectedModel, Fit, inspect_model, train_baseline
from lm_eval_tcr.problems import get_family
from tests.released.public import model_class, task_manager, tcr

TASK = "parity_nl_2"
FIT = f"--tasks {TASK} --demonstrations 0 --problems 8 --heads 3 --scales 12"
FIT += " --selector probe+lora --backbone backbone"
BASELINES = {
    "lofit": f"--tasks {TASK} --demonstrations 0 --heads 2 --rate 0.2",
    "exp1": "--fit fit --rate 0.01",
}
INSPECT = f"--task {TASK} --demonstrations 0 --budget 0.001"
# A response of one token is a side of the coin, so that some answers are right.
REPRODUCE = f"--tasks {TASK} --methods base,tcr,ours --bundle fit --problems 4 --no-sweep"
REPRODUCE += " --demonstrations 0 --gen-kwargs max_new_tokens=1 --batch-size 1"
DECODINGS = {
    "base": {"mode": "base"},
    "ranked": {"bundle": "ranked"},
    "random": {"bundle": "random", "seed": 3},
    "fitted default": {"bundle": "fit"},
    "probe": {"bundle": "fit", "selector": "probe", "tau": 0.1, "votes": 2},
    "lora": {"bundle": "fit", "selector": "lora", "tau": 0.1, "votes": 2},
    "scales": {"bundle": "fit", "combine": "rescale", "tau": 0.1},
    "lofit": {"peft": "lofit", "mode": "base"},
    "exp1": {"peft": "exp1", "bundle": "exp1", "combine": "majority"},
}
# For each: the arguments of tcr-hf, and those of lm-eval. The first has the default journal.
EVALUATIONS = {
    "journal-base": ("mode=base", {}),
    "journal-fitted": ("bundle=fit,combine=by-family,journal=journal", {}),
    "journal-random": (
        "heads=0:1+1:2+1:3,selector=random,votes=2,tau=0.2,entropy=processed,scope=response,"
        "seed=5,max_length=512,journal=journal",
        {"apply_chat_template": True, "system_instruction": "Count."},
    ),
}
# What depends on the clock, on a migration, or on how a text with no step in it is scored.
UNSTABLE = re.compile(
    "seconds|minutes|time|wall|processor|cost|speed|batches|format"
    "|off_template|incomplete|exact_match_valid|table_4"
)


def read(path):
    return json.loads(Path(path).read_bytes())


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def figures(data):
    """The numbers of a report, in their places."""
    if isinstance(data, dict):
        kept = {key: figures(value) for key, value in data.items() if not UNSTABLE.search(key)}
        return {key: value for key, value in kept.items() if value is not None} or None
    if isinstance(data, list):
        kept = [figures(value) for value in data]
        return kept if any(value is not None for value in kept) else None
    return data if isinstance(data, int | float) else None


def load_model():
    return AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")


def decode(name):
    settings = {"seed": 0} | DECODINGS[name]
    if "peft" in settings:
        corrected = model_class()("model", device="cpu", **settings).corrected
    else:
        corrected = CorrectedModel(*load_model(), **settings)
    problems = get_family("parity_nl").problems(2, 2, "validation")
    responses = corrected.generate(problems, demonstrations=0, max_new_tokens=8)
    # A sum that any change to the weights shows in, even one that changes no token.
    outputs = corrected.head_outputs("1:0", problems[0].question).abs().sum().item()
    return {"settings": corrected.settings, "responses": [*map(asdict, responses)], "sum": outputs}


def evaluate(model_args, sampled=True, **arguments):
    """Two tasks of ours, of which one is sampled twice, and one of the user's own."""
    from lm_eval import simple_evaluate

    short = {"max_gen_toks": 6}
    questions = datasets.Dataset.from_list([{"q": "Say hi"}, {"q": "Call the coin"}])
    users_task = {
        "task": "own",
        "custom_dataset": lambda **_: {"test": questions},
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_target": "q",
        "generation_kwargs": short | {"until": ["\n"], "do_sample": False},
        "metric_list": [{"metric": "length", "aggregation": "mean", "higher_is_better": True}],
        "process_results": lambda doc, responses: {"length": len(responses[0])},
    }
    tasks = [users_task, {"task": TASK, "generation_kwargs": short, "num_fewshot": 1}]
    if sampled:
        sampling = short | {"do_sample": True, "temperature": 0.7}
        tasks.append({"task": "llc_2", "generation_kwargs": sampling, "repeats": 2})
    results = simple_evaluate(
        "tcr-hf",
        f"pretrained=model,{model_args}",
        tasks,
        task_manager=task_manager(num_problems=2),
        batch_size=1,
        device="cpu",
        bootstrap_iters=0,
        **arguments,
    )
    return {task: [row["resps"] for row in rows] for task, rows in results["samples"].items()}


def journalled(name):
    model_args, arguments = EVALUATIONS[name]
    responses = evaluate(f"{model_args},trace=trace.jsonl", **arguments)
    kept = ("task", "doc_id", "repeat", "tokens", "triggers")
    trace = [{key: row[key] for key in kept} for row in rows("trace.jsonl")]
    return {"responses": responses, "trace": trace}


def cached():
    return evaluate("bundle=ranked,journal=false", sampled=False, use_cache="responses")


def fit():
    tcr(f"fit model --out fit {FIT}")
    report = read("fit/fit.json")
    return {"heads": report["heads"], "combine": report["combine"], "figures": figures(report)}


def baseline(kind):
    small = "--problems 3 --epochs 2 --batch-size 2"
    tcr(f"baseline {kind} model --out {kind} {small} {BASELINES[kind]}")
    return {key: read(f"{kind}/baseline.json")[key] for key in ("heads", "losses", "plan")}


def inspect():
    tcr(f"inspect model --out inspection {INSPECT}")
    report = read("inspection/inspection.json")
    return {"knocked_out": report["knocked_out"], "figures": figures(report)}


def reproduce(options=REPRODUCE):
    tcr(f"reproduce model --out reproduction {options}")
    logs = Path("reproduction/runs").glob(f"*/{TASK}/*/samples_*.jsonl")
    texts = {log.parts[2]: [row["resps"][0][0].strip() for row in rows(log)] for log in logs}
    return {"texts": texts, "figures": figures(read("reproduction/report.json"))}


def align(path):
    kept = ("id", "status", "answer", "answer_correct", "error")
    verdicts = map(json.loads, tcr(f"align {path} --json").splitlines())
    return [{key: row[key] for key in kept} for row in verdicts]


def compare(arguments):
    return figures(json.loads(tcr(f"compare {arguments} --json")))


def report(paths):
    """The charts' names, and the numbers in each table's rows by the title of their column."""
    tcr(f"report {paths} --export exported")
    tables = {}
    for path in Path("exported").glob("*.csv"):
        table = csv.DictReader(path.read_text("utf-8").splitlines())
        tables[path.stem] = [
            {k: float(v) for k, v in row.items() if _is_number(v)} for row in table
        ]
    charts = {path.stem: True for path in sorted(Path("exported").glob("*.png"))}
    return {"tables": figures(dict(sorted(tables.items()))) or {}, "charts": charts}


def _is_number(text):
    return re.fullmatch(r"-?[0-9.]+(e-?[0-9]+)?", text)


def every_model_argument():
    """These go through `**`, where no signature shows them."""
    unset = "bundle tau votes combine detector corrector scope dola_layers trace"
    given = dict.fromkeys(unset.split()) | {"heads": "0:1", "selector": "ranked", "seed": 0}
    given |= {"mode": "tcr", "transfer": False, "entropy": "raw", "guided": False, "drafts": True}
    given |= {"fast_linear": True, "branch_memory": "1GiB", "journal": False}
    corrected = model_class()("model", device="cpu", **given).corrected
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1}
    sampling |= {"repetition_penalty": 1.1, "eos_token_id": 1}
    (response,) = corrected.generate("Call the coin", max_new_tokens=4, **sampling)
    defaults = CorrectedModel(*load_model(), heads="0:1", seed=0).settings
    return {"given": corrected.settings, "defaults": defaults, "tokens": response.tokens}


def every_option():
    """A finished folder is accepted only with its own settings, be they given or defaults."""
    model, shots = load_model(), {"demonstrations": 0}
    common = {"seed": 0, "chat": False, "system": "", "chat_template_args": {}}
    needed = shots | {"tasks": TASK, "problems": 8, "heads": 3}
    rest = dict.fromkeys(["preset", "budget", "run", "scales"]) | common | {"gen_kwargs": {}}
    rest |= {"source": "gold", "scan": "screened", "selector": "probe", "backbone": "backbone"}
    rest |= {"loss": "softmax", "scale_tasks": ()}
    found = [Fit(*model, "fit", **needed, **more).cover() for more in ({}, rest)]
    needed = shots | {"tasks": TASK, "problems": 3, "epochs": 2, "batch_size": 2}
    needed |= {"heads": 2, "rate": 0.2}
    rest = common | {"fit": None, "scale_rate": 0.005, "l1": 0.001}
    for more in ({}, rest):
        found.append(train_baseline(*model, "lofit", "lofit", **needed, **more)["heads"])
    rest = dict.fromkeys(["type", "fit", "knock_out", "decode"]) | common
    rest |= {"budget": 0.001, "scan": "screened", "final_norm": True}
    return [*found, inspect_model(*model, TASK, "inspection", **shots, **rest)["knocked_out"]]


READINGS = {
    "every model argument": every_model_argument,
    "every option": every_option,
    **{f"decode {name}": partial(decode, name) for name in DECODINGS},
    "align scripted": partial(align, "logs/careless"),
    "compare answers": partial(compare, "logs/careless logs/careful"),
    "compare chains": partial(compare, "logs/careless logs/careful --metric chain_correct"),
    "compare decoded": partial(compare, "logs/base logs/tcr"),
    "report scripted": partial(report, "logs/careless logs/careful"),
    "report traced": partial(report, "logs/base logs/tcr"),
    "report inspection": partial(report, "inspection"),
    "report fit": partial(report, "fit"),
}
# In the order in which they build on each other.
WORK = {
    "fit": fit,
    **{kind: partial(baseline, kind) for kind in BASELINES},
    "inspection": inspect,
    "reproduction": reproduce,
    **{name: partial(journalled, name) for name in EVALUATIONS},
    "use_cache": cached,
}
