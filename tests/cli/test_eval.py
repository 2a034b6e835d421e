import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Leaves out lm-eval's own tasks, which take seconds to index.
QUICK_TCR = """
from lm_eval.tasks._index import TaskIndex
TaskIndex._iter_yaml_files = staticmethod(lambda root: [])
from lm_eval_tcr.cli.main import main
main()
"""


def tcr_eval(*arguments):
    return subprocess.run(
        [sys.executable, "-c", QUICK_TCR, "eval", *arguments],
        env=os.environ | {"TCR_NO_HOOK": "1", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )


def test_tasks_are_found_with_the_hook_off():
    done = tcr_eval("validate", "--tasks", "parity_nl_70,tcr_paper")
    assert done.returncode == 0, done.stderr
    assert "All tasks found" in done.stdout


def test_a_mistake_ends_in_its_message():
    done = tcr_eval("--model", "no-such-model", "--tasks", "mdm_21")
    assert done.returncode == 2
    assert "mdm" in done.stderr.partition("tcr: ")[2]
    assert "Traceback" not in done.stderr
