"""What a task is: families of problems, their traces and their templates. Needs no model."""

from lm_eval_tcr.problems.difficulty import Setting
from lm_eval_tcr.problems.discovery import families, get_family, parse_task
from lm_eval_tcr.problems.family import SPLITS, Family, Problem
from lm_eval_tcr.problems.grammar import Grammar
from lm_eval_tcr.problems.slots import (
    INTEGER,
    INTEGERS,
    NAME,
    SYMBOLS,
    WORD,
    WORDS,
    choice,
    list_of,
    mapping_of,
)
from lm_eval_tcr.problems.taxonomy import ErrorType
from lm_eval_tcr.problems.trace import Step

__all__ = [
    "INTEGER",
    "INTEGERS",
    "NAME",
    "SPLITS",
    "SYMBOLS",
    "WORD",
    "WORDS",
    "ErrorType",
    "Family",
    "Grammar",
    "Problem",
    "Setting",
    "Step",
    "choice",
    "families",
    "get_family",
    "list_of",
    "mapping_of",
    "parse_task",
]
