"""A response's metrics, by the names that lm-eval reports them under."""

import math

from lm_eval_tcr.alignment.aligner import Alignment
from lm_eval_tcr.alignment.claims.families import REVISION, checks_of
from lm_eval_tcr.problems import Family, Problem

HOPS_RIGHT = "hops_right"
STATUS_METRICS = {
    "correct": "chain_correct",
    "off_template": "off_template",
    "incomplete": "incomplete",
}


def task_version(version: str | int, family: Family | None, reader: str) -> str | int:
    """The version of a task's problems, and after a plus sign that of its claims' checks."""
    if reader == "template":
        return version
    return f"{version}+claims{REVISION}" + (f".{checks_of(family).digest}" if family else "")


def split_version(version: object) -> tuple[str, str]:
    """The version of the problems, and the reader that scored them."""
    problems, plus, _ = str(version).partition("+")
    return problems, "any" if plus else "template"


def _hops_right(problem: Problem, alignment: Alignment) -> float:
    """Before the first error, or before the text stops or can't be read."""
    if alignment.status == "correct":
        return problem.hops
    if alignment.error and alignment.reader == "claims":
        return math.nan if alignment.error.hop is None else max(alignment.error.hop - 1, 0)
    return alignment.hops_right


def scores_of(problem: Problem, alignment: Alignment) -> dict[str, float]:
    right, error = float(alignment.answer_correct), alignment.error
    return {
        "exact_match": right,
        "exact_match_valid": right if alignment.has_steps else math.nan,
        **{name: float(status == alignment.status) for status, name in STATUS_METRICS.items()},
        **{
            kind.metric: float(error is not None and error.type == kind.number)
            for kind in problem.family.error_types
        },
        HOPS_RIGHT: float(_hops_right(problem, alignment)),
    }
