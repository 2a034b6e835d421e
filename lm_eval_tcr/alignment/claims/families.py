"""What a family adds to the general checks: the optional file `error_taxonomy/NAME.py`."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lm_eval_tcr.alignment.claims.arithmetic import follow_arithmetic
from lm_eval_tcr.alignment.claims.working import Case, Working
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.problems import ErrorType, Family
from lm_eval_tcr.problems.faults import blame
from lm_eval_tcr.problems.grammar import ANSWER, Slot
from lm_eval_tcr.problems.loading import read_source, run_source

# Raise this when a change in this folder changes verdicts. It is part of each task's version.
REVISION = 2


class Checks(NamedTuple):
    follow: Callable[[Case], Working]
    path: Path
    digest: str


@lru_cache(maxsize=256)
def checks_of(family: Family) -> Checks:
    """The file stays out of `family.version`, since it changes no problem."""
    path = family.files.taxonomy.with_suffix(".py")
    source, follow = "", follow_arithmetic
    if path.exists():
        source = read_source(path)
        with blame(path):
            code = run_source(path, source)
            if not callable(code.get("follow")):
                raise TcrError("it must define a function follow(), which returns a Working")
        follow = code["follow"]
    return Checks(follow, path, hashlib.sha256(source.encode()).hexdigest()[:4])


def error_type(family: Family, slot: str | None) -> ErrorType:
    macro, _, name = (slot or _calculation_slot(family)).rpartition(".")
    macros = [macro, *family.grammar.forms]
    if kind := next(filter(None, (family.taxonomy.type_of(m, name) for m in macros)), None):
        return kind
    raise TcrError(f"a claim has the slot {slot}, which no error type of {family.name} covers")


def _calculation_slot(family: Family) -> str:
    """The last slot that a hop's step writes after an equals sign; failing that, the answer."""
    for form in (form for stage in family.grammar.stages if stage.is_hop for form in stage.forms):
        for text, slot in reversed(list(pairwise(form.pieces))):
            is_result = isinstance(text, str) and text.rstrip().endswith("=")
            if (
                is_result
                and isinstance(slot, Slot)
                and family.taxonomy.type_of(form.name, slot.name)
            ):
                return f"{form.name}.{slot.name}"
    return ANSWER
