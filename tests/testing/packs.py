"""Copies of the scaffold and of the example family, with edits."""

import shutil

from lm_eval_tcr.problems.loading import files_of, load_family
from tests.problems.test_packs import EXAMPLE, edit, tcr

CODE, TEMPLATE, TAXONOMY = range(3)


def edited(pack, name, *edits, oracles=False):
    """`stock` is what `tcr new-task` writes."""
    if name == "stock":
        tcr("new-task", name, "--dir", str(pack))
    else:
        shutil.copytree(EXAMPLE, pack, dirs_exist_ok=True)
    files = files_of(pack, name)
    for part, old, new in edits:
        edit(files[part], old, new)
    # Short problems show these faults, and are quicker.
    edit(files.code, "HOP_COUNTS = (", "HOP_COUNTS = (5,) or (")
    if not oracles:
        edit(files.code, "oracle(", "unused(")
        shutil.rmtree(pack / "tasks" / "oracles", ignore_errors=True)
    return load_family(pack, name)


def swapped(part, one, other):
    return (part, one, "\0"), (part, other, one), (part, "\0", other)


def declaring(line):
    return CODE, "HOP_COUNTS =", f"{line}\nHOP_COUNTS ="
