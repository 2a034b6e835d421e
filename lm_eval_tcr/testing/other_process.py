"""Draws a family's questions in a new Python process, where sets have another order."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import Family

_PROGRAM = """
import json, pathlib, sys
from lm_eval_tcr.problems.loading import load_family
pack, name, difficulty, draws = json.load(sys.stdin)
family = load_family(pathlib.Path(pack), name).with_difficulty(**difficulty)
print("\\n" + json.dumps([family.draw(*draw).question for draw in draws]))
"""


def questions_of(family: Family, draws: Sequence[tuple[int, int]], hash_seed: int) -> list[str]:
    """The question of each (hops, seed), with PYTHONHASHSEED set to `hash_seed`."""
    paths = os.pathsep.join(map(str, sys.path))
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM],
        input=json.dumps(
            [str(family.files.code.parents[1]), family.base.name, family.difficulty, draws]
        ),
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise TcrError(f"{family.name} fails in a new Python process: {reason}")
    # The pack may print too.
    questions: list[str] = json.loads(done.stdout.splitlines()[-1])
    return questions
