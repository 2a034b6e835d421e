"""Users' own packs: versions, broken files, and the commands around them."""

import json
import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lm_eval_tcr.alignment import align
from lm_eval_tcr.cli.main import build_app
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import families, get_family
from tests.problems.figures import BUILT_IN

EXAMPLE = Path(__file__).parents[2] / "examples" / "swaps"


def tcr(*arguments):
    return CliRunner().invoke(build_app((arguments[0],)), arguments, catch_exceptions=False)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path))
    tcr("new-task", "stock")
    return get_family("stock").files


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


@pytest.mark.slow
def test_the_scaffold_keeps_the_contract_and_runs_at_any_hop_count(files):
    result = tcr("check")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "stock: ok, 6 error types")
    result = tcr("generate", "stock_77", "--limit", "2", "--split", "train")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["id"] for row in rows] == ["stock_77/train/0/0", "stock_77/train/0/1"]
    assert list(rows[0]) == ["id", "task", "hops", "question", "solution", "answer"]
    assert "from the train split" in result.stderr


@pytest.mark.slow
def test_the_example_pack_keeps_the_contract(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(EXAMPLE))
    assert tcr("check", "swaps", "--examples", "5").stdout.startswith("swaps: ok, 7 error types\n")


def test_a_users_conclusion_gives_its_answer_after_an_error(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(EXAMPLE))
    problem = get_family("swaps").read(
        "Al has the tea cup. Bo has the key. Then Al and Bo swap. What does Bo have at the end?"
    )
    result = align(problem, problem.solution.replace("1. Al", "1. Cy") + "\nI hope that helps.")
    assert (result.error.name, result.answer, result.answer_correct) == (
        "name_recall",
        "tea cup",
        True,
    )
    longer = align(problem, problem.solution.removesuffix(".") + " holder.")
    assert (longer.status, longer.answer) == ("error", "tea cup holder")


def test_two_people_may_be_named_in_either_order(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(EXAMPLE))
    problem = get_family("swaps").read(
        "Al has the cup. Bo has the key. Then Al and Bo swap. What does Bo have at the end?"
    )
    statuses = [
        align(problem, f"1. {pair} swap. Now {state}.\n\nAt the end, Bo has the cup.").status
        for state in (
            "Al has the key, and Bo has the cup",
            "Bo has the cup, and Al has the key",
            "Bo has the key, and Al has the cup",
        )
        for pair in ("Al and Bo", "Bo and Al")
    ]
    assert statuses == ["correct"] * 4 + ["error"] * 2


def test_half_of_the_wrong_variant_is_not_passed_over_as_a_remark(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(EXAMPLE))
    problem = get_family("swaps").read(
        "Al has the cup. Bo has the key. Then Al and Bo don't swap. What does Bo have at the end?"
    )
    response = problem.solution.replace("Everything stays where it is", "So they trade")
    assert align(problem, response).status == "off_template"


def test_a_question_may_count_and_number_its_items(files):
    edit(files.template, "{{ goods }}.\n{%-", "{{ goods }} before {{ events|length }} events.\n{%-")
    edit(files.template, " {{ event.name }}", " ({{ loop.index }}) {{ event.name }}")
    family = get_family("stock")
    problem = family.draw(40, 0)
    assert family.read(problem.question).solution == problem.solution
    assert family.read(problem.question.replace("40 events", "41 events")) is None


def test_generate_takes_the_names_and_seeds_that_lm_eval_takes():
    rows = tcr("generate", "tcr_paper", "--limit", "1").stdout.splitlines()
    assert [json.loads(row)["hops"] for row in rows] == [30, 6, 6, 50, 10, 30, 50]
    with pytest.raises(TcrError, match="--seed must be 0 or more"):
        tcr("generate", "moas_3", "--seed", "-1")


def test_a_version_cannot_be_read_as_a_number(files):
    """lm-eval's table would print a hash such as 1e345678 as inf."""
    assert re.fullmatch("v[0-9a-f]{10}", get_family("stock").version)


