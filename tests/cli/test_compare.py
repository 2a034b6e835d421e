import json
import shutil
import subprocess
import sys

import pytest
from scipy import stats
from typer.testing import CliRunner

from lm_eval_tcr import TcrError
from lm_eval_tcr.cli.main import build_app
from tests.reporting.written_runs import (
    add_trace,
    edit_results,
    failing,
    number_of,
    only,
    with_wrong_sum,
    write_run,
    write_word_problems,
)


def run(*arguments):
    return CliRunner().invoke(
        build_app(), ["compare", *map(str, arguments)], catch_exceptions=False
    )


def figures(*arguments, task="objc_3"):
    return json.loads(run(*arguments, "--json").stdout)[task]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "base", failing(range(10)))


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "copy")


def test_fixed_and_broken_problems(base, tmp_path):
    other = write_run(tmp_path / "other", failing({0, 15}))
    row = figures(base, other)
    assert [row[key] for key in ("n", "a", "b", "fixed", "broken")] == [20, 0.5, 0.9, 9, 1]
    assert row["delta"] == pytest.approx(0.4)
    assert 0 < row["ci"][0] < 0.4 < row["ci"][1]
    assert row["p_value"] == pytest.approx(stats.binomtest(9, 10).pvalue)
    assert row["errors"]["err_4_local_calculation"]["delta"] == pytest.approx(-0.4)
    assert row["length"]["delta"] == pytest.approx(-0.8)
    assert "B is better than A" in run(base, other).stdout
    assert "B is worse than A" in run(other, base).stdout
    fewer = figures(base, other, "--metric", "err_4_local_calculation")
    assert (fewer["fixed"], fewer["broken"], fewer["delta"]) == (9, 1, pytest.approx(-0.4))


def test_the_chain_can_differ_where_the_answer_does_not(tmp_path):
    first = write_run(tmp_path / "a", lambda doc: with_wrong_sum(doc, 2))
    second = write_run(tmp_path / "b")
    assert figures(first, second, "--metric", "chain_correct")["fixed"] == 20
    same = figures(first, second)
    assert (same["delta"], same["p_value"], same["ci"][1] > 0) == (0, 1, True)
    assert "can't tell the runs apart. A true change of 5 points" in run(first, second).stdout


def test_many_tasks_are_corrected_for(tmp_path):
    tasks = ("objc_3", "objc_4")
    first = write_run(tmp_path / "a", lambda d: failing(range(6 * (d["hops"] == 3)))(d), tasks)
    row = figures(first, write_run(tmp_path / "b", tasks=tasks))
    assert (row["p_value"], row["p_adjusted"], row["significant"]) == (1 / 32, 1 / 16, False)
    assert row["needed"]["problems"] > 20


def test_the_verdict_over_all_tasks(base, tmp_path):
    """No task shows the change alone, and the one with fewer problems weighs as much."""
    tasks, chosen = ("objc_3", "objc_4"), {"objc_3": list(range(20)), "objc_4": list(range(10))}
    first = write_run(tmp_path / "a", failing(range(5)), tasks, samples=chosen)
    second = write_run(tmp_path / "b", tasks=tasks, samples=chosen)
    rows = json.loads(run(first, second, "--json").stdout)
    assert {task: row["significant"] for task, row in rows.items()} == dict.fromkeys(tasks, False)
    pooled = rows["objc_4"]["pooled"]
    assert [pooled[key] for key in ("n", "a", "b", "delta", "fixed")] == [30, 0.625, 1, 0.375, 10]
    assert (pooled["p_value"], pooled["significant"]) == (pytest.approx(2 / 2**10), True)
    assert "over all 2 tasks: B is better than A" in run(first, second).stdout
    assert figures(base, base)["pooled"] is None


def test_the_same_problems_are_not_pooled_twice(tmp_path):
    folder = write_scores(tmp_path / "a", [{"acc": n % 2} for n in range(10)])
    log = only(folder, "samples_*")
    shutil.copy(log, log.with_name(log.name.replace("other", "twin")))
    assert figures(folder, folder, task="twin")["pooled"] is None
    assert "twin can't be pooled, since another task has the same" in run(folder, folder).stderr


def test_seeds_form_clusters_and_a_rerun_replaces(base, copy, tmp_path):
    other = tmp_path / "other"
    for seed in (0, 1, 2):
        write_run(other, failing(range(3, 10)), seed=seed)
    row = figures(base, other)
    assert (row["n"], row["responses"], row["fixed"], row["p_value"]) == (20, [20, 60], 3, 0.25)
    write_run(copy)
    result = run(base, copy, "--json")
    assert json.loads(result.stdout)["objc_3"]["b"] == 1
    assert "run again with the same seeds" in result.stderr
    oldest = min(copy.rglob("results_*.json"))
    assert figures(base, oldest)["b"] == 0.5


