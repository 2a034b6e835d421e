import shutil

import pytest

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import get_family
from tests.harness.evaluation import Scripted, evaluate, manager, write_foreign_task

FEW = {"num_problems": 2}
TABLE_2 = {"parity_nl_50", "mdm_6", "llc_6", "moas_50", "clf_30", "objc_30", "nums_10"}


def loaded(specs, **arguments):
    return manager(**{"metadata": FEW} | arguments).load(specs)["tasks"]


def test_a_family_selects_its_splits_and_tcr_paper_selects_table_2():
    assert set(loaded(["clf"])) == {"clf_10", "clf_20", "clf_30"}
    assert set(loaded(["tcr_paper"])) == TABLE_2


def test_overlapping_selections_run_each_task_once():
    model = Scripted()
    results = evaluate(model, ["clf", "tcr_paper", "clf_30", "clf_3"], FEW)
    assert set(results["results"]) == TABLE_2 | {"clf_3", "clf_10", "clf_20"}
    assert len(model.requests) == 2 * 10


def test_any_hop_count_matches_and_a_glob_matches_the_splits():
    tasks = manager()
    assert tasks.match_tasks(["parity_nl_70", "no_such_7"]) == ["parity_nl_70"]
    assert tasks.match_tasks(["clf_*"]) == ["clf_10", "clf_20", "clf_30"]


def test_a_range_selects_each_hop_count_in_it():
    assert manager().match_tasks(["moas_2..4"]) == ["moas_2..4"]
    results = evaluate(Scripted(), ["moas_2..4", "moas_3"], FEW)
    assert set(results["results"]) == {"moas_2", "moas_3", "moas_4"}
    for name, fault in {"moas_4..2": "write moas_2..4", "mdm_2..21": "1 to 20 hops"}.items():
        with pytest.raises(TcrError, match=fault):
            evaluate("no-such-model", [name])


def test_the_listing_shows_splits_tags_and_other_hop_counts():
    listing = manager().list_all_tasks()
    for word in ("parity_nl_50", "tcr_paper", "big_gsm", "mdm_N (to 20)"):
        assert word in listing


@pytest.mark.parametrize("name", ["objc_0", "objc_-3", "mdm_21", "objc_99999999"])
def test_a_bad_hop_count_is_refused_wherever_it_is_named(name, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"group: mine\ntask: [{name}]\n", encoding="utf-8")
    with pytest.raises(TcrError, match="hop"):
        manager().match_tasks([name])
    for spec in (name, {"task": name}, "mine", {"group": "inline", "task": [{"task": name}]}):
        # Loading this model would raise another error.
        with pytest.raises(TcrError, match="hop"):
            evaluate("no-such-model", [spec], include_path=tmp_path)


def test_a_group_file_takes_any_hop_count_and_passes_its_settings_down(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "group: mine\n"
        "task: [objc_3, {task: moas_7, num_fewshot: 1, metadata: {num_problems: 6}}]\n"
        "aggregate_metric_list: [{metric: exact_match, weight_by_size: true}]\n"
        "metadata: {version: 9, num_problems: 2, data_seed: 5}\n",
        encoding="utf-8",
    )
    model = Scripted(lambda doc: doc["solution"] if doc["task"] == "objc_3" else "")
    results = evaluate(model, ["mine", "llc_3"], include_path=tmp_path)
    assert results["groups"]["mine"]["exact_match,none"] == 2 / 8
    assert (results["n-shot"]["objc_3"], results["n-shot"]["moas_7"]) == (2, 1)
    seeds = {name: config["metadata"]["data_seed"] for name, config in results["configs"].items()}
    assert seeds == {"objc_3": 5, "moas_7": 5, "llc_3": 0}


def test_inline_tasks_and_groups():
    group = {"group": "mine", "task": ["objc_3", "clf"], "num_fewshot": 1}
    tasks = loaded([group, {"task": "moas_7", "num_fewshot": 0}])
    shots = {name: task.config.num_fewshot for name, task in tasks.items()}
    assert shots == {"objc_3": 1, "clf_10": 1, "clf_20": 1, "clf_30": 1, "moas_7": 0}


def test_a_task_file_with_our_name_and_no_data_adjusts_our_task(tmp_path):
    (tmp_path / "a.yaml").write_text("task: objc_10\nnum_fewshot: 1\n", encoding="utf-8")
    for spec in ("objc_10", str(tmp_path / "a.yaml")):
        task = loaded([spec], include_path=tmp_path)["objc_10"]
        assert (task.config.num_fewshot, task.eval_docs[0]["hops"]) == (1, 10)


def test_a_config_cannot_change_the_prompt_unnoticed():
    with pytest.raises(TcrError, match="cannot take doc_to_text"):
        loaded([{"task": "objc_3", "doc_to_text": "{{question}} Be brief."}])


@pytest.mark.parametrize("name", ["greeting", "objc_10", "objc_0", "clf"])
def test_a_users_tasks_run_beside_ours_and_keep_their_names(name, tmp_path, caplog):
    write_foreign_task(tmp_path, name)
    results = evaluate(Scripted(), [name, "llc_3"], FEW, include_path=tmp_path)
    assert [sample["target"] for sample in results["samples"][name]] == ["hi"] * 3
    assert results["results"][name]["exact_match,none"] == 1
    assert results["results"]["llc_3"]["exact_match,none"] == 1
    assert ("not from lm_eval_tcr" in caplog.text) == (name in ("objc_10", "clf"))


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """A pack of the user's: `clf` under the name `logs`, and a family that does not load."""
    for name in ("logs", "broken"):
        for source in get_family("clf").files:
            (tmp_path / source.parent.name).mkdir(exist_ok=True)
            shutil.copy(source, tmp_path / source.parent.name / f"{name}{source.suffix}")
    (tmp_path / "tasks" / "broken.py").write_text("def sample(:\n", encoding="utf-8")
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))


def test_a_users_family_runs_at_any_hop_count_and_stays_out_of_tcr_paper(pack):
    results = evaluate(Scripted(), ["logs_7", "logs", "tcr_paper"], FEW)
    assert set(results["results"]) == TABLE_2 | {"logs_7", "logs_10", "logs_20", "logs_30"}
    assert results["results"]["logs_7"]["chain_correct,none"] == 1
    assert results["versions"]["logs_7"].startswith(get_family("logs").version)


@pytest.mark.parametrize("name", ["broken", "broken_5"])
def test_asking_for_a_broken_family_names_its_file(pack, name):
    with pytest.raises(TcrError, match=r"broken\.py"):
        manager().match_tasks([name])


@pytest.mark.parametrize("grouped", [False, True])
def test_one_task_with_two_settings_is_refused_since_only_one_would_run(grouped):
    tasks = [{"task": "mdm_3", "metadata": {"data_seed": seed}} for seed in (1, 2)]
    with pytest.raises(TcrError, match="mdm_3 is selected twice"):
        evaluate(Scripted(), [{"group": "seeds", "task": tasks}] if grouped else tasks, FEW)
