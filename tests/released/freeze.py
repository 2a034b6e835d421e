"""Writes a release's folder, by running that release. From the repository's root:

PYTHONPATH=CHECKOUT:. python -P -m tests.released.freeze CHECKOUT NAME
"""

import json
import sys
from pathlib import Path

import lm_eval_tcr
from tests.released import surface

if __name__ == "__main__":
    checkout, name = sys.argv[1:]
    assert Path(lm_eval_tcr.__file__).parents[1] == Path(checkout).resolve(), lm_eval_tcr.__file__
    folder = Path(__file__).resolve().with_name(name)
    folder.mkdir(exist_ok=True)
    (folder / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n", "utf-8")