def test_every_repeat_counts(base, tmp_path):
    turns = iter(range(1000))
    answer = lambda doc: failing(range(20) if next(turns) % 4 else ())(doc)  # noqa: E731
    repeated = write_run(tmp_path / "repeated", answer, [{"task": "objc_3", "repeats": 4}])
    row = figures(base, repeated)
    assert (row["n"], row["responses"], row["b"], row["test"]) == (20, [20, 80], 0.25, "clustered")


def test_other_problems_prompts_and_versions(base, copy, tmp_path):
    row = figures(base, write_run(tmp_path / "part", samples={"objc_3": [3, 12, 17]}))
    assert (row["n"], row["fixed"]) == (3, 1)
    assert "Only the 3 that they share" in row["notices"][0]
    with pytest.raises(TcrError, match="share no problem"):
        run(base, write_run(tmp_path / "seed", metadata={"data_seed": 1}))
    with pytest.raises(TcrError, match="share no task"):
        run(base, write_run(tmp_path / "task", tasks=["objc_2"]))
    prompted = write_run(tmp_path / "prompt", num_fewshot=1)
    with pytest.raises(TcrError, match="prompts differ"):
        run(base, prompted)
    assert "prompts of 20 problems differ" in figures(base, prompted, "--any-prompt")["notices"][0]
    edit_results(copy, lambda results: results["versions"].update(objc_3="v0"))
    with pytest.raises(TcrError, match="versions differ"):
        run(base, copy)
    write_run(prompted, num_fewshot=3)
    with pytest.raises(TcrError, match=r"different settings \(num_fewshot: 1 and 3"):
        run(base, prompted)


def test_leaving_the_format_is_warned_of(base, tmp_path):
    def answer(doc):
        cut, bare = doc["solution"][:60], f"The answer is {doc['answer']}."
        return {0: cut, 1: bare, 2: bare}.get(number_of(doc), doc["solution"])

    other = write_run(tmp_path / "other", answer)
    warnings = run(base, other).stderr
    assert "0.0% and 10.0% of the responses leave the template" in warnings
    assert "0.0% and 5.0% of the responses stop before" in warnings
    assert figures(base, other, "--metric", "exact_match_valid")["n"] == 18
    assert "warning" not in run(base, base).stderr


def traced(folder, answer, too_long):
    """A run whose trace says that the problems with these numbers reached the token limit."""
    write_run(folder, answer)
    lines = [
        {"doc_hash": row["doc_hash"], "text": row["resps"][0][0]}
        | {"stop_reason": "length" if number_of(row["doc"]) in too_long else "stop"}
        for row in map(json.loads, only(folder, "samples_*").read_bytes().splitlines())
    ]
    add_trace(folder, lines)
    return folder


def test_running_out_of_tokens_counts_only_before_the_answer(tmp_path):
    def answer(doc):
        wrong = failing({1, 2})(doc)
        return wrong[:60] if number_of(doc) == 0 else f"{wrong}\n\nSolution:\nLet's"

    first, second = traced(tmp_path / "a", None, ()), traced(tmp_path / "b", answer, range(20))
    assert "0.0% and 5.0% of the responses run out of tokens" in run(first, second).stderr


def test_another_task_with_two_filters(tmp_path):
    write_word_problems(tmp_path)
    first, second = (
        write_run(tmp_path / name, answer, ["words"], include_path=str(tmp_path))
        for name, answer in {
            "a": lambda doc: "#### " * (int(doc["answer"]) > 8) + doc["answer"],
            "b": lambda doc: "#### " + doc["answer"],
        }.items()
    )
    strict = figures(first, second, task="words")
    assert (strict["filter"], strict["n"], strict["fixed"]) == ("strict-match", 12, 8)
    assert "no answer that the filter finds" in strict["notices"][1]
    assert "strict-match is used" in run(first, second).stderr
    assert figures(first, second, "--filter", "flexible-extract", task="words")["fixed"] == 0
    with pytest.raises(TcrError, match="Choose from: strict-match, flexible-extract"):
        run(first, second, "--filter", "loose")
    with pytest.raises(TcrError, match="Choose from: exact_match"):
        run(first, second, "--metric", "chain_correct")


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, log: shutil.rmtree(folder), "does not exist"),
        (lambda folder, log: shutil.rmtree(log.parent), "holds no results_DATE"),
        (lambda folder, log: log.unlink(), "--log_samples"),
        (lambda folder, log: cut(log, -50), "line 20: the JSON is cut off"),
        (lambda folder, log: cut(log, 0), "0 of 20 problems"),
        (lambda folder, log: cut(log, log.read_bytes().index(b"\n")), "1 of 20 problems"),
        (lambda folder, log: log.write_bytes(b"[1]"), "not one of lm-eval's samples"),
        (lambda folder, log: cut(only(folder, "results_*"), 0), "is empty"),
        (lambda folder, log: cut(only(folder, "results_*"), 99), "cut off"),
    ],
)
def test_half_written_folders(base, copy, damage, message):
    damage(copy, only(copy, "samples_*"))
    with pytest.raises(TcrError, match=message):
        run(base, copy)


