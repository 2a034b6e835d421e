"""The families that are not the paper's, and packs that are installed."""

import json
import shutil
from collections import Counter

import pytest

from lm_eval_tcr import read_horizons
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import discovery, families, get_family
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.testing import check_family
from tests.problems.figures import BUILT_IN
from tests.problems.test_packs import EXAMPLE, tcr
from tests.testing.packs import declaring, edited

EXTRA = ("graph_path", "shuffled_objects", "variable_chain")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTRA)
def test_the_contract_holds(name):
    assert check_family(get_family(name), examples=5) == []


def test_they_need_no_setup_but_join_no_default():
    assert sorted(families()) == sorted([*BUILT_IN, *EXTRA])
    assert discovery.default_families() == BUILT_IN
    assert sorted(map(discovery.family_name, discovery.paper_tasks())) == BUILT_IN


def test_focus_acts_only_where_step_k_uses_item_k():
    assert [stepwise_lists(get_family(name)) for name in EXTRA] == [(), ("swaps",), ()]


def _by_owner(problem, name):
    return next(owner["item"] for owner in problem.facts["owners"] if owner["name"] == name)


def _before(problem, node):
    return next(edge["tail"] for edge in problem.facts["edges"] if edge["head"] == node)


def _of_first_swap(problem):
    names = [name for name in problem.facts["swaps"][0].values() if name != problem.facts["asked"]]
    return _by_owner(problem, names[0])


def _sum_of_all(problem):
    terms = (int(f"{s['sign']}{s['amount']}") for s in problem.facts["statements"])
    return problem.facts["start"] + sum(terms)


@pytest.mark.parametrize(
    ("name", "guess", "most"),
    [
        ("shuffled_objects", lambda p: _by_owner(p, p.facts["asked"]), 0),
        ("shuffled_objects", lambda p: p.facts["owners"][0]["item"], 0.22),
        ("shuffled_objects", lambda p: _by_owner(p, p.facts["swaps"][-1]["first"]), 0.22),
        ("shuffled_objects", _of_first_swap, 0.25),
        ("graph_path", lambda p: p.facts["start"], 0),
        ("graph_path_distractors2", lambda p: _before(p, _before(p, p.facts["start"])), 0.6),
        ("graph_path", lambda p: _before(p, p.facts["start"]), 0.15),
        ("graph_path", lambda p: p.facts["edges"][-1]["head"], 0.1),
        ("variable_chain", _sum_of_all, 0.02),
    ],
)
def test_a_shortcut_does_no_better_than_chance(name, guess, most):
    problems = get_family(name).problems(10, 200, "train")
    assert sum(str(guess(p)).lower() == p.answer for p in problems) <= most * 200
    assert max(Counter(p.answer for p in problems).values()) < 20


@pytest.mark.parametrize(
    ("name", "chance"), [("shuffled_objects_people3", 1 / 2), ("graph_path_distractors4", 1 / 4)]
)
def test_a_horizon_of_answers_allows_for_guessing(tmp_path, name, chance):
    """Every answer is right at 2 hops, and at 8 hops a little more than a guess would be."""
    family, rows = get_family(name), []
    for hops, right in ((2, 40), (8, 22)):
        for index, problem in enumerate(family.problems(hops, 40, "train")):
            last = problem.trace[-1]
            wrong = last.text.replace(last.values["answer"], "QQQ")
            rows.append(
                {
                    "task": name,
                    "question": problem.question,
                    "response": last.text if index < right else wrong,
                }
            )
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (horizon,) = read_horizons(tmp_path / "rows.json", metric="exact_match")
    assert [length.chance for length in horizon.lengths] == [chance, chance]
    assert 2 < horizon.h50.value < 8


def test_a_guess_rate_must_be_a_share(tmp_path):
    with pytest.raises(TcrError, match=r"stock.py: guess_rate.. must be from 0"):
        edited(tmp_path, "stock", declaring("guess_rate = lambda: 25"))


@pytest.mark.parametrize("line", ["DIFFICULTY = 3", "DIFFICULTY = {'easy': 1}", "guess_rate = 2"])
def test_a_family_keeps_a_constant_of_its_own(tmp_path, line):
    family = edited(tmp_path, "stock", declaring(line))
    assert (family.settings, family.guess_rate) == ({}, 0)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("graph_path", "length 3", f"length {10**50}"),
        ("graph_path", "edges:\n", "edges:\nA -> B\nA -> C\n"),
        ("variable_chain", "order:\n", "order:\na = b + 1\na = b + 2\n"),
        ("variable_chain", "If ", "If z"),
        ("shuffled_objects", "What does ", "What does Z"),
    ],
)
def test_a_question_with_no_single_answer_is_not_read(name, old, new):
    question = get_family(name).draw(3, 0).question
    assert old in question and get_family(name).read(question.replace(old, new)) is None


def test_a_users_family_keeps_its_name(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    tcr("new-task", "graph_path")
    assert get_family("graph_path").files.code.is_relative_to(tmp_path)
    assert not caplog.text


def install(folder, monkeypatch, target):
    shutil.copytree(EXAMPLE, folder / "my_tasks" / "pack")
    (folder / "my_tasks" / "__init__.py").write_text("raise SystemExit('it was imported')")
    about = folder / "my_tasks-1.0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Name: my-tasks\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(f"[lm_eval_tcr.packs]\nmine = {target}\n")
    monkeypatch.syspath_prepend(folder)


def test_an_entry_point_finds_a_pack(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "my_tasks.pack")
    assert get_family("swaps").files.code.is_relative_to(tmp_path)
    assert "swaps" not in discovery.default_families()


@pytest.mark.parametrize("target", ["my_tasks", "absent", "my_tasks:pack"])
def test_a_wrong_entry_point_is_named_and_harms_no_other_family(tmp_path, monkeypatch, target):
    install(tmp_path, monkeypatch, target)
    assert "moas" in families()
    with pytest.raises(TcrError, match="no task family"):
        get_family("swaps")
    assert f"names {target}, which is no package" in discovery.locations()[1][0]
