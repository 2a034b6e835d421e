"""Run folders, written by lm-eval itself from scripted responses."""

import json
from contextlib import contextmanager
from unittest import mock

from lm_eval.loggers import EvaluationTracker
from typer.testing import CliRunner

from lm_eval_tcr.cli.main import build_app
from tests.harness.evaluation import Scripted, evaluate

MARKUP = "\U0001f600 </script><img src=x onerror=alert(1)> $\\frac{ &amp; "


def report(*arguments):
    command = ["report", *map(str, arguments)]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False)


def number_of(doc):
    return int(doc["id"].rpartition("/")[2])


def with_wrong_sum(doc, hop):
    """An ObjC solution whose sum at that hop has a 9 put before it. Its answer stays right."""
    parts = doc["solution"].split("= ")
    sums = len(parts) - 1
    position = hop - (doc["hops"] - sums)
    return "= ".join(parts[:position]) + "= 9" + "= ".join(parts[position:])


def failing(wrong, hop=2):
    """The problems with these numbers get a wrong sum, and a wrong answer."""

    def answer(doc):
        if number_of(doc) not in wrong:
            return doc["solution"]
        start, _, end = with_wrong_sum(doc, hop).rpartition(doc["answer"])
        return f"{start}9{doc['answer']}{end}"

    return answer


def write_run(folder, answer=None, tasks=("objc_3",), model=None, count=20, seed=0, **arguments):
    tracker = EvaluationTracker(output_path=str(folder))
    metadata = {"num_problems": count} | arguments.pop("metadata", {})
    results = evaluate(
        model or Scripted(answer or failing(())),
        list(tasks),
        metadata,
        evaluation_tracker=tracker,
        torch_random_seed=seed,
        bootstrap_iters=0,
        **arguments,
    )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for task, rows in samples.items():
        tracker.save_results_samples(task, rows)
    return folder


@contextmanager
def undrawn():
    """Leaves every figure's file empty, for a test that looks at none."""
    with mock.patch("matplotlib.figure.Figure.savefig"):
        yield


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def edit_results(folder, change):
    path = only(folder, "results_*.json")
    results = json.loads(path.read_bytes())
    change(results)
    path.write_text(json.dumps(results), encoding="utf-8")


def configure(folder, **config):
    edit_results(folder, lambda results: results["config"].update(config))


def add_trace(folder, lines, **arguments):
    """Each of `lines` gives a response's doc_hash, text and stop_reason."""
    common = {"format": 1, "run": "r", "task": "objc_3", "doc_id": 0, "id": None, "repeat": 0}
    common |= {"key": "k", "tokens": [], "triggers": []}
    (folder / "trace.jsonl").write_text("\n".join(json.dumps(common | x) for x in lines), "utf-8")
    counts = {"responses": len(lines), "triggers": sum(len(x.get("triggers", ())) for x in lines)}
    configure(folder, model_args=arguments | {"trace": "trace.jsonl"}, tcr=counts)


def write_word_problems(folder):
    """A task that is filtered as GSM8K is: strictly, and by the last number."""
    data = folder / "words.jsonl"
    rows = (json.dumps({"question": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(12))
    data.write_text("\n".join(rows), encoding="utf-8")
    first = {"function": "take_first"}
    config = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Q:"]},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "filter_list": [
            {"name": name, "filter": [{"function": "regex", "regex_pattern": pattern}, first]}
            for name, pattern in (("strict-match", r"#### (\d+)"), ("flexible-extract", r"(\d+)$"))
        ],
        "metadata": {"version": 3},
    }
    (folder / "words.yaml").write_text(json.dumps(config), encoding="utf-8")