def test_new_task_overwrites_nothing(files):
    edit(files.code, "(5, 10, 20)", "(6,)")
    for name in ("stock", "mdm", "Bad-Name", "task_10", "../up", "big_gsm", "tcr_paper"):
        with pytest.raises(TcrError):
            tcr("new-task", name)
    assert get_family("stock").hop_counts == (6,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_version_follows_content_but_not_line_endings(files, encoding):
    before = get_family("stock")
    for path in files:
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    after = get_family("stock")
    assert (after.version, after.draw(3, 0).row()) == (before.version, before.draw(3, 0).row())


@pytest.mark.parametrize("part", range(3))
def test_an_edit_to_any_file_changes_the_version(files, part):
    before = get_family("stock").version
    edit(files[part], " the ", " this ")
    assert get_family("stock").version != before


@pytest.mark.parametrize(
    ("part", "old", "new", "blamed", "fault"),
    [
        (0, "def solve(", "def solve((", 0, r"line \d+: SyntaxError"),
        (0, "def sample", "def draw", 0, r"must define a function sample\(\)"),
        (0, "rng.randint(10, 40)", "1 // 0", 0, "line 16: ZeroDivisionError"),
        (0, "range(hops)", "range(hops + 1)", 0, "takes 4 hops on a problem sampled for 3"),
        (0, '"name": NAME, ', "", 0, "name is '.*', which is not INTEGER"),
        (0, ", stock=stock", "", 0, "needs a value for stock"),
        (0, 'Step("begin"', 'Step("start"', 0, "yields 'start', which the template's order lacks"),
        (0, '    yield Step("opening")\n', "", 0, "yields 'begin' first"),
        (0, "(5, 10, 20)", "(0,)", 0, "HOP_COUNTS must give hop counts"),
        (1, "{% endfor %}", "", 1, r"line \d+: TemplateSyntaxError"),
        (1, "{{ start }}", "{{ stat }}", 1, "'stat' is undefined"),
        (1, "macro rise", "macro up", 1, "there is no macro 'rise'"),
        (1, "fall ...", "fall", 1, "needs an order with a step that repeats"),
        (1, "{{ stock }}", "{{ previous + count }}", 1, "may only print previous"),
        (1, "{{ name }}", "{{ name|upper }}", 1, "puts a filter on a slot"),
        (1, "is {{ answer }}", "is clear", 1, "must print {{ answer }}"),
        (2, "[stock]", "[stock", 2, "ParserError"),
        (2, "[stock]", "[stok]", 2, "the template has no slot stok"),
        (2, "goods, ", "", 2, "no type covers goods"),
        (2, "number: 2", "number: 1", 2, "two types share a number"),
    ],
)
def test_a_broken_pack_names_its_file_and_fault(files, caplog, part, old, new, blamed, fault):
    edit(files[part], old, new)
    with pytest.raises(TcrError, match=fault) as caught:
        get_family("stock")
    assert str(caught.value).startswith(str(files[blamed]))
    assert "stock" not in families()
    assert "mdm" in families()
    assert caplog.text.count("stock is left out") == 1


def test_a_missing_file_or_folder_is_named(files, monkeypatch, tmp_path):
    files.taxonomy.unlink()
    with pytest.raises(TcrError, match=r"stock\.yaml: this file is missing"):
        tcr("check")
    monkeypatch.setenv("TCR_TASK_PATH", str(tmp_path / "nowhere"))
    with pytest.raises(TcrError, match="nowhere, which has no tasks"):
        tcr("check")


def test_a_pack_cannot_replace_a_built_in_family(files, caplog):
    files.code.rename(files.code.with_name("mdm.py"))
    assert get_family("mdm").paper_hops == 6
    assert "already has a family mdm" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "old", "new", "failed", "task"),
    [
        (0, "- 2 * sold", "- 2 * sold + (len(events) > 2)", "solver_agrees_with_oracle", "stock_3"),
        (1, "A shop has {{ start }}", "A shop has some", "question_reads_back", "stock_1"),
        (0, "rng.randint(10, 40)", "__import__('random').randint(10, 99)", "repeatable", None),
        (0, "rng.sample(NAMES, 4)", "rng.sample(list(set(NAMES)), 4)", "repeatable", None),
        (
            0,
            "HOP_COUNTS =",
            "DEMO_HOPS = (1,)\nMAX_HOPS = 1\nHOP_COUNTS = (1,) or",
            "reachable",
            None,
        ),
    ],
)
def test_check_shows_the_smallest_failing_problem(files, part, old, new, failed, task):
    edit(files[part], old, new)
    result = tcr("check", "stock", "--examples", "5")
    assert result.exit_code == 1
    assert f"{failed}: " in result.stdout
    assert task is None or f"The smallest failing problem, of {task}:" in result.stdout


@pytest.mark.slow
def test_the_docs_python_runs_and_the_guide_shows_the_example_pack(monkeypatch):
    monkeypatch.setenv("TCR_TASK_PATH", str(EXAMPLE))
    docs = EXAMPLE.parents[1] / "docs"
    names = "tasks", "errors", "new-tasks", "checks"
    pages = [(docs / f"{name}.md").read_text("utf-8") for name in names]
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", "".join(pages), re.DOTALL):
        exec(code, scope)
    scope["test_whole_contract"]()
    scope["test_classifier"]()
    for path in get_family("swaps").files:
        assert path.read_text("utf-8") in pages[2]
    for name in BUILT_IN:
        for kind in get_family(name).error_types:
            assert f"| {kind.number} | `{kind.name}` | {kind.description} |" in pages[1]
