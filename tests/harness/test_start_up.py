"""The `lm_eval` command indexes lm-eval's own tasks unless only ours are asked for."""

from contextlib import suppress
from pathlib import Path

import pytest
from lm_eval.tasks._index import TaskIndex

from tests.harness.evaluation import command

SWAPS = Path(__file__).parents[2] / "examples" / "swaps"


@pytest.mark.parametrize(
    ("arguments", "is_indexed"),
    [
        (["moas_2"], False),
        (["llc_2..4,objc,big_gsm", "tcr_paper"], False),
        (["moas_2,gsm8k"], True),
        (["moas_*"], True),
        (["swaps_2"], True),
        (["moas_2", "--include_path", "."], True),
    ],
)
def test_lm_evals_tasks_are_indexed_if_they_may_be_needed(monkeypatch, arguments, is_indexed):
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("TCR_TASK_PATH", str(SWAPS))
    folders = []
    monkeypatch.setattr(TaskIndex, "build", lambda _, paths: folders.append(paths) or {})
    monkeypatch.setattr("tests.harness.evaluation.partial", lambda manager, **_: manager)
    monkeypatch.setattr("lm_eval.simple_evaluate", lambda **_: None)
    with suppress(ValueError):  # gsm8k is not found.
        command(monkeypatch, "--model", "dummy", "--tasks", *arguments)
    TaskManager()
    of_the_command, of_a_later_manager = folders
    assert bool(of_the_command) == is_indexed
    assert of_a_later_manager