def test_logs_alone_and_saved_again(base, copy):
    only(copy, "results_*").unlink()
    log = only(copy, "samples_*").rename(copy / "samples_objc_3.jsonl")
    log.write_bytes(log.read_text("utf-8").replace("\n", "\r\n\r\n").encode("utf-16"))
    for path in (copy, log):
        assert [figures(base, path)[key] for key in ("n", "b", "delta")] == [20, 0.5, 0]
    assert "no results file" in run(base, copy).stderr
    shutil.copy(log, next(path for path in copy.iterdir() if path.is_dir()))
    with pytest.raises(TcrError, match="several logs of objc_3"):
        run(base, copy)


def test_an_output_path_that_names_a_file(base, tmp_path):
    for name, wrong in (("run.json", ()), ("run_2.json", range(20))):
        write_run(tmp_path / name, failing(wrong))
    assert figures(base, tmp_path / "run.json")["b"] == 1


def write_scores(folder, rows):
    folder.mkdir()
    lines = (
        json.dumps(
            {"doc": {"text": n // 2}, "resps": [[["-1.5", "False"]]], "metrics": [*row]} | row
        )
        for n, row in enumerate(rows)
    )
    (folder / "samples_other_2026-01-01T00-00-00.jsonl").write_text("\n".join(lines), "utf-8")
    return folder


def test_scores_that_are_not_right_or_wrong(tmp_path):
    """Each document is there twice, and lm-eval counts both."""
    gains = [0.01 + n % 3 / 100 for n in range(30)]
    first = write_scores(tmp_path / "a", [{"perplexity": -4.0, "mc2": 0.5} for _ in gains])
    second = write_scores(tmp_path / "b", [{"perplexity": -3.0, "mc2": 0.5 + g} for g in gains])
    row, expected = figures(first, second, task="other"), stats.ttest_1samp(gains, 0)
    assert (row["metric"], row["n"], row["length"]) == ("mc2", 30, None)
    assert row["ci"] == pytest.approx(list(expected.confidence_interval()))
    with pytest.raises(TcrError, match="which lm-eval averages"):
        run(first, second, "--metric", "perplexity")
    unscored = write_scores(tmp_path / "c", [{"bypass": 0.0}] * 30)
    with pytest.raises(TcrError, match="predict_only"):
        run(unscored, unscored)
    many = write_scores(tmp_path / "d", [{"acc": n % 2} for n in range(1000)])
    assert "5 points would probably have shown" in run(many, many).stdout


def test_no_secret_is_shown(base, copy):
    arguments = {"model_args": "api_key=hunter2,token=hunter2,revision=main"}
    edit_results(copy, lambda results: results["config"].update(arguments))
    output = run(base, copy).output
    assert ("revision" in output, "hunter2" in output) == (True, False)


@pytest.mark.slow
def test_neither_command_imports_torch(base, tmp_path):
    script = (
        "import sys; from lm_eval_tcr.cli.main import build_app\n"
        "for words in (['compare'], ['report', '--out', sys.argv[2]]):\n"
        "    build_app()([*words, sys.argv[1], sys.argv[1]], standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, str(base), str(tmp_path / "page.html")]
    assert subprocess.check_output(command, text=True).endswith("False\n")


@pytest.mark.parametrize(
    ("template", "multiturn", "listed"),
    [(None, True, False), ("{{ x }}", False, False), ("{{ x }}", True, True), ("", True, True)],
)
def test_multiturn_is_a_difference_only_under_a_chat_template(copy, template, multiturn, listed):
    """The command line records None where `simple_evaluate` records its default, True."""
    edit_results(copy, lambda r: r.update(chat_template=template, fewshot_as_multiturn=None))
    other = shutil.copytree(copy, copy.with_name("other"))
    edit_results(other, lambda results: results.update(fewshot_as_multiturn=multiturn))
    assert figures(copy, other)["settings"] == ["fewshot_as_multiturn: None and True"] * listed


def test_a_run_keeps_its_reader_unless_another_is_asked_for(tmp_path):
    def answer(doc):
        counts = [word for word in doc["question"].split() if word.isdigit()]
        return f"{' + '.join(counts)} = {doc['answer']}. The answer is {doc['answer']}."

    new = write_run(tmp_path / "new", answer, count=4)
    old = write_run(tmp_path / "old", answer, count=4, metadata={"reader": "template"})
    with pytest.raises(TcrError, match="different readers"):
        run(old, new)
    for runs, options, share in (
        ((old, old), (), 0),
        ((new, new), (), 1),
        ((old, new), ("--reader", "any"), 1),
        ((old, new), ("--reader", "template"), 0),
    ):
        row = figures(*runs, "--metric", "chain_correct", *options)
        assert (row["a"], row["b"]) == (share, share)
